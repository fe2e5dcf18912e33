"""The data sets, on generated trees in the published layouts and with their quirks."""

import json
import shutil

import numpy as np
import pytest
import torch
import trees
from mmpretrain.datasets import CustomDataset
from PIL import Image
from small import build_method, pictures, write_cifar_c

from adaprompt_plugin import UserError
from adaprompt_plugin.config.loading import read_config, shipped
from adaprompt_plugin.datasets import (
    CIFAR10C,
    CIFAR100C,
    CoOpSplit,
    Domain,
    ImageNetA,
    ImageNetC,
    ImageNetR,
    ImageNetSketch,
    ImageNetV2,
    TinyImageNetC,
)
from adaprompt_plugin.datasets.base import classes_of, domains_of
from adaprompt_plugin.datasets.samples import Samples
from adaprompt_plugin.datasets.wordnet import class_names, wnids
from adaprompt_plugin.registry import DATASETS
from adaprompt_plugin.streams.reader import BatchReader

PIECES = {name: read_config(name, '_base_/datasets') for name in shipped('_base_/datasets')}
COOP = [name for name, cfg in PIECES.items() if 'split_file' in cfg.test_dataloader.dataset]


@pytest.fixture
def said(monkeypatch):
    """What reading class folders logs."""
    lines = []
    for target in ('wordnet.info', 'wordnet.warn'):
        monkeypatch.setattr(f'adaprompt_plugin.datasets.{target}', lines.append)
    return lines


def labels_of(dataset, domain=0):
    return dataset.domains[domain].labels.tolist()


def read(domain, rows, **options):
    reader = BatchReader(Samples([domain]), lambda image: image.resize((16, 16)), **options)
    batch = reader[np.array([(0, row) for row in rows])]
    assert not batch['errors']
    return batch['inputs'].movedim(-3, -1).numpy()


@pytest.mark.parametrize('severity', [1, 3, 5])
def test_cifar_takes_a_severitys_rows_from_the_file_and_maps_them(data_root, severity):
    dataset = CIFAR10C(data_root, ['snow', 'fog'], severity)
    rows = slice(40 * (severity - 1), 40 * severity)
    snow = dataset.domains[0]
    assert [domain.name for domain in dataset.domains] == ['snow', 'fog']
    assert np.array_equal(snow.images, np.load(data_root / 'CIFAR-10-C/snow.npy')[rows])
    assert isinstance(snow.images.base, np.memmap) and snow.labels.dtype == np.int64
    assert (len(dataset), dataset[41]['domain'], dataset.published) == (80, 'fog', False)
    assert dataset[41]['gt_label'] == np.load(data_root / 'CIFAR-10-C/labels.npy')[1]


def test_by_default_the_fifteen_come_in_the_papers_order_without_the_extras(tmp_path):
    benchmark = """gaussian_noise shot_noise impulse_noise defocus_blur glass_blur motion_blur
        zoom_blur snow frost fog brightness contrast elastic_transform pixelate jpeg_compression"""
    write_cifar_c(tmp_path / 'CIFAR-100-C', [*benchmark.split(), 'spatter'], rows=2, classes=100)
    dataset = CIFAR100C(tmp_path)
    assert [domain.name for domain in dataset.domains] == benchmark.split()
    assert (len(dataset.classes), dataset.classes[1]) == (100, 'aquarium_fish')
    assert CIFAR100C(tmp_path, 'spatter').domains[0].name == 'spatter'


@pytest.mark.parametrize(
    ('folder', 'root'),
    [
        ('CIFAR-10-C', '.'),
        ('CIFAR-10-C', 'CIFAR-10-C'),
        ('mine', 'mine'),
        ('cifar-10-c/CIFAR-10-C', '.'),
    ],
)
def test_the_root_is_the_folder_its_parent_or_a_wrapper(tmp_path, folder, root):
    write_cifar_c(tmp_path / folder, ['fog'], rows=2)
    assert len(CIFAR10C(tmp_path / root, 'fog', download=False)) == 2


def test_one_cifar_is_not_taken_for_the_other(tmp_path, data_root):
    with pytest.raises(UserError, match='is not CIFAR-100-C'):
        CIFAR100C(data_root / 'CIFAR-10-C', 'fog')
    with pytest.raises(UserError, match='labels outside the 10 classes'):
        CIFAR10C(write_cifar_c(tmp_path / 'mine', ['fog'], classes=100), 'fog')


@pytest.mark.parametrize(
    ('file', 'array', 'message'),
    [
        ('fog', np.zeros((10, 32, 32, 3)), 'must be uint8'),
        ('fog', np.zeros((10, 3, 32, 32), np.uint8), 'must be uint8'),
        ('labels', np.zeros((10, 1), np.uint8), 'not a list of whole numbers'),
        ('labels', np.zeros(0, np.uint8), 'not a list of whole numbers'),
    ],
)
def test_arrays_of_another_shape_are_refused(tmp_path, file, array, message):
    np.save(write_cifar_c(tmp_path, ['fog'], rows=2) / f'{file}.npy', array)
    with pytest.raises(UserError, match=message):
        CIFAR10C(tmp_path, 'fog')


@pytest.mark.parametrize('length', [0, 4, 9, 60, 128, -1])
@pytest.mark.parametrize('file', ['fog.npy', 'labels.npy'])
def test_an_array_cut_anywhere_is_refused(tmp_path, file, length):
    path = write_cifar_c(tmp_path, ['fog'], rows=2) / file
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match=f'{file} is truncated'):
        CIFAR10C(tmp_path, 'fog')


@pytest.mark.parametrize(
    ('subset', 'differing'), [('tiny', 41), ('imagenet_r', 39), ('imagenet_a', 39)]
)
def test_each_subset_has_200_sorted_classes_in_two_styles(subset, differing):
    """This guards the private lists that come from timm."""
    assert len(wnids(subset)) == 200 and list(wnids(subset)) == sorted(set(wnids(subset)))
    pairs = zip(class_names(subset, 'lemma'), class_names(subset, 'curated'), strict=True)
    assert sum(lemma.lower() != curated.lower() for lemma, curated in pairs) == differing


def test_known_names_and_repeated_ones():
    assert sum(map(wnids().index, wnids('tiny'))) == 111003
    lemma, curated = class_names('imagenet', 'lemma'), class_names('imagenet', 'curated')
    assert (lemma[25], curated[25]) == ('European fire salamander', 'fire salamander')
    assert (lemma[134], lemma[517], curated[657], curated[744]) == ('crane',) * 2 + ('missile',) * 2
    with pytest.raises(UserError, match="Did you mean 'lemma'"):
        class_names('imagenet', 'lemmas')


def test_stray_entries_and_a_missing_class_shift_no_label(tmp_path, said):
    folder = trees.write_imagenet_a(tmp_path)
    first, second = (folder / wnid for wnid in wnids('imagenet_a')[:2])
    shutil.copytree(first, folder / '.ipynb_checkpoints')
    shutil.rmtree(second)
    shutil.copy(first / 'image_0.jpg', first / 'LOUD.JPG')
    (first / '._image_0.jpg').write_text('Left by macOS')
    (first / 'Thumbs.db').touch()
    assert labels_of(ImageNetA(tmp_path)) == [0, 0, *range(2, 200)]
    assert said == [f'{folder} has no images of 1 classes: {second.name}.']


def test_v2s_folders_are_numbers_or_ids(tmp_path):
    trees.write_imagenet_v2(tmp_path / 'new', [0, 1, 2, 10, 100, 999])
    trees.write_class_folders(tmp_path / 'old/imagenetv2', [wnids()[10], wnids()[2]])
    dataset = ImageNetV2(tmp_path / 'new')
    assert labels_of(dataset) == [0, 1, 2, 10, 100, 999]
    assert '/10/' in dataset[3]['img_path'] and dataset.classes[10] == 'brambling'
    assert labels_of(ImageNetV2(tmp_path / 'old')) == [2, 10]


@pytest.mark.parametrize('name', ['sketch', 'ImageNet-Sketch', 'imagenet-sketch/images'])
def test_sketch_is_found_under_each_projects_name(tmp_path, name):
    trees.write_class_folders(tmp_path / name, wnids()[5:7])
    assert labels_of(ImageNetSketch(tmp_path, download=False)) == [5, 6]


@pytest.mark.parametrize('root', ['.', '{}', '{}/images'])
@pytest.mark.parametrize(
    ('kind', 'name'), [(ImageNetA, 'imagenet-adversarial'), (ImageNetR, 'imagenet-rendition')]
)
def test_a_and_r_are_found_in_coops_layout(tmp_path, kind, name, root):
    trees.write_class_folders(tmp_path / name / 'images', wnids(kind.subset)[5:7])
    (tmp_path / name / 'classnames.txt').touch()
    assert labels_of(kind(tmp_path / root.format(name), download=False)) == [5, 6]


def test_another_sets_images_folder_is_not_taken_for_sketch(tmp_path):
    trees.write_class_folders(tmp_path / 'images', wnids()[:2])
    with pytest.raises(UserError, match='sketch is missing'):
        ImageNetSketch(tmp_path, download=False)


def test_frosts_extra_classes_are_skipped_and_counted(tmp_path, said):
    folder = trees.write_tiny_imagenet_c(tmp_path / 'TinyImageNet-C', ['fog', 'frost'])
    trees.write_class_folders(folder / 'frost/3', ['n01440764', 'n01484850'])
    dataset = TinyImageNetC(data_root=tmp_path, corruptions=['fog', 'frost'], severity=3)
    assert labels_of(dataset, 0) == labels_of(dataset, 1) == list(range(200))
    assert said == [f'{folder}/frost/3: skipped 2 folders that are not among the 200 classes.']


def test_imagenet_c_needs_no_top_folder_and_is_not_passed_off_as_tiny(tmp_path):
    folder = trees.write_imagenet_c(tmp_path, classes=3).rename(tmp_path / 'data')
    Image.new('RGB', (224, 224)).save(folder / 'fog/5' / wnids()[1] / 'image_0.JPEG')
    assert labels_of(ImageNetC(data_root=folder, corruptions='fog')) == [0, 1, 2]
    with pytest.raises(UserError, match='fog/2 is missing'):
        ImageNetC(data_root=folder, corruptions='fog', severity=2)
    with pytest.raises(UserError, match='looks like ImageNet-C'):
        TinyImageNetC(data_root=folder, corruptions='fog')


def test_a_tree_of_other_classes_is_refused(tmp_path):
    trees.write_class_folders(tmp_path / 'imagenet-r', ['n01440764'])
    with pytest.raises(UserError, match='no images of the expected classes'):
        ImageNetR(tmp_path)


@pytest.mark.parametrize('name', [name for name in COOP if name != 'aircraft'])
def test_coop_splits_give_the_test_part_and_names_from_all_parts(tmp_path, name):
    cfg = PIECES[name].test_dataloader.dataset
    folder = trees.write_coop(tmp_path, cfg.split_file, cfg.image_folder)
    for root in (tmp_path, folder):
        dataset = DATASETS.build(dict(cfg, data_root=str(root)))
        assert dataset.classes == ['sea_lion', 'cat', 'Sea or Lake']
        assert labels_of(dataset) == [0, 1, 0, 1]


def test_aircraft_names_may_hold_spaces(tmp_path):
    trees.write_aircraft(tmp_path)
    dataset = DATASETS.build(dict(PIECES['aircraft'].test_dataloader.dataset, data_root=tmp_path))
    assert [dataset.classes[label] for label in labels_of(dataset)[:2]] == ['F/A-18', 'Cessna 172']
    assert dataset[1]['img_path'].endswith('images/0000001.jpg')


@pytest.mark.parametrize(
    ('split', 'message'),
    [
        (None, 'split.json is missing'),
        ([], 'not a CoOp split'),
        (dict(train=[['a.jpg', 0, 'a']]), 'not a CoOp split'),
        (dict(test=[]), 'not a CoOp split'),
        (dict(test=[['a.jpg', 1, 'a']]), 'not a CoOp split'),
        (dict(test=[['a.jpg', 0, 'a']]), 'a.jpg is missing. Set image_folder'),
    ],
)
def test_a_faulty_split_is_refused(tmp_path, split, message):
    if split is not None:
        (tmp_path / 'split.json').write_text(json.dumps(split))
    with pytest.raises(UserError, match=message):
        CoOpSplit('split.json', 'images', tmp_path)


def test_grey_cmyk_and_misnamed_images_are_read_as_rgb(tmp_path):
    folder = trees.write_imagenet_r(tmp_path, classes=1) / wnids('imagenet_r')[0]
    red = Image.new('RGB', (20, 20), (200, 0, 0))
    red.convert('CMYK').save(folder / 'a.JPEG')
    red.save(folder / 'b.JPEG', 'PNG')
    red.convert('L').save(folder / 'c.JPEG')
    colours = read(ImageNetR(tmp_path).domains[0], range(3))[:, 0, 0]
    np.testing.assert_allclose(colours, [[200, 0, 0], [200, 0, 0], [60, 60, 60]], atol=2)


def test_exif_rotation_applies_to_mmpretrains_sets_and_not_to_the_benchmarks(tmp_path):
    folder = tmp_path / 'imagenet-r' / wnids('imagenet_r')[0]
    folder.mkdir(parents=True)
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    Image.linear_gradient('L').save(folder / 'a.jpg', exif=exif)
    assert read(ImageNetR(tmp_path).domains[0], [0])[0, 0, 0, 0] < 20
    assert read(domains_of(CustomDataset(str(folder.parent)))[0], [0])[0, 0, 0, 0] > 235


@pytest.mark.parametrize('augmix', [False, True])
def test_views_start_with_the_plain_one_and_depend_on_seed_and_image_alone(augmix):
    domain = Domain('fog', pictures([0, 1, 0]), np.zeros(3))
    views = read(domain, range(3), views=12, augmix=augmix)
    assert views.shape == (3, 12, 16, 16, 3) and len(np.unique(views[0], axis=0)) == 12
    assert np.array_equal(views[:, 0], read(domain, range(3)))
    assert np.array_equal(views[2:], read(domain, [2], views=12, augmix=augmix))
    assert not np.array_equal(views, read(domain, range(3), views=12, augmix=augmix, seed=1))
    assert not np.array_equal(views, read(domain, range(3), views=12, augmix=not augmix))


def test_a_strip_too_thin_to_resize_is_named_briefly():
    strip = Domain('mine', [np.zeros((1, 500, 3), np.uint8)], np.zeros(1))
    errors = BatchReader(Samples([strip]), lambda image: image)[np.array([(0, 0)])]['errors']
    assert list(map(str, errors)) == [
        'Cannot read image 0 of mine: its sides (500, 1) are past the limit of 200 to 1.'
    ]


def test_the_style_of_names_is_a_setting_and_the_record_keeps_the_names(run, tmp_path):
    trees.write_tiny_imagenet_c(tmp_path, classes=3)
    flags = ['--dataset', 'tiny_imagenet_c', '--data-root', tmp_path, '--corruptions', 'fog']
    curated = ['--cfg-options', 'test_dataloader.dataset.names=curated']
    names = [
        run('zeroshot_cifar10c', *flags, *more)['settings']['classes'][1] for more in ([], curated)
    ]
    assert names == ['European fire salamander', 'fire salamander']


def test_thumbnails_in_an_mmpretrain_data_set_are_never_scored(tmp_path):
    trees.write_class_folders(tmp_path, ['cat', 'dog', 'dog/@eaDir/1.jpg'], 2, suffix='.jpg')
    with pytest.raises(UserError, match='@eaDir holds thumbnails'):
        domains_of(CustomDataset(str(tmp_path)))


def test_class_names_that_cannot_be_the_folders_are_refused(tmp_path):
    trees.write_class_folders(tmp_path / 'mine', ['cat', 'dog'], 1, suffix='.png')
    root, names = str(tmp_path / 'mine'), tmp_path / 'classes.txt'
    names.write_text('cat\ndog\n', 'utf-8-sig')
    assert classes_of(CustomDataset(root, classes=str(names))) == ['cat', 'dog']
    with pytest.raises(UserError, match="'cat' would get the class 'dog'"):
        classes_of(CustomDataset(root, classes=['dog', 'cat']))
    (tmp_path / 'mine/.ipynb_checkpoints').mkdir()
    with pytest.raises(UserError, match='hidden folder'):
        classes_of(CustomDataset(root))


def test_an_mmpretrain_data_set_runs_as_it_stands_with_its_pipeline(run, fitted_clip, tmp_path):
    classes = ['airplane', 'automobile', 'bird']
    trees.write_class_folders(tmp_path / 'mine', classes, 4, suffix='.png')
    (tmp_path / 'own.py').write_text(f"""
_base_ = '{shipped()['zeroshot_cifar10c']}'
steps = [dict(type='LoadImageFromFile'), dict(type='Invert', prob=0.0), dict(type='PackInputs')]
test_dataloader = dict(dataset=dict(_delete_=True, type='CustomDataset', pipeline=steps))
""")
    flags = ['--data-root', tmp_path / 'mine', '--yes']
    model = build_method('zeroshot', fitted_clip, classes)
    pixels = torch.from_numpy(pictures(np.arange(3).repeat(4))).permute(0, 3, 1, 2)
    for chance, seen in [(0.0, pixels), (1.0, 255 - pixels)]:
        step = f'test_dataloader.dataset.pipeline.1.prob={chance}'
        columns = run('own.py', *flags, '--cfg-options', step)['predictions']
        expected = model.step(model.backbone(seen)).softmax(dim=-1).amax(dim=-1)
        np.testing.assert_allclose(columns['confidence'], expected[columns['row']], atol=2e-3)
        assert np.array_equal(columns['label'], columns['row'] // 4)
