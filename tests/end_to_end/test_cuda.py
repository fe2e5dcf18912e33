"""A real GPU gives what the CPU gives. Without one, test_simulated_cuda.py runs."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from mmpretrain.registry import MODELS
from small import DIM, EAGER, REPOSITORY

from adaprompt_plugin import UserError
from adaprompt_plugin.config.loading import load_config, shipped

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA device')

METHODS = [name for name in shipped() if name.endswith('_cifar10c')]
CLASSES = ['cat', 'dog', 'sea lion', 'fire truck']


@pytest.fixture(autouse=True)
def _tf32_allowed():
    """As a user's program may have it. The plugin turns it off for its own work."""
    torch.backends.cuda.matmul.allow_tf32 = True  # Convolutions have it by default.
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def build(config, backbone, device):
    cfg = load_config(config, backbone=backbone)
    if 'buffer' in cfg.model:
        cfg.model.buffer.update(capacity=8, threshold=0.2)
    model = MODELS.build(cfg.model).to(device)
    model.set_classes(CLASSES)
    return model


def batches_for(model, count=4, size=16):
    generator = torch.Generator().manual_seed(0)
    if model.tunes_image_tower:
        return torch.randint(256, (count, size, 3, 32, 32), generator=generator, dtype=torch.uint8)
    return torch.randn(count, size, model.views, DIM, generator=generator)


def confidences(folder):
    return np.load(f'{folder}/predictions.npz')['confidence']


@pytest.mark.parametrize('config', METHODS)
def test_each_method_adapts_as_on_the_cpu(config, tiny_clip):
    cpu, gpu = (build(config, tiny_clip, device) for device in ('cpu', 'cuda'))
    for batch in batches_for(cpu, count=2):
        logits = gpu.step(batch)
        assert logits.is_cuda
        expected = cpu.step(batch).softmax(-1)
        torch.testing.assert_close(logits.softmax(-1).cpu(), expected, atol=2e-3, rtol=0)
    assert gpu.updates == cpu.updates


@pytest.mark.parametrize('config', METHODS)
def test_state_saved_on_the_gpu_goes_on_on_the_cpu(config, tiny_clip, tmp_path):
    cpu, gpu = (build(config, tiny_clip, device) for device in ('cpu', 'cuda'))
    first, second = batches_for(cpu, count=2)
    gpu.step(first)
    gpu.save_state(tmp_path / 'state.pth')
    cpu.load_state(tmp_path / 'state.pth')
    expected = gpu.step(second).softmax(-1).cpu()
    torch.testing.assert_close(cpu.step(second).softmax(-1), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize('config', ['adaprompt_cifar10c', 'adaprompt_plus_cifar10c'])
def test_waits_on_the_host_do_not_grow_with_the_batch(config, tiny_clip, recwarn):
    def waits(size):
        model = build(config, tiny_clip, 'cuda')
        first, second = batches_for(model, count=2, size=size).cuda()
        model.step(first)
        recwarn.clear()
        torch.cuda.set_sync_debug_mode('warn')
        try:
            model.step(second)
        finally:
            torch.cuda.set_sync_debug_mode('default')
        return sum('synchronizing' in str(warning.message) for warning in recwarn)

    warnings.simplefilter('always')
    assert 0 < waits(256) <= waits(32)


def test_fast_runs_a_compiled_tower_near_the_plain_one(adaprompt, small_run):
    run = ['test', 'zeroshot_cifar10c', *small_run, '--work-dir']
    assert adaprompt(*run, 'plain').status == adaprompt(*run, 'fast', '--fast').status == 0
    assert 'compiled' in json.loads(Path('fast/results.json').read_text())['settings']['fast']
    np.testing.assert_allclose(confidences('fast'), confidences('plain'), atol=0.1)


def test_a_whole_run_matches_the_cpu_and_its_own_cached_features(adaprompt, small_run):
    run = ['test', 'adaprompt_cifar10c', *small_run, *EAGER, '--work-dir']
    script = [sys.executable, '-m', 'adaprompt_cli', *run, 'cpu']
    subprocess.run(script, check=True, env=dict(os.environ, CUDA_VISIBLE_DEVICES=''))
    for folder in ('gpu', 'stored'):
        assert adaprompt(*run, folder).status == 0
    assert adaprompt(*run, 'amp', '--amp').status == 0

    record = {
        name: json.loads(Path(name, 'results.json').read_text())
        for name in ('gpu', 'stored', 'amp')
    }
    assert record['gpu']['hardware'] == torch.cuda.get_device_name()
    assert [record[name]['stored_images'] for name in record] == [0, 120, 0]
    assert record['amp']['settings']['precision'] in ('bfloat16', 'float16')
    np.testing.assert_allclose(confidences('gpu'), confidences('cpu'), atol=2e-3)
    np.testing.assert_array_equal(confidences('stored'), confidences('gpu'))
    np.testing.assert_allclose(confidences('amp'), confidences('gpu'), atol=0.1)


@pytest.mark.parametrize('ranks', ['1', '2'])  # They meet on gloo, and so may share a GPU.
def test_ranks_match_one_process(adaprompt, small_run, ranks):
    run = ['adaprompt_cifar10c', *small_run, *EAGER, '--no-store', '--work-dir']
    assert adaprompt('test', *run, 'alone').status == 0
    launch = ['bash', REPOSITORY / 'tools/dist_test.sh', run[0], ranks, *run[1:], 'ranks']
    subprocess.run(launch, check=True, timeout=300)
    np.testing.assert_allclose(confidences('ranks'), confidences('alone'), atol=2e-3)


def test_sweep_workers_use_the_gpu(adaprompt, small_run):
    assert adaprompt('sweep', 'adaprompt_cifar10c', *small_run, '--work-dir', 'out').status == 0
    records = [json.loads(path.read_text()) for path in Path('out').rglob('results.json')]
    assert [record['hardware'] for record in records] == [torch.cuda.get_device_name()] * 3


def test_running_out_of_memory_names_the_setting_to_lower(tiny_clip):
    model = build('adaprompt_cifar10c', tiny_clip, 'cuda')
    pixels = torch.zeros(50_000, 3, 32, 32, dtype=torch.uint8)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**28
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(UserError, match=r'Lower model\.backbone\.chunk_size'), torch.no_grad():
            model.backbone(pixels)
        model.backbone.chunk_size = 500
        with torch.no_grad():
            assert model.backbone(pixels).shape == (50_000, DIM)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
