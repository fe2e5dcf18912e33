"""`AdaPromptInferencer`, as a program uses it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmpretrain.apis import BaseInferencer
from mmpretrain.registry import MODELS
from photos import CLASSES, write_photos
from PIL import Image
from small import REPOSITORY, write_clip
from torchvision.transforms.functional import pil_to_tensor

from adaprompt_plugin import AdaPromptInferencer, UserError


def eager(backbone):
    return dict(
        type='AdaPrompt',
        backbone=dict(type='OpenCLIP', name=backbone),
        buffer=dict(type='ConfidenceBuffer', capacity=4, threshold=0.2),
    )


def scores(results):
    return np.stack([result['pred_scores'] for result in results])


@pytest.fixture(scope='module')
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp('photos'), count=12)


@pytest.fixture(scope='module')
def shared(tiny_clip):
    return AdaPromptInferencer(Config(dict(model=eager(tiny_clip))), classes=CLASSES)


@pytest.fixture
def inferencer(shared):
    shared.model.set_classes(CLASSES)
    return shared


def test_results_follow_mmpretrains_convention(inferencer, photos):
    assert isinstance(inferencer, BaseInferencer)
    (result,) = inferencer(photos[0])
    assert result.keys() == {'pred_label', 'pred_score', 'pred_class', 'pred_scores', 'img_path'}
    assert result['pred_scores'].sum() == pytest.approx(1)
    assert result['pred_label'] == result['pred_scores'].argmax()
    assert result['pred_score'] == result['pred_scores'].max()
    assert result['pred_class'] == CLASSES[result['pred_label']]
    samples = inferencer(Path(photos[0]).parents[1], return_datasamples=True)
    assert [sample.img_path for sample in samples] == photos
    assert inferencer([]) == []


def test_every_form_of_an_image_gives_the_same_scores(inferencer, photos):
    image = Image.open(photos[0])
    rgb = np.array(image)
    bgr = rgb[..., ::-1].copy()
    bgra = np.dstack([bgr, np.full(bgr.shape[:2], 255, np.uint8)])
    forms = [photos[0], Path(photos[0]), image, bgr, bgra, bgr.astype(np.uint16) * 257]
    results = inferencer(forms, adapt=False)
    results += inferencer(np.stack([rgb, rgb]), adapt=False, channel_order='rgb')
    assert np.ptp(scores(results), axis=0).max() < 1e-5
    assert not np.allclose(scores(inferencer(rgb, adapt=False)), scores(results[:1]), atol=1e-3)
    assert np.array_equal(bgr, rgb[..., ::-1])


@settings(max_examples=8)
@given(cuts=st.sets(st.sampled_from([2, 4, 6, 8, 10])))
def test_calls_in_pieces_equal_one_call_whatever_is_only_predicted_between(shared, photos, cuts):
    shared.model.set_classes(CLASSES)
    whole = shared(photos, batch_size=2)
    assert shared.model.updates > 0
    shared.reset()
    pieces = []
    for piece in np.split(np.array(photos), sorted(cuts)):
        pieces += shared(piece.tolist(), batch_size=2)
        shared(photos[:3], adapt=False)
    assert np.array_equal(scores(pieces), scores(whole))


def test_loading_goes_on_where_saving_left_off(inferencer, photos, tmp_path):
    fresh = inferencer(photos[6:])
    inferencer.reset()
    inferencer(photos[:6])
    inferencer.save(tmp_path / 'state.pth')
    uninterrupted = inferencer(photos[6:])
    assert not np.allclose(scores(fresh), scores(uninterrupted), atol=1e-4)
    inferencer.load(tmp_path / 'state.pth')
    assert np.array_equal(scores(inferencer(photos[6:])), scores(uninterrupted))
    inferencer.reset()
    assert np.array_equal(scores(inferencer(photos[6:])), scores(uninterrupted))


def test_state_is_refused_with_other_classes_or_weights(inferencer, tmp_path):
    inferencer.save(tmp_path / 'state.pth')
    weights = write_clip(tmp_path / 'clip', seed=1)
    other = AdaPromptInferencer('adaprompt', classes=CLASSES, backbone=weights)
    with pytest.raises(UserError, match='another backbone'):
        other.load(tmp_path / 'state.pth')
    inferencer.model.set_classes(CLASSES[::-1])
    with pytest.raises(UserError, match='other classes'):
        inferencer.load(tmp_path / 'state.pth')


def test_class_names_from_numpy_can_be_saved(tiny_clip, tmp_path):
    inferencer = AdaPromptInferencer(classes=np.array(CLASSES), backbone=tiny_clip)
    inferencer.save(tmp_path / 'state.pth')
    inferencer.load(tmp_path / 'state.pth')
    assert inferencer.classes == CLASSES


@pytest.mark.parametrize(
    'model', ['tda', 'TDA', 'tda_cifar10c', REPOSITORY / 'configs/tda_cifar10c.py']
)
def test_a_method_goes_by_its_name_or_its_config(tiny_clip, model):
    inferencer = AdaPromptInferencer(model, classes=CLASSES, backbone=tiny_clip)
    assert type(inferencer.model).__name__ == 'TDA'
    assert inferencer.list_models('tda')[:2] == ['tda', 'tda_cifar10c']


def test_the_callers_config_is_left_alone(tiny_clip):
    cfg = Config.fromfile(REPOSITORY / 'configs/adaprompt_cifar10c.py')
    before = cfg.to_dict()
    AdaPromptInferencer(cfg, classes=CLASSES, backbone=tiny_clip, templates=['a dark {}'])
    assert cfg.to_dict() == before


def test_a_built_method_keeps_what_it_has_learnt(tiny_clip, photos):
    model = MODELS.build(eager(tiny_clip))
    with pytest.raises(UserError, match='class names'):
        AdaPromptInferencer(model)
    with pytest.raises(UserError, match='backbone cannot be chosen'):
        AdaPromptInferencer(model, classes=CLASSES, backbone=tiny_clip)
    adapted = AdaPromptInferencer(model, classes=CLASSES)(photos)
    assert np.allclose(scores(AdaPromptInferencer(model)(photos, adapt=False)), scores(adapted))


def test_the_callers_scope_is_left_as_it_was(tiny_clip, photos):
    with DefaultScope.overwrite_default_scope('mmengine'):
        inferencer = AdaPromptInferencer('adaprompt_cifar10c', classes=CLASSES, backbone=tiny_clip)
        assert inferencer(photos[0])[0]['pred_class'] in CLASSES
        assert DefaultScope.get_current_instance().scope_name == 'mmengine'


@pytest.mark.slow
def test_a_config_brings_its_own_method_into_a_new_process(tiny_clip, photos, tmp_path):
    (tmp_path / 'my_method.py').write_text(
        'from adaprompt_plugin import Method\n'
        'from mmpretrain.registry import MODELS\n'
        '@MODELS.register_module()\n'
        'class Last(Method):\n'
        '    def classify(self, features):\n'
        '        return features.new_tensor([0, 0, 9]).expand(len(features), -1)\n'
    )
    (tmp_path / 'mine.py').write_text(
        "custom_imports = dict(imports=['my_method'])\nmodel = dict(type='Last')\n"
    )
    command = [sys.executable, '-m', 'adaprompt_cli', 'predict', photos[0], '--method', 'mine.py']
    command += ['--classes', *CLASSES, '--backbone', tiny_clip, '--out', 'out.csv']
    subprocess.run(command, cwd=tmp_path, check=True)
    assert ',sea_lion,0.9997' in (tmp_path / 'out.csv').read_text()


@pytest.mark.parametrize(
    ('image', 'options', 'cause'),
    [
        ('absent.png', {}, 'absent.png'),
        (7, {}, 'not int'),
        (np.zeros((8, 8, 3)), {}, 'float64'),
        (np.zeros((3, 8, 8), np.uint8), {}, r'\(3, 8, 8\)'),
        (np.zeros((0, 0, 3), np.uint8), {}, r'\(0, 0, 3\)'),
        (np.zeros((8, 8), np.uint8), dict(channel_order='hsv'), 'hsv'),
        (np.zeros((8, 8), np.uint8), dict(batch_size=0), 'batch_size'),
    ],
    ids=lambda value: value if isinstance(value, str) else '',
)
def test_a_bad_input_is_refused_and_its_batch_not_learnt(inferencer, photos, image, options, cause):
    with pytest.raises(UserError, match=cause):
        inferencer([*photos, image], **options)
    assert inferencer.model.updates == 0


def test_pictures_of_later_calls_do_not_overwrite_earlier_ones(inferencer, tmp_path):
    for bgr in ((255, 0, 0), (0, 0, 255)):
        inferencer(np.full((8, 8, 3), bgr, np.uint8), show_dir=tmp_path)
    colours = [Image.open(path).getpixel((99, 99)) for path in sorted(tmp_path.iterdir())]
    assert colours == [(0, 0, 255), (255, 0, 0)]


def test_bytes_and_tensors_are_read_as_their_files(inferencer, photos):
    results = inferencer(photos[:3], adapt=False)
    assert [result['img_path'] for result in results] == photos[:3]
    tensors = torch.stack([pil_to_tensor(Image.open(path)) for path in photos[:3]])
    for images in [Path(p).read_bytes() for p in photos[:3]], tensors, list(tensors / 255):
        others = inferencer(images, adapt=False)
        assert np.array_equal(scores(others), scores(results)) and others[0]['img_path'] is None
    for unfit in tensors / 100 - 1, tensors.permute(0, 2, 3, 1):
        with pytest.raises(UserError, match=r'RGB \(3, height, width\)'):
            inferencer(unfit)


@pytest.mark.parametrize('call', ['__call__', 'fit'])
def test_it_goes_on_past_bad_files_if_asked(inferencer, photos, call):
    images = ['absent.png', photos[0], b'no image', photos[1]]
    results = getattr(inferencer, call)(images, batch_size=1, skip_unreadable=True)
    assert [result['pred_class'] is None for result in results] == [True, False, True, False]
    assert [result['img_path'] for result in results] == [*images[:2], None, photos[1]]
    assert 'absent.png' in results[0]['error'] and '8 bytes' in results[2]['error']
    assert getattr(inferencer, call)([b''], skip_unreadable=True)[0]['error']


def test_arrays_without_an_order_get_one_warning(tiny_clip, photos, warned):
    inferencer = AdaPromptInferencer('zeroshot', classes=CLASSES, backbone=tiny_clip)
    array = np.array(Image.open(photos[0]))
    stated = inferencer([array, array[..., 0]], channel_order='bgr')
    inferencer([array[..., 0], photos[0]])
    assert not warned
    for _ in range(2):
        assert np.allclose(scores(inferencer(array)), scores(stated[:1]))
    assert len(warned) == 1 and 'channel_order' in warned[0]


@pytest.mark.parametrize('method', ['auto', 'adaprompt_released', 'tda', 'auto_tower'])
@pytest.mark.parametrize('settings', [True, False])
def test_it_is_built_from_saved_state_alone(tiny_clip, photos, tmp_path, method, settings):
    classes = dict(bear=['a brown bear', 'a cub'], fox=None)
    first = AdaPromptInferencer(method, classes=classes, backbone=tiny_clip, templates=['my {}'])
    first.fit(photos)
    if not settings:  # As the first release saved it.
        first.model.provenance.settings = None
    first.save(tmp_path / 'state.pth')
    again = AdaPromptInferencer.from_state(tmp_path / 'state.pth')
    assert np.array_equal(scores(again(photos)), scores(first(photos)))


def test_saved_state_cannot_name_code_to_import(inferencer, tmp_path):
    inferencer.save(path := tmp_path / 'state.pth')
    saved = torch.load(path)
    saved['settings']['buffer']['type'] = 'pathlib.Path'
    torch.save(saved, path)
    with pytest.raises(UserError, match='names the type'):
        AdaPromptInferencer.from_state(path)


def test_threads_may_teach_suggest_fit_and_predict_at_once(tiny_clip, photos):
    inferencer = AdaPromptInferencer('auto', classes=CLASSES, backbone=tiny_clip)

    def work(row):
        inferencer.teach(photos[row], ['Sea lion', 0][row % 2])
        assert photos[row] not in inferencer.suggest(photos, 3)
        return inferencer.fit(photos)[row]['pred_class'], inferencer(photos[row])[0]['pred_class']

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [('sea_lion',) * 2, ('bear',) * 2] * 4
    with pytest.raises(UserError, match="Did you mean 'bear'"):
        inferencer.teach(photos[0], 'baer')
