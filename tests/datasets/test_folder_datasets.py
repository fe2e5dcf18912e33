"""Data sets from `<domain>/<class>/<image>` and from `<class>/<image>`."""

import shutil
from pathlib import Path

import pytest
from photos import CLASSES, write_photos
from small import read_results

from adaprompt_plugin import UserError
from adaprompt_plugin.config.loading import shipped
from adaprompt_plugin.datasets import ClassFolders, DomainFolders


@pytest.fixture
def root(tmp_path):
    write_photos(tmp_path / 'set/photo', 12)
    write_photos(tmp_path / 'set/sketch', 6)
    return tmp_path / 'set'


def add_image(root, path):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(root / 'photo/bear/000.png', root / path)


@pytest.mark.parametrize('protocol', shipped('_base_/protocols'))
def test_every_protocol_plays_every_image(run, root, protocol):
    flags = ['--dataset', 'domain_folders', '--data-root', root, '--protocol', protocol]
    results = run('zeroshot_cifar10c', *flags)
    withheld = int(protocol == 'open_set')  # The images of a withheld class have the label -1.
    assert results['settings']['classes'] == CLASSES[withheld:]
    assert list(results['settings']['data']) == ['photo', 'sketch']
    assert sorted(results['predictions']['label'] + withheld) == [0] * 6 + [1] * 6 + [2] * 6


def test_chosen_domains_come_in_the_order_given(run, root):
    write_photos(root / 'art', 3)
    results = run('adaprompt_domain_folders', '--data-root', root, '--domains', 'sketch', 'art')
    assert list(results['settings']['data']) == ['sketch', 'art']
    with pytest.raises(UserError, match="Did you mean 'sketch'"):
        DomainFolders(root, domains='sketches')


def test_a_domain_that_lacks_a_class_or_spells_it_otherwise_keeps_the_labels(root, warned):
    shutil.rmtree(root / 'sketch/bear')
    (root / 'sketch/sea_lion').rename(root / 'sketch/sea Lion')
    dataset = DomainFolders(root, domains=['sketch'])
    assert dataset.classes == ['bear', 'fox', 'sea Lion']
    assert dataset.domains[0].labels.tolist() == [1, 1, 2, 2]
    assert 'sketch has no images of 1 of the 3 classes: bear' in warned[0]
    assert DomainFolders(root).domains[0].labels.tolist() == [0] * 4 + [1] * 4 + [2] * 4


def test_strays_are_neither_domains_nor_classes_nor_images(root, warned):
    clean = DomainFolders(root)
    hidden = ['.cache/a/b.png', 'photo/.old/b.png', 'photo/fox/._1.png', 'photo/fox/@eaDir/1.png']
    for path in ['cover.png', 'photo/cover.png', 'figures/plot.png', *hidden]:
        add_image(root, path)
    (root / 'splits/lists').mkdir(parents=True)
    for path in ('README.md', 'splits/lists/test.txt', 'photo/fox/Thumbs.db'):
        (root / path).touch()
    (root / 'photo/fox/up').symlink_to(root)
    dataset = DomainFolders(root)
    assert dataset.classes == CLASSES
    assert [d.images for d in dataset.domains] == [d.images for d in clean.domains]
    assert len(warned) == 1 and 'cover.png, figures/plot.png, photo/cover.png' in warned[0]


@pytest.mark.parametrize(
    ('dataset', 'folder', 'message'),
    [
        ('domain_folders', 'photo', 'has bear/000.png. Check --data-root, or use --dataset class_'),
        ('class_folders', '.', 'or use --dataset domain_folders.'),
        ('domain_folders', '..', '<domain>/<class>/<image>, but has set/photo/bear/000.png.'),
        ('class_folders', 'photo/fox', '<class>/<image>, but has 001.png.'),
        ('domain_folders', 'nowhere', 'There is no folder'),
    ],
)
def test_a_wrong_depth_gets_one_line(adaprompt, tiny_clip, root, dataset, folder, message):
    flags = ['--dataset', dataset, '--data-root', root / folder, '--backbone', tiny_clip]
    assert message in adaprompt('test', 'zeroshot_cifar10c', *flags).refusal


def test_a_folder_inside_a_class_is_refused(root):
    add_image(root, 'photo/fox/arctic/1.png')
    with pytest.raises(UserError, match=r'has photo/fox/arctic/1\.png\. Move it'):
        DomainFolders(root)
    with pytest.raises(UserError, match=r'has fox/arctic/1\.png\. Move it'):
        ClassFolders(root / 'photo')


def test_a_sweep_takes_both_layouts_as_conditions(adaprompt, fitted_clip, root):
    Path('both.py').write_text(f"""
methods = dict(CLIP=dict(config='zeroshot_cifar10c'))
conditions = [
    dict(dataset='domain_folders', data_root='{root}', domains=['sketch']),
    dict(dataset='class_folders', data_root='{root}/photo'),
]""")
    outcome = adaprompt('sweep', 'both.py', '--backbone', fitted_clip)
    assert outcome.status == 0, outcome.err
    records = Path('work_dirs').rglob('results.json')
    played = [list(read_results(path.parent)['settings']['data']) for path in records]
    assert sorted(played) == [['all'], ['sketch']]
