"""The exported classifier, used as the manual says."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from mmengine.config import Config
from photos import CLASSES, write_photos
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from small import EAGER, REPOSITORY, VISION, pictures, write_clip

from adaprompt_plugin import AdaPromptInferencer, UserError
from adaprompt_plugin.config.loading import shipped

FILE = 'classifier.safetensors'
PAGE = (REPOSITORY / 'docs/label/export.md').read_text('utf-8')
EXAMPLES = re.findall(r'```python\n(.*?)```', PAGE, re.S)


def run_the_manuals_example():
    (example,) = (block for block in EXAMPLES if 'import open_clip' in block)
    assert 'adaprompt' not in example
    variables = {}
    exec(example, variables)
    return variables


@pytest.mark.parametrize(
    ('method', 'options'),
    [
        ('adaprompt', dict(buffer=dict(capacity=8, threshold=0.2))),
        ('adaprompt_released', dict(buffer=dict(capacity=8, threshold=0.2))),
        ('adaprompt_plus', dict(buffer=dict(capacity=8, threshold=0.2))),
        ('tpt_continual', dict(views=4, keep=0.5)),
        ('zeroshot', dict(prompts=dict(templates=['a photo of a {}.', 'a sketch of a {}.']))),
    ],
)
def test_plain_open_clip_gives_the_inferencers_probabilities(
    tiny_clip, tmp_path, monkeypatch, method, options
):
    monkeypatch.chdir(tmp_path)
    cfg = Config.fromfile(shipped('_base_/methods')[method])
    cfg.merge_from_dict(dict(model=options))
    inferencer = AdaPromptInferencer(cfg, classes=['cat', 'ёж', '海狮'], backbone=tiny_clip)
    inferencer(write_photos('photos', count=12), batch_size=4)
    assert bool(inferencer.model.updates) == (method != 'zeroshot')
    inferencer.export(FILE)

    example = run_the_manuals_example()
    (result,) = inferencer(example['path'], adapt=False)
    assert example['classes'] == ['cat', 'ёж', '海狮']
    assert np.allclose(example['probabilities'], result['pred_scores'], atol=1e-5)


@pytest.fixture
def saved(adaprompt, tiny_clip):
    write_photos('photos')
    flags = ['--classes', *CLASSES, '--backbone', tiny_clip, '--templates', 'a dark {}', *EAGER]
    flags += ['--method', 'adaprompt']
    outputs = ['--out', 'out.csv', '--save-state', 'state.pth', '--export', 'direct.safetensors']
    assert adaprompt('predict', 'photos', *flags, *outputs).status == 0
    return 'state.pth'


@pytest.mark.parametrize('method', [[], ['adaprompt']])
def test_saved_state_exports_as_the_run_itself_did(adaprompt, saved, tiny_clip, method):
    assert adaprompt('export', *method, saved, '--out', FILE).status == 0
    torch.testing.assert_close(load_file(FILE), load_file('direct.safetensors'), rtol=0, atol=0)
    with safe_open(FILE, 'pt') as file:
        metadata = file.metadata()
    assert metadata['format'] == '1'
    assert json.loads(metadata['backbone'])['name'] == tiny_clip


@pytest.mark.parametrize('config', [[], ['adaprompt_cifar10c']])
def test_a_benchmark_runs_state_exports(adaprompt, small_run, config):
    adaprompt('test', 'adaprompt_cifar10c', *small_run, *EAGER, '--limit', 16, '--work-dir', 'run')
    assert adaprompt('export', *config, 'run/adapted.pth', '--out', FILE).status == 0
    assert load_file(FILE)['text'].shape == (3, 10, 32)


def test_what_does_not_fit_the_state_is_refused(adaprompt, saved, tmp_path):
    other = ['--backbone', write_clip(tmp_path / 'other', seed=1)]
    assert 'other method' in adaprompt('export', 'zeroshot', saved, '--out', FILE).refusal
    assert 'backbone' in adaprompt('export', 'adaprompt', saved, *other, '--out', FILE).refusal
    released = adaprompt('export', 'adaprompt_released', saved, '--out', FILE)
    assert "'ensemble': 'probabilities'" in released.refusal
    assert 'absent.pth' in adaprompt('export', 'adaprompt', 'absent.pth', '--out', FILE).refusal
    assert not Path(FILE).exists()


def test_a_method_that_forgets_each_image_is_refused_before_it_runs(adaprompt, tiny_clip):
    write_photos('photos', count=3)
    flags = ['--class-folders', '--backbone', tiny_clip, '--method', 'tpt', '--out', 'out.csv']
    assert 'cannot be exported' in adaprompt('predict', 'photos', *flags, '--export', FILE).refusal
    assert not Path('out.csv').exists()


WITHOUT_TORCH = "import sys; sys.modules['torch'] = sys.modules['adaprompt_plugin'] = None\n"


@pytest.mark.parametrize(
    ('method', 'resizing'),
    [
        ('auto', dict(resize_mode='squash', mean=[0.5] * 3, std=[0.5] * 3)),
        ('adaprompt', {}),
        ('zeroshot', dict(resize_mode='longest', interpolation='bilinear')),
    ],
)
def test_onnxruntime_alone_gives_the_inferencers_probabilities(
    tmp_path, monkeypatch, method, resizing
):
    monkeypatch.chdir(tmp_path)
    clip, config = write_clip(tmp_path / 'clip'), Path('clip/open_clip_config.json')
    config.write_text(json.dumps(json.loads(config.read_text()) | dict(preprocess_cfg=resizing)))
    paths = write_photos('photos', count=12)
    for path, size in zip(paths, [(75, 51), (40, 90), (20, 20)], strict=False):
        Image.open(path).resize(size).save(path)
    inferencer = AdaPromptInferencer(method, classes=['cat', 'ёж', '海狮'], backbone=clip)
    inferencer.fit(paths)
    if method == 'auto':  # Other pictures, since the inferencer answers those with their labels.
        others = [Image.open(path).rotate(90) for path in paths[3:6]]
        inferencer.teach(others, ['cat', 'ёж', '海狮'])
    inferencer.export('classifier.onnx')

    (example,) = (block for block in EXAMPLES if 'onnxruntime' in block)
    code = f'{WITHOUT_TORCH}{example}np.savez("out", p=probabilities, classes=classes)'
    subprocess.run([sys.executable, '-c', code], check=True)
    expected = [result['pred_scores'] for result in inferencer(paths, adapt=False)]
    np.testing.assert_allclose(np.load('out.npz')['p'], expected, atol=1e-4)
    assert np.load('out.npz')['classes'].tolist() == inferencer.classes
    assert bytes(REPOSITORY) not in Path('classifier.onnx').read_bytes()


def test_onnx_holds_what_was_learnt_and_no_taught_picture(tiny_clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = write_photos('photos', count=12)
    inferencer = AdaPromptInferencer('auto', classes=CLASSES, backbone=tiny_clip)
    inferencer.fit(paths)
    inferencer.teach(paths[:3], CLASSES[::-1])
    inferencer.export('classifier.onnx')
    inferencer.export(FILE)

    backbone, learnt = inferencer.model.backbone, load_file(FILE)
    pixels = np.stack([backbone.fit(Image.open(path)) for path in paths[:3]])
    z = backbone.features(torch.from_numpy(pixels).permute(0, 3, 1, 2))
    logits = (z @ learnt['text'].mT).log_softmax(-1).logsumexp(0) + z @ learnt['weight'].T
    expected = (logits + learnt['bias']).softmax(-1)
    session = onnxruntime.InferenceSession('classifier.onnx')
    for count in (1, 3):
        (found,) = session.run(None, dict(pixels=pixels[:count]))
        np.testing.assert_allclose(found, expected[:count], atol=1e-4)


def test_int8_is_smaller_nearly_as_exact_and_the_same_in_any_batch(adaprompt, tmp_path):
    wide = write_clip(tmp_path / 'clip', vision_cfg=dict(VISION, width=128, layers=3))
    inferencer = AdaPromptInferencer('zeroshot', classes=CLASSES, backbone=wide)
    inferencer.save('state.pth')
    assert adaprompt('export', 'state.pth', '--int8', '--out', 'int8.onnx').status == 0
    floats = sum(p.nbytes for p in inferencer.model.backbone.clip.visual.parameters())
    assert Path('int8.onnx').stat().st_size < 0.7 * floats

    pixels, session = pictures(np.arange(6)), onnxruntime.InferenceSession('int8.onnx')
    (together,), (alone,) = (session.run(None, dict(pixels=x)) for x in (pixels, pixels[:1]))
    exact = [result['pred_scores'] for result in inferencer(pixels, channel_order='rgb')]
    assert np.abs(together - exact).max() < 0.01 < np.ptp(exact, axis=0).max() / 5
    np.testing.assert_allclose(alone, together[:1], atol=1e-5)


def test_an_export_flags_images_that_are_unlike_the_fitted_ones(adaprompt, tiny_clip):
    write_photos('photos', count=60)
    flags = ['--class-folders', '--backbone', tiny_clip, '--out', 'out.csv', '--flag-unfamiliar']
    flags += ['--export', 'flagging.onnx', '--save-state', 'state.pth']
    assert adaprompt('predict', 'photos', *flags).status == 0
    assert adaprompt('export', 'state.pth', '--flag-unfamiliar', '--out', FILE).status == 0

    labels = np.arange(30) % 6  # The first three colours were fitted.
    session, pixels = onnxruntime.InferenceSession('flagging.onnx'), pictures(labels, seed=1)
    (flagged,) = session.run(['unfamiliar'], dict(pixels=pixels))
    assert flagged[labels < 3].mean() < 0.2 and flagged[labels >= 3].mean() > 0.8
    inferencer, tensors = AdaPromptInferencer(state='state.pth'), load_file(FILE)
    z = inferencer.model.backbone.features(torch.from_numpy(pixels).permute(0, 3, 1, 2))
    assert ((z @ tensors['examples'].T).amax(-1) < tensors['threshold']).tolist() == list(flagged)

    inferencer.export(FILE)
    assert load_file(FILE).keys() == {'text', 'weight', 'bias'}  # No feature leaves unasked.
    for unable in ['--method', 'zeroshot'], ['--no-adapt']:
        assert 'must remember some' in adaprompt('predict', 'photos', *flags, *unable).refusal
    with pytest.raises(UserError, match='must remember some'):
        AdaPromptInferencer(classes=CLASSES, backbone=tiny_clip).export(FILE, flag_unfamiliar=True)


def test_int8_is_refused_for_a_tower_of_convolutions(tmp_path):
    resnet = dict(image_size=32, layers=[2, 2, 2, 6], width=8, head_width=8, patch_size=None)
    clip = write_clip(tmp_path / 'clip', vision_cfg=resnet)
    inferencer = AdaPromptInferencer('zeroshot', classes=CLASSES, backbone=clip)
    with pytest.raises(UserError, match='int8 is for linear layers'):
        inferencer.export(tmp_path / 'classifier.onnx', int8=True)


def test_an_onnx_file_for_one_batch_size_is_never_written(tiny_clip, tmp_path, monkeypatch):
    export = torch.onnx.export  # Some releases fall back on a plain trace without a word.
    monkeypatch.setattr(
        torch.onnx, 'export', lambda *args, dynamic_shapes, **options: export(*args, **options)
    )
    inferencer = AdaPromptInferencer('zeroshot', classes=CLASSES, backbone=tiny_clip)
    with pytest.raises(UserError, match='only for one batch size'):
        inferencer.export(tmp_path / 'classifier.onnx')
    assert not (tmp_path / 'classifier.onnx').exists()
