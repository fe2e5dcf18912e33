"""A second run skips decoding and encoding, and is never served what is stale."""

import json
import multiprocessing
import os
import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import trees
from small import EAGER, write_cifar_c, write_clip

from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.images import catalog
from adaprompt_plugin.streams.cache import FeatureCache

FORK = multiprocessing.get_context('fork')
IN_THIS_PROCESS = ['--cfg-options', 'test_dataloader.num_workers=0']


@pytest.fixture
def work(monkeypatch):
    """Counts the images that are decoded and encoded."""
    counts, read_image, forward = Counter(), catalog.read_image, OpenCLIP.forward

    def decode(*arguments):
        counts['decoded'] += 1
        return read_image(*arguments)

    def encode(self, pixels):
        counts['encoded'] += pixels.shape[:-3].numel()
        return forward(self, pixels)

    monkeypatch.setattr(catalog, 'read_image', decode)
    monkeypatch.setattr(OpenCLIP, 'forward', encode)
    return counts


def confidences(results):
    return results['predictions']['confidence']


def test_each_image_is_encoded_once_and_then_never_again(run, work):
    first = run('adaprompt_cifar10c', *EAGER, *IN_THIS_PROCESS)
    assert work == dict(decoded=40, encoded=40) and first['updates']
    again = run('adaprompt_cifar10c', *EAGER, *IN_THIS_PROCESS)
    other = run('tda_cifar10c', '--seed', 1, '--batch-size', 5, *IN_THIS_PROCESS)
    assert work == dict(decoded=40, encoded=40)
    assert [results['stored_images'] for results in (first, again, other)] == [0, 40, 40]
    assert np.array_equal(confidences(first), confidences(again))


def test_a_batch_of_hits_and_misses_keeps_its_order(run, cache):
    plain = run('adaprompt_cifar10c', '--no-store', *EAGER)
    assert not list(cache.rglob('*.features'))
    run('zeroshot_cifar10c', '--limit', 15, '--seed', 1)
    mixed = run('adaprompt_cifar10c', *EAGER)
    assert mixed['stored_images'] == 15
    np.testing.assert_allclose(confidences(mixed), confidences(plain), atol=1e-3)


def test_views_are_encoded_once_and_never_cached(run, work, cache):
    run('tpt_cifar10c', '--limit', 3, *IN_THIS_PROCESS, 'model.views=10', 'model.steps=2')
    assert work == dict(decoded=3, encoded=30) and not list(cache.rglob('*.features'))


@pytest.mark.parametrize('config', ['tent_cifar10c', 'cliptta_cifar10c'])
def test_methods_that_tune_the_image_tower_refuse_cached_features(adaprompt, small_run, config):
    wanted = ['--cfg-options', 'default_hooks.adaptation.store_features=True']
    assert 'tunes the image tower' in adaprompt('test', config, *small_run, *wanted).refusal


def test_by_default_they_pass_a_filled_cache_by(run):
    run('zeroshot_cifar10c')
    results = run('tent_cifar10c')
    assert (results['stored_images'], results['updates']) == (0, 5)


def edit_config(folder, **changes):
    config = json.loads((folder / 'open_clip_config.json').read_text())
    config['model_cfg'] |= changes.pop('model_cfg', {})
    (folder / 'open_clip_config.json').write_text(json.dumps(config | changes))


@pytest.mark.slow
def test_a_changed_model_is_never_served_old_features(run, tiny_clip, tmp_path, monkeypatch):
    monkeypatch.setattr('adaprompt_plugin.backbones.base.cpu_has_bfloat16', lambda: True)
    folder = shutil.copytree(tiny_clip.removeprefix('local-dir:'), tmp_path / 'model')

    def served(*flags, name=f'local-dir:{folder}'):
        return run('zeroshot_cifar10c', '--backbone', name, '--limit', 4, *flags)['stored_images']

    assert (served(name=tiny_clip), served(), served('--amp')) == (0, 4, 0)
    changes = [
        lambda: write_clip(folder, seed=1),
        lambda: edit_config(folder, preprocess_cfg=dict(mean=[0.5] * 3)),
        lambda: edit_config(folder, preprocess_cfg=dict(interpolation='bilinear')),
        lambda: edit_config(folder, model_cfg=dict(quick_gelu=True)),
    ]
    for change in changes:
        change()
        assert served() == 0
    assert served() == 4


def test_a_changed_array_is_never_served_old_features(run, tmp_path):
    path = write_cifar_c(tmp_path / 'CIFAR-10-C', ['fog'], rows=8) / 'fog.npy'
    run('zeroshot_cifar10c', '--data-root', tmp_path)
    images = np.load(path)
    images[-1, 0, 0, 0] ^= 1
    np.save(path, images)
    assert run('zeroshot_cifar10c', '--data-root', tmp_path)['stored_images'] == 7


def test_a_changed_file_is_noticed_even_at_the_same_size_and_date(run, tmp_path):
    folder = trees.write_class_folders(tmp_path / 'imagenet-r', ['n01443537'], 3, suffix='.bmp')
    flags = ['--dataset', 'imagenet_r', '--data-root', tmp_path]
    run('zeroshot_cifar10c', *flags)
    one = next(folder.glob('*/*'))
    before = one.stat()
    one.write_bytes(one.read_bytes()[:-4] + b'edit')
    os.utime(one, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run('zeroshot_cifar10c', *flags)['stored_images'] == 2


def test_a_cache_that_cannot_be_written_only_warns(run, cache):
    (cache / 'features').touch()
    assert run('zeroshot_cifar10c')['out'].count('Going on without caching features') == 1


def key(number):
    return number.to_bytes(16, 'little')  # It ends in zeros, which NumPy's strings would drop.


def fill(root, numbers, before_each=lambda: None):
    store = FeatureCache(root, 'encoder', 2)
    for number in numbers:
        before_each()
        store.add([('partition', key(number))], np.float32([[number, -number]]))
        store.flush()


def found(root, numbers):
    store = FeatureCache(root, 'encoder', 2)
    features = {number: store.get('partition', key(number)) for number in numbers}
    return {n: feature.tolist() for n, feature in features.items() if feature is not None}


def test_two_processes_fill_the_cache_at_once(tmp_path):
    in_step = FORK.Barrier(2, timeout=60).wait
    jobs = [FORK.Process(target=fill, args=(tmp_path, range(n, n + 20), in_step)) for n in (0, 10)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join(60)
    assert found(tmp_path, range(40)) == {n: [n, -n] for n in range(30)}


def test_a_killed_writer_leaves_nothing_half_written(tmp_path):
    def die_while_writing():
        fill(tmp_path, [1])
        os.fsync = lambda file: (os.ftruncate(file, 20), signal.raise_signal(signal.SIGKILL))
        fill(tmp_path, [2])

    job = FORK.Process(target=die_while_writing)
    job.start()
    job.join(60)
    assert job.exitcode == -signal.SIGKILL
    assert found(tmp_path, range(4)) == {1: [1, -1]}
    fill(tmp_path, [2])
    assert found(tmp_path, range(4)) == {1: [1, -1], 2: [2, -2]}


def test_features_that_are_not_finite_are_not_kept_and_clearing_harms_no_reader(tmp_path):
    store = FeatureCache(tmp_path, 'encoder', 2)
    store.add([('partition', key(1)), ('partition', key(2))], np.float32([[1, np.nan], [2, -2]]))
    store.flush()
    assert store.get('partition', key(1)) is None
    assert store.get('partition', key(2)).tolist() == [2, -2]
    shutil.rmtree(Path(store.folder))
    assert store.get('partition', key(2)) is None


def test_the_cache_tells_its_size_and_can_be_cleared(adaprompt, small_run, cache):
    assert adaprompt('test', 'zeroshot_cifar10c', *small_run).status == 0
    files = list(cache.rglob('*.features'))
    size = sum(path.stat().st_size for path in files)
    assert f'{size / 1e6:.2f} MB' in adaprompt('store').out
    assert size > 0 and all(path.exists() for path in files)

    adaprompt('store', '--clear')
    assert not list(cache.rglob('*.features'))
    assert '0.00 MB' in adaprompt('store').out
