"""Real parts, made small: an open_clip model, a benchmark's files, and the command itself."""

import itertools
import logging
import os
import signal
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests
import shortcuts
import torch
from huggingface_hub import constants as hub
from hypothesis import settings
from mmengine.logging import MMLogger
from mmengine.registry import DefaultScope
from small import Outcome, read_results, write_cifar_c, write_clip, write_fitted_clip

from adaprompt_cli import main

settings.register_profile('seeded', derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile('seeded')


def pytest_configure():
    # Predictions are identical only at the same thread count, here and in child processes.
    os.environ['OMP_NUM_THREADS'] = '1'
    torch.set_num_threads(1)
    shortcuts.take()
    shortcuts.take_in_forks()


def pytest_collection_finish():
    # Tests edit modules several times a second, and cached bytecode could hide such an edit.
    os.environ['PYTHONDONTWRITEBYTECODE'] = '1'
    sys.dont_write_bytecode = True


@pytest.fixture(scope='module', autouse=True)
def _short_collections():
    shortcuts.forget_survivors()


@pytest.fixture(scope='session', autouse=True)
def _session_cache():
    """Keeps fixtures that outlive a test out of the user's own cache."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv('ADAPROMPT_CACHE', folder)
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test has an empty cache."""
    folder = tmp_path_factory.mktemp('cache')
    monkeypatch.setenv('ADAPROMPT_CACHE', str(folder))
    return folder


@pytest.fixture(autouse=True)
def _own_default_scope(monkeypatch):
    """The scope that a test or its runner sets ends with the test."""
    monkeypatch.setattr(DefaultScope, '_instance_dict', DefaultScope._instance_dict.copy())


@pytest.fixture(autouse=True)
def _no_real_archives(monkeypatch):
    """A data set that a test has misplaced would otherwise be fetched, gigabytes and all."""
    get = requests.get

    def from_loopback(url, **options):
        assert urlsplit(url).hostname in ('127.0.0.1', 'localhost'), f'A test asked for {url}'
        return get(url, **options)

    monkeypatch.setattr(requests, 'get', from_loopback)


@pytest.fixture(scope='session')
def tiny_clip(tmp_path_factory):
    """The `local-dir:` name of a two-layer open_clip model."""
    return write_clip(tmp_path_factory.mktemp('clip'))


@pytest.fixture(scope='session')
def fitted_clip(tmp_path_factory):
    """One of the same size that gets most of `data_root` right, so that its labels vary."""
    return write_fitted_clip(tmp_path_factory.mktemp('fitted'))


@pytest.fixture(scope='session')
def data_root(tmp_path_factory):
    """Holds CIFAR-10-C with fog, snow and contrast, 40 images a severity."""
    root = tmp_path_factory.mktemp('data')
    write_cifar_c(root / 'CIFAR-10-C')
    return root


@pytest.fixture(scope='session')
def small_run(tiny_clip, data_root):
    """Flags that make a `*_cifar10c` config quick."""
    return [
        *('--backbone', tiny_clip, '--data-root', str(data_root), '--batch-size', '8'),
        *('--corruptions', 'fog', 'snow', 'contrast'),
    ]


@pytest.fixture
def adaprompt(capfd, tmp_path, monkeypatch):
    """Runs the command in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture
def run(adaprompt, fitted_clip, data_root):
    """A run on fog that must succeed. It returns the results, with what was printed as 'out'."""
    numbers = itertools.count()

    def run(config, *flags):
        work_dir = f'run{next(numbers)}'
        defaults = ['--backbone', fitted_clip, '--data-root', data_root, '--batch-size', 8]
        if str(config).endswith('cifar10c') and '--dataset' not in flags:
            defaults += ['--corruptions', 'fog']
        outcome = adaprompt('test', config, *defaults, '--work-dir', work_dir, *flags)
        assert outcome.status == 0, outcome.err
        return dict(read_results(work_dir), out=outcome.out, work_dir=Path(work_dir))

    return run


@pytest.fixture
def undrawn(monkeypatch):
    """The figures that are saved. They are built but not rendered, which takes most of the time."""
    figures = []

    def savefig(figure, file, **_):
        figures.append(figure)
        file.write(b'.')

    monkeypatch.setattr('matplotlib.figure.Figure.savefig', savefig)
    return figures


@pytest.fixture
def warned():
    """The warnings that are logged outside a run. Its logger outlives pytest's capture."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = MMLogger.get_current_instance()
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """Hugging Face's client sends nothing, and has nothing cached."""
    monkeypatch.setenv('HF_HUB_OFFLINE', '1')
    monkeypatch.setattr(hub, 'HF_HUB_OFFLINE', True)
    monkeypatch.setattr(hub, 'HF_HUB_CACHE', str(tmp_path / 'hub'))
    return tmp_path / 'hub'


@pytest.fixture(scope='session')
def yardstick():
    """The folder of the reference model, images and traces."""
    if not (root := os.environ.get('ADAPROMPT_REFERENCE_DATA')):
        pytest.skip('needs the reference data: set ADAPROMPT_REFERENCE_DATA')
    if not Path(root, 'model/open_clip_config.json').is_file():
        pytest.fail(f'ADAPROMPT_REFERENCE_DATA={root} has no model/open_clip_config.json')
    return Path(root).resolve()


def pytest_sessionstart():
    # A shell's background jobs ignore Ctrl-C, and so would the commands that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
