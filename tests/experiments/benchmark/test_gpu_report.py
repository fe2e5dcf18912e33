"""`adaprompt gpu-report`, made tiny, on the simulated GPU."""

import getpass
import itertools
import os
import re
import socket
import subprocess
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from processes import FORKS
from simulated_cuda import NAME, simulated_cuda
from torch.distributed.run import parse_args

from adaprompt_plugin.experiments.benchmark.gpu import checks, report, running, throughput

pytest_plugins = ['processes']
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason='test_cuda.py has a real GPU')


@pytest.fixture
def tiny_report(adaprompt, tiny_clip, monkeypatch, tmp_path_factory):
    """The report's text, and the cells of each of its rows."""
    # A new process would not have the simulated GPU, and no compiler has a target for it.
    monkeypatch.setattr(running, 'in_new_process', lambda work, *arguments: work(*arguments))
    monkeypatch.setattr(torch, 'compile', lambda function, **_: function)
    monkeypatch.setattr('adaprompt_plugin.streams.loader.MOST_WORKERS', 0)
    # A run's logger lives on in this process, and needs its folder.
    kept = SimpleNamespace(
        TemporaryDirectory=lambda **_: nullcontext(str(tmp_path_factory.mktemp('check')))
    )
    monkeypatch.setattr(running, 'tempfile', kept)

    def run():
        with simulated_cuda():
            outcome = adaprompt('gpu-report', '--backbone', tiny_clip, '--images', 5, '--rounds', 1)
        assert outcome.status == 0, outcome.err
        rows = re.findall(r'^\|(.*)\|$', outcome.out, re.MULTILINE)
        cells = [[cell.strip() for cell in row.split('|')] for row in rows]
        return outcome.out, {first: others for first, *others in cells}

    return run


@pytest.fixture
def programs_in_forks(start, monkeypatch):
    """Importing torch in four more processes would take most of the time."""

    def run(words, **_):
        _python, _flag, module, *arguments = words
        if module == 'adaprompt_cli':
            forks = [start.fork(*arguments)]
        else:
            assert module == 'torch.distributed.run'
            launch = parse_args(arguments)
            assert launch.module and launch.training_script == 'adaprompt_cli'
            forks = start.ranks(int(launch.nproc_per_node), *launch.training_script_args)
        status, out, err = max(fork.outcome() for fork in forks)
        return subprocess.CompletedProcess(words, status, out, err)

    monkeypatch.setattr(checks, 'subprocess', SimpleNamespace(run=run))


@pytest.mark.slow
def test_the_whole_report(tiny_report, programs_in_forks, monkeypatch, tmp_path_factory):
    small = dict(METHODS=['adaprompt_cifar10c', 'tent_cifar10c'], TOO_MANY_IMAGES=100)
    for name, value in dict(small, DECODED_SIDE=32, BUSY_IMAGES=4).items():
        monkeypatch.setattr(checks, name, value)
    # By this clock, a run on all five images takes 3 seconds, and one on a single image takes 1.
    clock = itertools.accumulate(itertools.cycle([0, 1, 0, 3, 0, 1]))
    monkeypatch.setattr(throughput, 'now', lambda device: next(clock))
    text, rows = tiny_report()

    assert text.startswith(NAME) and f'torch {torch.__version__.partition("+")[0]}' in text
    assert str(tmp_path_factory.getbasetemp()) not in text
    failed = {title: rows[title] for title in checks.CHECKS if 'Passed' not in rows[title][0]}
    # The sweep's workers are real processes, and so have only the CPU.
    assert list(failed) == ["A sweep's workers use the GPU"], failed
    assert "The workers used {'CPU" in failed["A sweep's workers use the GPU"][0]
    timed = [cells[::2] for name, cells in rows.items() if re.search('script|`.*--fast', name)]
    assert timed.count(['2 (2 to 2)', '1.00']) == 5
    assert rows[throughput.BARE][1] == '1.00' and text.count('Failed') == 1


def test_a_failure_is_a_row_without_private_names(tiny_report, monkeypatch):
    def telling():
        place = f'{getpass.getuser()} on {socket.gethostname()}'
        raise OSError(f"No | `room` in '{Path.home() / 'secret'}' or /srv/secret for {place}\nmore")

    def wrong_method():
        monkeypatch.setattr(checks, 'METHODS', ['no_such_cifar10c', 'zeroshot_cifar10c'])
        checks.methods_adapt()

    def in_new_process(work, folder, check, *arguments):
        if check not in (telling, wrong_method, fine):
            raise BrokenProcessPool('A process was terminated abruptly.')
        return work(folder, check, *arguments)

    def fine():
        pass

    monkeypatch.setattr(running, 'in_new_process', in_new_process)
    own = dict(telling=telling, crashing=os.abort, wrong=wrong_method, fine=fine)
    monkeypatch.setattr(report, 'CHECKS', own)
    _, rows = tiny_report()
    told = "**Failed:** `OSError: No    room  in 'PATH' or PATH for NAME on NAME`"
    assert rows['telling'] == [told] and rows['fine'] == ['Passed']
    assert 'AssertionError: no_such: ' in rows['wrong'][0]
    assert 'terminated' in rows['crashing'][0] and 'terminated' in rows['`predict --fast`'][0]


@pytest.mark.slow
def test_each_check_has_an_empty_folder_and_a_process_that_may_crash(monkeypatch):
    monkeypatch.setattr('adaprompt_plugin.experiments.benchmark.timing.PROCESSES', FORKS)
    assert 'BrokenProcessPool' in running.attempt(os._exit, 1).error
    assert running.attempt(os.listdir) == running.Outcome(value=[])


def test_without_a_gpu_it_says_so_in_one_line(adaprompt):
    outcome = adaprompt('gpu-report')
    assert 'needs a GPU' in outcome.refusal and not outcome.out
    assert throughput.report({}, 1) == throughput.NO_GPU


@pytest.mark.parametrize(
    ('flag', 'value'), [('--images', 1), ('--rounds', 0), ('--backbone', 'ViT-B-33')]
)
def test_a_mistake_is_refused_before_the_long_work(adaprompt, flag, value):
    with simulated_cuda():
        outcome = adaprompt('gpu-report', flag, value)
    assert str(value) in outcome.refusal and not outcome.out
