"""No output costs a user a file, its link or its mode, and no stop costs the work so far."""

import errno
import multiprocessing
import os
import resource
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES as CLASSES
from photos import write_photos
from PIL import Image
from small import EAGER, pictures, write_fitted_clip

from adaprompt_plugin import AdaPromptInferencer, Method
from adaprompt_plugin.backbones.loading.weights import Weights
from adaprompt_plugin.utils.files import replacing


@pytest.fixture
def predict(adaprompt, fitted_clip):
    write_photos('photos')
    flags = ['--class-folders', '--backbone', fitted_clip, '--batch-size', 4]
    flags += ['--method', 'adaprompt']
    return lambda *more: adaprompt('predict', 'photos', *flags, *more)


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Weights, 'load', lambda _: pytest.fail('The refusal came too late.'))


@pytest.mark.parametrize('alias', [None, os.symlink, os.link])
@pytest.mark.parametrize('flag', ['--report', '--save-state'])
def test_an_image_is_never_overwritten_under_any_name(predict, no_weights, flag, alias):
    image = output = next(Path('photos').glob('*/*'))
    before = image.read_bytes()
    if alias:
        alias(image, output := Path('other'))
    assert 'would overwrite' in predict('--out', 'p.csv', flag, output).refusal
    assert image.read_bytes() == before


def test_the_other_commands_never_overwrite_the_models_files(adaprompt, data_root, tmp_path):
    model = ['--backbone', write_fitted_clip(tmp_path / 'model')]
    test = ['test', 'zeroshot_cifar10c', *model, '--data-root', data_root, '--corruptions', 'fog']
    assert 'would overwrite' in adaprompt(*test, '--out', 'model/open_clip_config.json').refusal
    assert adaprompt(*test, '--work-dir', 'work').status == 0
    out = ['--out', 'model/open_clip_model.safetensors']
    assert 'would overwrite' in adaprompt('export', 'zeroshot', 'work/adapted.pth', *out).refusal


def test_a_users_config_is_overwritten_neither_by_out_nor_by_the_saved_one(adaprompt, small_run):
    base = '{"_base_": "adaprompt::zeroshot_cifar10c.py"}'
    Path('own.json').write_text(base)
    assert (
        'would overwrite' in adaprompt('test', 'own.json', *small_run, '--out', 'own.json').refusal
    )
    Path('more').mkdir()
    Path('more/own.json').write_text('{"_base_": "../own.json"}')
    assert adaprompt('test', 'more/own.json', *small_run, '--work-dir', '.').status == 0
    assert Path('own.json').read_text() == base


def test_a_link_stays_a_link_and_a_private_file_private(predict):
    Path('kept.csv').touch(mode=0o600)
    Path('link.csv').symlink_to('kept.csv')
    assert predict('--out', 'link.csv').status == 0
    assert Path('link.csv').is_symlink() and Path('kept.csv').read_text().startswith('path,')
    assert stat.S_IMODE(Path('kept.csv').stat().st_mode) == 0o600


@pytest.mark.parametrize('suffix', ['py', 'json'])
def test_a_config_that_the_method_inherits_is_never_overwritten(predict, no_weights, suffix):
    text = dict(py="model = dict(type='TDA')", json='{"model": {"type": "TDA"}}')[suffix]
    Path(base := f'base.{suffix}').write_text(text)
    Path('mine.py').write_text(f'_base_ = {base!r}')
    outcome = predict('--out', 'p.csv', '--method', 'mine.py', '--report', base)
    assert 'would overwrite' in outcome.refusal and Path(base).read_text() == text


@pytest.mark.parametrize(
    ('flag', 'name'),
    [
        ('--report', 'holiday.jpg'),
        ('--report', 'my_methods.py'),
        ('--save-state', 'weights.pth'),
        ('--out', 'labels.csv'),
        ('--export', 'model.safetensors'),
        ('--review', 'index.html'),
    ],
)
def test_an_output_replaces_nothing_that_no_run_could_write_again(predict, no_weights, flag, name):
    Path(name).write_text('path,label\n<1>.png,cat\n')
    if flag == '--save-state':
        torch.save(dict(weight=torch.ones(1)), name)
    assert 'which holds' in predict('--out', 'p.csv', flag, name).refusal


OUTPUTS = dict(
    out='p.csv',
    review='r.html',
    report='r.json',
    export='c.safetensors',
    save_state='s.pth',
    label_studio='t.json',
    show_dir='pictures',
)


@pytest.mark.parametrize(
    ('closed', 'mode', 'shared'),
    [
        ('photos/bear/000.png', 0o644, 0o044),
        ('photos/bear/000.png', 0o640, 0o040),
        ('photos/bear/000.png', 0o600, 0),
        ('photos', 0o700, 0),
        ('.', 0o700, 0o044),  # It holds the outputs too.
    ],
)
def test_outputs_are_no_more_open_than_the_originals(predict, cache, closed, mode, shared):
    Path('p.csv').touch()
    os.chmod(closed, mode)
    flags = [part for key, name in OUTPUTS.items() for part in (f'--{key}'.replace('_', '-'), name)]
    assert predict(*flags).status == 0
    written = [path for path in (*Path().iterdir(), *Path('pictures').iterdir()) if path.is_file()]
    assert {path.stat().st_mode & 0o077 for path in written} == {shared}
    if not shared:
        assert not any(path.stat().st_mode & 0o077 for path in cache.rglob('*.f*'))


def test_the_inferencers_outputs_are_no_more_open_either(predict, fitted_clip):
    Path('photos').chmod(0o700)
    inferencer = AdaPromptInferencer(classes=CLASSES, backbone=fitted_clip)
    inferencer(list(map(Image.open, Path('photos').glob('*/*'))), show_dir='pictures')
    inferencer.save('s.pth')
    inferencer.export('c.safetensors')
    written = [Path('s.pth'), Path('c.safetensors'), *Path('pictures').iterdir()]
    assert not any(path.stat().st_mode & 0o077 for path in written)


@pytest.mark.parametrize('call', ['chown', 'chmod'])
@pytest.mark.parametrize('number', [errno.EINVAL, errno.ENOTSUP, errno.EPERM])
def test_a_system_that_refuses_to_set_owners_or_modes_stops_no_output(
    predict, monkeypatch, call, number
):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    Path('p.csv').touch()
    monkeypatch.setattr(os, call, refuse)
    assert predict('--out', 'p.csv').status == 0 and Path('p.csv').read_text().startswith('path,')


def test_the_draft_of_a_killed_writer_is_cleared_and_that_of_a_living_one_is_not(predict):
    def die():
        with replacing('killed.csv'):
            signal.raise_signal(signal.SIGKILL)

    (job := multiprocessing.get_context('fork').Process(target=die)).start()
    job.join(60)
    (left,) = Path().glob('.*.part')
    with replacing('living.csv') as file:
        assert predict('--out', 'p.csv').status == 0 and not left.exists()
        file.write(b'whole')
    assert Path('living.csv').read_text() == 'whole' and not list(Path().glob('.*'))


def test_a_pipe_is_not_replaced(predict, no_weights):
    os.mkfifo('pipe.csv')
    assert 'not a regular file' in predict('--out', 'pipe.csv').refusal


def test_a_full_disk_is_found_before_the_work(predict, no_weights):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400, before[1]))
    try:
        outcome = predict('--out', 'p.csv')
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert 'Cannot write p.csv' in outcome.refusal


def test_a_refused_run_leaves_the_saved_config_alone(adaprompt, small_run):
    command = ['test', 'adaprompt_cifar10c', *small_run, '--work-dir', 'work']
    adaprompt(*command, *EAGER)
    saved = Path('work/adaprompt_cifar10c.py').read_text()
    assert 'capacity=8' in saved and 'Cannot resume' in adaprompt(*command, '--resume').refusal
    assert Path('work/adaprompt_cifar10c.py').read_text() == saved
    adaprompt(*command)
    assert Path('work/earlier/1/adaprompt_cifar10c.py').read_text() == saved


@pytest.mark.parametrize('nohup', [False, True])
def test_a_closing_terminal_keeps_the_predictions_so_far(predict, monkeypatch, nohup):
    step = Method.step
    monkeypatch.setattr(Method, 'step', lambda *a: signal.raise_signal(signal.SIGHUP) or step(*a))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)
    try:
        outcome = predict('--out', 'p.csv')
    finally:
        signal.signal(signal.SIGHUP, before)
    rows, images = len(Path('p.csv').read_text().splitlines()) - 1, list(Path().glob('photos/*/*'))
    assert (outcome.status, rows) == ((0, len(images)) if nohup else (128 + signal.SIGHUP, 4))


@pytest.mark.parametrize('method', ['tent', 'adaprompt_plus'])
def test_threads_take_turns_on_one_inferencer(fitted_clip, method):
    images = list(pictures(np.arange(16) % 10))

    def scores_after(pool_map):
        inferencer = AdaPromptInferencer(method, classes=CLASSES, backbone=fitted_clip)
        list(pool_map(lambda turn: inferencer(images, adapt=turn % 2 == 0), range(12)))
        return [result['pred_scores'] for result in inferencer(images, adapt=False)]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(scores_after(pool.map), scores_after(map))
