"""Shortcuts through costs that every small run pays, and that no test is about.

They apply in pytest's own process and in its forks. A command that a test starts as a program
runs without them, exactly as a user's does.
"""

import functools
import gc
import multiprocessing.forkserver
import os
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import mmengine.config.config
import mmengine.runner.runner
import open_clip

MEMORY_FOLDER = '/dev/shm'


def take():
    # Reading the vocabulary takes longer than building a small model.
    open_clip.factory.SimpleTokenizer = functools.cache(open_clip.SimpleTokenizer)
    # For its log, every runner starts a compiler to ask for its version.
    mmengine.runner.runner.collect_env = functools.cache(mmengine.runner.runner.collect_env)
    # No test cuts the power, so none has to wait for the disk. A bad descriptor still fails.
    os.fsync = os.fstat
    # By default the collector spends a tenth of the time on objects that are still in use.
    gc.set_threshold(50_000)
    _format_each_statement_once()
    _read_configs_in_memory()


def forget_survivors():
    """Later collections skip all that is alive now. mmengine runs one for every data set."""
    gc.collect()
    gc.freeze()


def take_in_forks():
    """Whoever starts the fork server, the tests or a sweep, it also imports `fork_server`."""
    preload = multiprocessing.forkserver.set_forkserver_preload
    multiprocessing.forkserver.set_forkserver_preload = lambda names: preload(
        [*names, 'fork_server']
    )
    # The server ignores its parent's `sys.path` until it forks.
    paths = [str(Path(__file__).parent), os.environ.get('PYTHONPATH')]
    os.environ['PYTHONPATH'] = os.pathsep.join(filter(None, paths))


def _format_each_statement_once():
    """A run has yapf format its config four times, and most statements are those of every run."""
    format_code, known = mmengine.config.config.FormatCode, {}

    def format_statements(text, **options):
        statements = re.split(r'\n(?=\w+=)', text)
        for statement in set(statements) - known.keys():
            known[statement], _ = format_code(statement, **options)
        return ''.join(map(known.get, statements)), True

    mmengine.config.config.FormatCode = format_statements


def _read_configs_in_memory():
    """mmengine writes three temporary copies of each config that it reads, and of each base."""
    if os.access(MEMORY_FOLDER, os.W_OK):
        in_memory = functools.partial(tempfile.TemporaryDirectory, dir=MEMORY_FOLDER)
        replaced = dict(vars(tempfile), TemporaryDirectory=in_memory)
        mmengine.config.config.tempfile = SimpleNamespace(**replaced)
