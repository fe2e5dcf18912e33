"""On a simulated GPU, every method and command gives what the CPU gives."""

import signal
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from photos import CLASSES, confidences, read_rows, write_photos
from safetensors.torch import load_file
from simulated_cuda import CUDA, NAME, PEAK_MEMORY, Stream, simulated_cuda
from small import DIM, TEXT, build_method, read_results, shipped_methods, write_clip
from trouble import Trouble

from adaprompt_plugin import AdaPromptInferencer, Method, check_method
from adaprompt_plugin.backbones import Backbone, OpenCLIP
from adaprompt_plugin.config.loading import read_config
from adaprompt_plugin.methods.core.state import State
from adaprompt_plugin.registry import MODELS, STAGES

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason='test_cuda.py has a real GPU')

DEVICES = dict(cpu=nullcontext, gpu=simulated_cuda)
NOTICE = f'Device: cuda:0, {NAME}.'
ATOL = 1e-4  # On a GPU, the towers take larger chunks and the optimizers other kernels.
# Each applies wherever a method has that option.
QUICK = dict(views=4, steps=2, interval=8, buffer=dict(capacity=4, threshold=0.2))
SHIPPED_STAGES = [
    dict(type=name)
    for name, cls in STAGES.module_dict.items()
    if cls.__module__.startswith('adaprompt_plugin.')
]
get_tokenizer = cache(open_clip.get_tokenizer)


def quick_model(method, **options):
    model = read_config(method, '_base_/methods')
    model.merge_from_dict({'model': {key: QUICK[key] for key in QUICK if key in model.model}})
    return dict(model.model.to_dict(), **options)


def write_config(method, **options):
    cfg = read_config('zeroshot_cifar10c')
    cfg.model = dict(quick_model(method, **options), backbone=cfg.model.backbone)
    cfg.dump('method.py')
    return 'method.py'


def build(method, backbone):
    model = MODELS.build(dict(quick_model(method), backbone=backbone))
    model.set_classes(CLASSES)
    return model


def batches_for(model, count):
    generator = torch.Generator().manual_seed(0)
    if model.tunes_image_tower:
        return torch.randint(256, (count, 8, 3, 32, 32), generator=generator, dtype=torch.uint8)
    return torch.randn(count, 8, model.views, DIM, generator=generator)


def assert_close(logits, expected):
    torch.testing.assert_close(logits.cpu().softmax(-1), expected.softmax(-1), atol=ATOL, rtol=0)


def assert_same_run(found, expected):
    assert found['updates'] == expected['updates']
    found, expected = found['predictions'], expected['predictions']
    for column in ('row', 'before', 'predicted'):
        np.testing.assert_array_equal(found[column], expected[column])
    np.testing.assert_allclose(found['confidence'], expected['confidence'], atol=ATOL)


def assert_same_rows(found, expected):
    assert [(row['path'], row['label']) for row in found] == [
        (row['path'], row['label']) for row in expected
    ]
    np.testing.assert_allclose(confidences(found), confidences(expected), atol=2 * ATOL)


@pytest.fixture(autouse=True)
def _quick_starts(monkeypatch):
    """Forking workers, reading the vocabulary and laying out configs would take most time."""
    monkeypatch.setattr(open_clip, 'get_tokenizer', get_tokenizer)
    monkeypatch.setattr('mmengine.config.config.FormatCode', lambda text, **_: (text, False))
    monkeypatch.setattr('adaprompt_plugin.streams.loader.MOST_WORKERS', 0)


@pytest.fixture
def backbone(fitted_clip):
    return dict(type='OpenCLIP', name=fitted_clip)


@pytest.fixture
def run_on(run):
    """`adaprompt test`, which must say and record that it took this device."""

    def run_on(device, config, *flags):
        with DEVICES[device]():
            results = run(config, '--corruptions', 'fog', '--limit', 16, *flags)
        claims = NOTICE in results['out'], results['hardware'] == NAME
        assert (*claims, results['peak_memory'] == PEAK_MEMORY) == (device == 'gpu',) * 3
        return results

    return run_on


@pytest.fixture
def predict_on(adaprompt, fitted_clip):
    """The rows of `adaprompt predict`, which must say that it took this device."""
    write_photos('photos', count=12)

    def predict_on(device, config, *flags):
        common = ['--classes', *CLASSES, '--backbone', fitted_clip, '--batch-size', 8]
        with DEVICES[device]():
            outcome = adaprompt(
                'predict', 'photos', '--method', config, *common, '--out', 'out.csv', *flags
            )
        assert outcome.status == 0, outcome.err
        assert (NOTICE in outcome.out) == (device == 'gpu')
        return read_rows('out.csv')

    return predict_on


# The simulation can fail.


@pytest.mark.parametrize(
    ('mistake', 'told'),
    [
        (lambda x: x + torch.ones(3), 'same device'),
        (lambda x: x.detach().T.data[:, 0] * torch.ones(3), 'same device'),
        (lambda x: torch.ones(()).add_(x.sum()), 'same device'),
        (lambda x: torch.stack([x.sum(), torch.ones(())]), 'same device'),
        (lambda x: x.index_select(0, torch.tensor([0])), 'same device'),
        (lambda x: x.__setitem__(torch.tensor([0]), torch.ones(1, 3)), 'same device'),
        (lambda x: torch.nn.Linear(3, 3)(x), 'same device'),
        (lambda x: torch.tensor([x.sum(), x.sum()]) @ x, 'same device'),
        (lambda x: torch.ones(3)[x.argmax(dim=1)], 'indices should be'),
        (lambda x: x.numpy(), 'to numpy'),
        (lambda x: np.asarray(x), 'to numpy'),
        (lambda x: x.long() @ x.long().T, 'not implemented'),
        (lambda x: torch.rand(3, device=x.device, generator=torch.Generator()), 'generator'),
        (lambda x: x.pin_memory(), 'cannot pin'),
        (lambda x: x.to('cuda:1'), 'invalid device ordinal'),
    ],
)
def test_the_device_refuses_what_cuda_refuses(mistake, told):
    with simulated_cuda(), pytest.raises((RuntimeError, TypeError), match=told):
        mistake(torch.ones(2, 3, device='cuda'))


def test_the_device_allows_what_cuda_allows():
    with simulated_cuda():
        host, scalar = torch.ones(2, 3), torch.tensor(2.0)
        x = host.cuda().requires_grad_()
        (x[torch.tensor([1])] * scalar).sum().backward()
        host[0] = x.grad[1]
        assert x.device == x.grad.device == x.new_zeros(1).device == CUDA
        assert host.to(x).is_cuda and x.type_as(host).is_cpu
        assert host.is_cpu and scalar.is_cpu and x.cpu().is_cpu
        assert host.numpy().tolist() == [[2] * 3, [1] * 3] and x.sum().item() == 6


def test_a_method_that_adds_a_cpu_tensor_fails_on_the_device_alone(run_on, predict_on, monkeypatch):
    class Careless(Method):
        def classify(self, features):
            return self.zero_shot(features) + torch.zeros(len(self.classes))

    monkeypatch.setitem(MODELS.module_dict, 'Careless', Careless)
    config = write_config('zeroshot', type='Careless')
    for command in (run_on, predict_on):
        command('cpu', config)
        with pytest.raises(RuntimeError, match='same device'):
            command('gpu', config)


# Every method.


@pytest.mark.slow
@pytest.mark.parametrize('method', shipped_methods())
def test_each_method_tests_and_predicts_as_on_the_cpu(run_on, predict_on, method):
    config = write_config(method)
    expected = run_on('cpu', config)
    assert_same_run(run_on('gpu', config), expected)
    assert expected['updates'] or method in ('zeroshot', 'zero'), 'It must adapt: see QUICK.'
    assert_same_rows(predict_on('gpu', config), predict_on('cpu', config))


@pytest.mark.slow
@pytest.mark.parametrize('method', shipped_methods())
def test_each_method_takes_its_state_from_device_to_device(backbone, tmp_path, method):
    model = build(method, backbone)
    batches = batches_for(model, 4)
    expected = [model.step(batch) for batch in batches]
    fitted = model.fit(batches[0], batch_size=4)
    State(model).restart()
    model.step(batches[0])
    with simulated_cuda():
        logits = model.to('cuda').step(batches[1])
        assert logits.device == CUDA
        assert_close(logits, expected[1])
        model.save_state(tmp_path / 'gpu.pth')
        assert_close(model.cpu().step(batches[2]), expected[2])
        model.cuda().load_state(tmp_path / 'gpu.pth')
        assert_close(model.step(batches[2]), expected[2])
        assert_close(model.step(batches[3]), expected[3])
        assert_close(model.fit(batches[0].cuda(), batch_size=4), fitted)


@pytest.mark.slow
def test_stages_and_a_resnet(run_on, predict_on, tmp_path):
    vision = dict(image_size=32, layers=[1, 1, 1, 1], width=4, head_width=32)
    resnet = ['--backbone', write_clip(tmp_path / 'resnet', vision_cfg=vision, text_cfg=TEXT)]
    config = write_config('tent', stages=SHIPPED_STAGES, interval=8)
    assert_same_run(run_on('gpu', config, *resnet), run_on('cpu', config, *resnet))
    assert_same_rows(predict_on('gpu', config, *resnet), predict_on('cpu', config, *resnet))


# The loader.


def test_cached_features_mix_with_new_ones_and_are_each_devices_own(run_on):
    config = write_config('adaprompt')
    expected = run_on('cpu', config)
    runs = [run_on('gpu', config, *flags) for flags in (['--limit', 5], [], [])]
    assert [results['stored_images'] for results in runs] == [0, 5, 16]
    for results in runs[1:]:
        assert_same_run(results, expected)


@pytest.mark.parametrize('workers', [0, 1])
def test_the_loader_encodes_pinned_images_a_batch_ahead_on_a_stream_of_its_own(
    adaprompt, fitted_clip, workers
):
    paths = write_photos('photos', count=12)
    with simulated_cuda() as gpu:
        inferencer = AdaPromptInferencer(
            'zeroshot', classes=CLASSES, backbone=fitted_clip, workers=workers
        )
        loader = inferencer.preprocess(paths, batch_size=4)
        encoded = [gpu.side_calls['conv2d'] for _ in loader]
    assert encoded == [2, 3, 3] and gpu.calls['conv2d'] == 3
    assert gpu.pinned == 3 and not gpu.calls['synchronize']


@pytest.mark.parametrize(
    ('owner', 'call'), [(Stream, 'wait_stream'), (torch.Tensor, 'record_stream')]
)
def test_a_loader_that_left_out_a_call_between_its_streams_would_fail(
    adaprompt, fitted_clip, owner, call
):
    paths = write_photos('photos', count=3)
    with simulated_cuda(), pytest.MonkeyPatch.context() as patch:
        inferencer = AdaPromptInferencer('zeroshot', classes=CLASSES, backbone=fitted_clip)
        patch.setattr(owner, call, lambda *_: None)
        with pytest.raises(RuntimeError, match=f'without {call}'):
            inferencer(paths)


def test_a_data_preprocessor_normalises_on_the_device(run_on):
    preprocessor = dict(mean=[120, 110, 100], std=[70] * 3, to_rgb=True)
    config = write_config('adaprompt', data_preprocessor=preprocessor)
    assert_same_run(run_on('gpu', config), run_on('cpu', config))


# The commands' options, and Python.


def test_a_run_resumes_on_the_other_device(adaprompt, small_run, tmp_path):
    trouble = Trouble(tmp_path / 'trouble')
    command = ['test', write_config('adaprompt_plus'), *small_run, '--limit', 16, *trouble.flags]
    assert adaprompt(*command, '--work-dir', 'whole').status == 0
    for device in ('gpu', 'cpu'):  # Each stops in the middle of a stream.
        trouble.plan((0, 0 if device == 'gpu' else 1, 'signal', 'SIGTERM'))
        with DEVICES[device]():
            outcome = adaprompt(*command, '--work-dir', 'run', '--resume')
        assert outcome.status == 128 + signal.SIGTERM
    trouble.plan()
    with simulated_cuda():
        outcome = adaprompt(*command, '--work-dir', 'run', '--resume')
    assert 'Resuming with 24 images done' in outcome.out and NOTICE in outcome.out
    assert_same_run(read_results('run'), read_results('whole'))


def test_a_second_pass_an_export_and_state_from_the_other_device(predict_on):
    config, rows = write_config('adaprompt_plus'), {}
    for device in DEVICES:
        saving = ['--export', f'{device}.safetensors', '--save-state', f'{device}.pth']
        rows[device] = predict_on(device, config, '--second-pass', *saving)
    assert_same_rows(rows['gpu'], rows['cpu'])
    exports = (load_file(f'{device}.safetensors') for device in DEVICES)
    torch.testing.assert_close(*exports, atol=1e-3, rtol=1e-3)
    for device, other in (('gpu', 'cpu'), ('cpu', 'gpu')):
        loading = ['--load-state', f'{other}.pth', '--no-adapt']
        assert_same_rows(predict_on(device, config, *loading), rows['cpu'])


@pytest.mark.parametrize('precision', ['bfloat16', 'float16'])
def test_amp_takes_the_precision_that_the_gpu_has(run, precision):
    command = [write_config('adaprompt'), '--corruptions', 'fog', '--limit', 8]
    with simulated_cuda(bfloat16=precision == 'bfloat16'):
        exact, mixed = run(*command), run(*command, '--amp')
    assert mixed['settings']['precision'] == precision
    errors = abs(mixed['predictions']['confidence'] - exact['predictions']['confidence'])
    assert 0 < errors.max() < 0.1


@pytest.mark.parametrize('tower', ['bfloat16, compiled', 'bfloat16'])
def test_fast_compiles_the_tower_or_goes_on_without_a_compiler(run, monkeypatch, tower):
    def missing(_):
        raise RuntimeError('Cannot find a working triton installation.')

    # No compiler has a target for this device.
    monkeypatch.setattr(torch, 'compile', lambda f, **_: f if 'compiled' in tower else missing)
    command = [write_config('adaprompt'), '--corruptions', 'fog', '--limit', 8]
    with simulated_cuda(bfloat16=True):
        exact, fast = run(*command), run(*command, '--fast')
    assert (fast['settings']['fast'], fast['settings']['precision']) == (tower, 'bfloat16')
    assert ('triton' in fast['out']) == (tower == 'bfloat16')
    errors = abs(fast['predictions']['confidence'] - exact['predictions']['confidence'])
    assert 0 < errors.max() < 0.1


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, 'conv'), reason='needs torch 2.9')
@pytest.mark.parametrize('precision', ['tf32', 'ieee'])
def test_tf32_is_off_for_a_caller_who_uses_the_newer_switches(backbone, precision):
    def precisions():
        return [operation.fp32_precision for operation in operations]

    operations = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    model, before, seen = build('zeroshot', backbone), precisions(), []
    model.adapt = lambda _: seen.extend(precisions())
    try:
        for operation in operations:
            operation.fp32_precision = precision
        with simulated_cuda():
            model.cuda().step(torch.ones(1, DIM))
        assert len(seen) == 2 and 'tf32' not in seen
        assert precisions() == [precision] * 2
    finally:
        for operation, own in zip(operations, before, strict=True):
            operation.fp32_precision = own


def test_the_inferencer_takes_the_gpu_unless_told_otherwise(adaprompt, fitted_clip):
    paths, scores = write_photos('photos', count=12), {}
    options = dict(classes=CLASSES, backbone=fitted_clip)
    with simulated_cuda():
        for device in (None, 'cpu'):
            inferencer = AdaPromptInferencer(write_config('adaprompt'), device=device, **options)
            results = inferencer(paths, batch_size=4, show_dir='shown')
            scores[str(inferencer.model.backbone.device)] = [r['pred_scores'] for r in results]
            assert inferencer.model.updates
    np.testing.assert_allclose(scores['cuda:0'], scores['cpu'], atol=ATOL)
    assert len(list(Path('shown').iterdir())) == len(paths)


def test_methods_that_share_a_backbone_each_take_their_state_along(fitted_clip):
    shared = OpenCLIP(fitted_clip)
    models = [build_method(name, shared, CLASSES) for name in ('zeroshot', 'tda')]
    (batch,) = batches_for(models[0], 1)
    models[1].step(batch)
    expected = [model.predict(batch) for model in models]
    with simulated_cuda():
        for model, logits in zip(models, expected, strict=True):
            assert_close(model.to('cuda').predict(batch), logits)


def test_a_backbone_may_load_its_model_straight_onto_the_gpu(fitted_clip):
    loaded, own = OpenCLIP(fitted_clip), Backbone()
    pixels = torch.arange(3 * 32 * 32).byte().view(1, 3, 32, 32)
    expected = loaded(pixels)
    with simulated_cuda():
        own.freeze(loaded.clip.cuda(), loaded.text.tokenizer, loaded.preprocess_cfg, 'own')
        torch.testing.assert_close(own(pixels).cpu(), expected)
    assert own.identity['sha256'] == loaded.identity['sha256']


def test_a_method_may_be_built_on_a_backbone_that_is_on_the_gpu(adaprompt, fitted_clip):
    def scores(backbone):
        results = AdaPromptInferencer(build_method('tent', backbone, CLASSES))(paths, batch_size=3)
        return [result['pred_scores'] for result in results]

    paths = write_photos('photos', count=6)
    expected = scores(OpenCLIP(fitted_clip))
    with simulated_cuda():
        np.testing.assert_allclose(scores(OpenCLIP(fitted_clip).cuda()), expected, atol=ATOL)


@pytest.mark.slow
def test_check_method_takes_a_backbone_on_the_gpu(fitted_clip):
    with simulated_cuda() as gpu:
        check_method(quick_model('tent'), OpenCLIP(fitted_clip).cuda())
    assert gpu.calls['softmax']
