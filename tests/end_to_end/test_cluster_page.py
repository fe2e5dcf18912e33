"""Every command of docs/experiments/cluster.md, in a checkout with small stand-in configs."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from processes import assert_same_results, assert_units_predict_as, succeeded
from small import REPOSITORY

pytest_plugins = ['processes', 'local_slurm']

PAGE = (REPOSITORY / 'docs/experiments/cluster.md').read_text('utf-8')
COMMANDS = re.findall(r'```bash\n(.*?)```', PAGE, re.DOTALL)
KEYWORDS = ('dist_test.sh', '--resume', 'slurm_test.sh', '--workers', 'fetch', '--slurm', 'status')
DOMAINS = ['fog', 'snow', 'contrast']


def command_with(keyword):
    (command,) = [command for command in COMMANDS if keyword in command]
    return command


@pytest.fixture
def shell(start, uninterrupted, monkeypatch):
    """Runs the page's one command that holds a keyword."""
    Path('tools').symlink_to(REPOSITORY / 'tools')
    Path('configs/experiments').mkdir(parents=True)
    config = json.loads((uninterrupted / 'results.json').read_text())['config']
    Path('configs/adaprompt_cifar10c.py').write_text(config)
    experiment = "methods = dict(AdaPrompt=dict(config='../adaprompt_cifar10c.py'))"
    Path('configs/experiments/paper.py').write_text(experiment)
    monkeypatch.setenv('PATH', str(Path(sys.executable).parent), prepend=os.pathsep)

    def run(keyword):
        command = command_with(keyword).replace('--gpus 1', '--gpus 0')
        return succeeded(start.program('bash', '-c', command)).out

    return run


def test_no_command_is_left_out():
    assert sorted(map(command_with, KEYWORDS)) == sorted(COMMANDS)


@pytest.mark.slow
def test_two_ranks_and_resuming(shell, uninterrupted):
    assert 'waits for the others' in shell('dist_test.sh')
    assert_same_results('work_dirs/two_gpus', uninterrupted)
    assert 'Resuming with 120 images done' in shell('--resume')


@pytest.mark.slow
def test_two_slurm_tasks(shell, slurm, uninterrupted):
    assert 'waits for the others' in shell('slurm_test.sh')
    assert_same_results('work_dirs/srun', uninterrupted)


@pytest.mark.slow
def test_local_workers(shell, uninterrupted):
    shell('--workers')
    assert_units_predict_as('work_dirs/local', uninterrupted, DOMAINS)


@pytest.mark.slow
def test_an_array(shell, slurm, uninterrupted):
    assert 'All the weights and data are here' in shell('fetch')
    assert 'Submitted 3 tasks' in shell('--slurm')
    assert_units_predict_as('work_dirs/paper', uninterrupted, DOMAINS)
    assert shell('status').startswith('3 done, 0 running, 0 failed, 0 waiting')
