"""The command in other processes, and what a run leaves in its work directory.

PYTEST_DONT_REWRITE: tests import this module before pytest loads it as a plugin.
"""

import json
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from small import EAGER, REPOSITORY, Outcome
from torch.utils._pytree import tree_map_only
from trouble import DEADLINE, Trouble

from adaprompt_cli import main

IMAGES, BATCH = 40, 8  # Of each of the three domains of `small_run`.
EVERY_BATCH = ['--cfg-options', 'default_hooks.adaptation.snapshot_seconds=0']

# A fork of this server has the package imported already, which saves seconds on each process.
FORKS = multiprocessing.get_context('forkserver')
FORKS.set_forkserver_preload(['fork_server'])


def free_port():
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return probe.getsockname()[1]


def _become_command(command, arguments, env, folder, out, err):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    os.dup2(out.fileno(), 1)
    os.dup2(err.fileno(), 2)
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)  # As in a new process.
    sys.exit(command(arguments))


def _script(arguments):
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name='__main__')


class Fork:
    """`adaprompt ARGUMENTS`. It writes to pipes, which a full disk leaves working."""

    def __init__(self, arguments, env, command=main):
        self.readers, writers = zip(FORKS.Pipe(False), FORKS.Pipe(False), strict=True)
        arguments = [str(argument) for argument in arguments]
        self.process = FORKS.Process(
            target=_become_command,
            args=(command, arguments, os.environ | env, Path.cwd(), *writers),
        )
        self.process.start()
        for writer in writers:
            writer.close()

    def outcome(self, seconds=DEADLINE):
        self.process.join(seconds)
        assert not self.process.is_alive(), f'Still running after {seconds} s.'
        texts = [Path(f'/dev/fd/{reader.fileno()}').read_text() for reader in self.readers]
        return Outcome(self.process.exitcode, *texts)

    def kill(self):
        self.process.kill()


class Program:
    """A script or other program, started as a user's shell would."""

    def __init__(self, arguments, env, folder):
        self.logs = [Path(tempfile.mkstemp(dir=folder)[1]) for _ in range(2)]
        with self.logs[0].open('w') as out, self.logs[1].open('w') as err:
            self.process = subprocess.Popen(
                [str(argument) for argument in arguments],
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def outcome(self, seconds=DEADLINE):
        return Outcome(self.process.wait(seconds), *(log.read_text() for log in self.logs))

    def kill(self):
        for number in (signal.SIGTERM, signal.SIGKILL):  # A launcher passes on only the first.
            if self.process.poll() is None:
                os.killpg(self.process.pid, number)
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(40)


class Starter:
    def __init__(self, log_folder):
        self.log_folder, self.started = log_folder, []

    def fork(self, *arguments, **env):
        self.started.append(Fork(arguments, env))
        return self.started[-1]

    def script(self, *arguments, **env):
        """`python ARGUMENTS`, in a fork."""
        self.started.append(Fork(arguments, env, _script))
        return self.started[-1]

    def ranks(self, size, *arguments):
        """As a launcher starts them, but with none to end the others when one dies."""
        env = dict(WORLD_SIZE=str(size), MASTER_ADDR='127.0.0.1', MASTER_PORT=str(free_port()))
        return [
            self.fork(*arguments, '--launcher', 'pytorch', RANK=rank, LOCAL_RANK=rank, **env)
            for rank in map(str, range(size))
        ]

    def program(self, *arguments, **env):
        self.started.append(Program(arguments, env, self.log_folder))
        return self.started[-1]


@pytest.fixture
def start(tmp_path, tmp_path_factory, monkeypatch):
    """Starts processes from an empty folder, and leaves none behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('GLOO_SOCKET_IFNAME', 'lo')
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')
    monkeypatch.setenv('PYTHON', sys.executable)
    monkeypatch.setenv('PYTHONPATH', str(REPOSITORY / 'tests/support'), prepend=os.pathsep)
    starter = Starter(tmp_path_factory.mktemp('output'))
    yield starter
    for started in starter.started:
        started.kill()


@pytest.fixture
def trouble(tmp_path):
    return Trouble(tmp_path / 'trouble')


@pytest.fixture(scope='session')
def eager_run(small_run):
    """A config and flags under which the prompts are tuned in each of three streams."""
    return ['adaprompt_cifar10c', *small_run, *EAGER]


@pytest.fixture(scope='session')
def uninterrupted(eager_run, tmp_path_factory):
    """The work directory of `eager_run` in one process."""
    folder = tmp_path_factory.mktemp('uninterrupted')
    assert main(['test', *eager_run, '--work-dir', str(folder)]) == 0
    predictions = np.load(folder / 'predictions.npz')
    # Equal confidences then mean equal prompts, all along the stream.
    assert len(set(predictions['confidence'])) > 2 * IMAGES
    assert all(snapshot['columns']['updates'].sum() > 2 for snapshot in snapshots(folder).values())
    return folder


def succeeded(*started):
    outcomes = [each.outcome() for each in started]
    assert [outcome.status for outcome in outcomes] == [0] * len(started), outcomes
    return outcomes[0]


def snapshots(work_dir):
    paths = sorted(Path(work_dir).glob('snapshots/stream-*.pth'))
    return {int(path.stem[-3:]): torch.load(path, weights_only=True) for path in paths}


def positions(work_dir):
    """The batches saved, by stream."""
    return {number: snapshot['position'] for number, snapshot in snapshots(work_dir).items()}


def assert_same_results(work_dir, expected):
    """Bit for bit: every prediction and confidence, and the state at the end."""
    folders = Path(work_dir), Path(expected)
    np.testing.assert_equal(*(dict(np.load(folder / 'predictions.npz')) for folder in folders))
    states = (torch.load(folder / 'adapted.pth', weights_only=True)['state'] for folder in folders)
    np.testing.assert_equal(*map(_as_arrays, states))
    scores = (json.loads((folder / 'results.json').read_text())['domains'] for folder in folders)
    one, other = ({name: dict(own, seconds=0) for name, own in each.items()} for each in scores)
    assert one == other


def assert_units_predict_as(sweep_dir, expected, names):
    """A sweep has a stream for each of `names`, equal to that domain of one run."""
    whole = np.load(expected / 'predictions.npz')
    parts = [np.load(path) for path in Path(sweep_dir).glob('units/*/predictions.npz')]
    assert sorted(part['domains'].item() for part in parts) == sorted(names)
    for part in parts:
        own = whole['domains'][whole['domain']] == part['domains'].item()
        for column in ('row', 'before', 'predicted', 'confidence'):
            np.testing.assert_equal(part[column], whole[column][own])


def _as_arrays(state):
    return tree_map_only(torch.Tensor, torch.Tensor.numpy, state)
