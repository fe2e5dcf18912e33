"""Several ranks on gloo, and tools/dist_test.sh."""

import json
import os
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest
from processes import IMAGES, assert_same_results, free_port, positions, succeeded
from small import EAGER, REPOSITORY
from trouble import wait_for

pytest_plugins = ['processes']

DIST_TEST = REPOSITORY / 'tools/dist_test.sh'
MINUTE = 60


@pytest.fixture
def ranks(start, eager_run, trouble):
    command = ['test', *eager_run, *trouble.flags, '--work-dir', 'run']
    return lambda size, *flags: start.ranks(size, *command, *flags)


@pytest.fixture
def dist_test(start, eager_run, trouble):
    config, *common = [*eager_run, *trouble.flags, '--work-dir', 'run']
    return lambda size, **env: start.program(DIST_TEST, config, size, *common, **env)


def domains_played(trouble, size):
    return [sorted({domain for domain, _ in trouble.played(rank)}) for rank in range(size)]


@pytest.mark.slow
@pytest.mark.parametrize('hands', [[[0, 1, 2]], [[0, 2], [1]], [[0], [1], [2]]], ids=len)
def test_any_number_of_ranks_predicts_as_one_process(ranks, trouble, uninterrupted, hands):
    outcome = succeeded(*ranks(len(hands), '--out', 'metrics.json'))
    assert 'fewer streams' not in outcome.out
    assert domains_played(trouble, len(hands)) == hands
    assert_same_results('run', uninterrupted)
    record = json.loads(Path('run/results.json').read_text())
    assert json.loads(Path('metrics.json').read_text())['accuracy'] == record['accuracy']


@pytest.mark.slow
@pytest.mark.parametrize(
    ('method', 'flags', 'images'),
    [
        ('adaprompt', ['--corruptions', 'fog', '--limit', '7', '--batch-size', '2'], 7),
        ('adaprompt', ['--protocol', 'continual'], 3 * IMAGES),
        ('adaprompt_released', [], 3 * IMAGES),
    ],
)
def test_one_stream_is_neither_split_nor_padded(
    adaprompt, start, small_run, trouble, method, flags, images
):
    command = ['test', f'{method}_cifar10c', *small_run, *flags, *EAGER, 'model.buffer.capacity=2']
    outcome = succeeded(*start.ranks(2, *command, *trouble.flags, '--work-dir', 'two'))
    assert 'fewer streams (1) than ranks (2)' in outcome.out
    assert [len(trouble.played(rank)) for rank in range(2)] == [images, 0]
    assert adaprompt(*command, '--work-dir', 'one', '--no-store').status == 0
    assert json.loads(Path('one/results.json').read_text())['updates']
    assert_same_results('two', 'one')


@pytest.mark.slow
def test_an_early_rank_outwaits_the_timeout_of_the_process_group(ranks, trouble, uninterrupted):
    timeout = 0.5
    trouble.plan(*((rank, 'start', 'shorten_timeouts', timeout) for rank in (0, 1)), (0, 0, 'hold'))
    both = ranks(2)
    wait_for(lambda: positions('run') == {1: 5}, "rank 1's stream")
    time.sleep(6 * timeout)
    trouble.release()
    succeeded(*both)
    assert_same_results('run', uninterrupted)


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all_and_another_number_resumes(ranks, trouble, adaprompt):
    # Rank 1 has finished, and is waiting. Rank 0 is in the first of its two streams.
    flags = ['--batch-size', '2']
    trouble.plan((0, 6, 'hold'), (0, 7, 'dawdle', 1))
    both = ranks(2, *flags)
    wait_for(lambda: positions('run') == {1: 20}, "rank 1's stream")
    trouble.held()
    os.kill(both[1].process.pid, signal.SIGUSR1)
    trouble.release()
    for rank in both:
        outcome = rank.outcome()
        assert outcome.status == 128 + signal.SIGUSR1, outcome
    assert 7 <= sum(positions('run').values()) - 20 == len(trouble.played(0)) // 2 < 40

    before = trouble.played(0) + trouble.played(1)
    trouble.plan()
    succeeded(*ranks(3, *flags, '--resume'))
    played = before + [image for rank in range(3) for image in trouble.played(rank)]
    assert len(played) == len(set(played)) == 3 * IMAGES
    succeeded(*ranks(1, *flags, '--work-dir', 'whole'))
    assert_same_results('run', 'whole')


@pytest.mark.slow
@pytest.mark.parametrize('victim', [0, 1])
@pytest.mark.parametrize(
    'event', [('start', 'fail', 'a cable came loose'), (2, 'signal', 'SIGKILL')], ids=str
)
def test_ranks_end_by_themselves_when_one_dies(ranks, trouble, victim, event):
    trouble.plan((victim, *event))
    three = ranks(3)
    died = three.pop(victim).outcome()
    assert died.status == -signal.SIGKILL or died.refusal == 'error: a cable came loose'
    for survivor in three:
        assert 'Another rank has died' in survivor.outcome(MINUTE).refusal
    assert not Path('run/results.json').exists()


@pytest.mark.slow
def test_a_rank_that_cannot_read_its_data_ends_the_others(start, eager_run, tmp_path):
    env = dict(WORLD_SIZE='2', MASTER_ADDR='127.0.0.1', MASTER_PORT=str(free_port()))
    command = ['test', *eager_run, '--launcher', 'pytorch']
    missing = ['--data-root', 'nowhere', '--cfg-options', 'test_dataloader.dataset.download=False']
    sound = start.fork(*command, RANK='0', **env)
    assert 'nowhere' in start.fork(*command, *missing, RANK='1', **env).outcome().refusal
    assert 'Another rank has died' in sound.outcome(MINUTE).refusal


@pytest.mark.slow
@pytest.mark.parametrize(
    ('flags', 'told'),
    [(['--seed', '1'], 'rank 0 has seed=0, not 1'), (['--work-dir', 'mine'], 'that all share')],
)
def test_ranks_that_disagree_are_refused_before_the_work(start, eager_run, flags, told):
    env = dict(WORLD_SIZE='2', MASTER_ADDR='127.0.0.1', MASTER_PORT=str(free_port()))
    command = ['test', *eager_run, '--launcher', 'pytorch', '--work-dir', 'run']
    first = start.fork(*command, RANK='0', **env)
    assert told in start.fork(*command, *flags, RANK='1', **env).outcome().refusal
    assert 'Another rank has died' in first.outcome().refusal
    assert positions('run') == {}


@pytest.mark.parametrize(('launcher', 'tool'), [('pytorch', 'dist'), ('slurm', 'slurm')])
def test_a_launcher_flag_without_the_launcher(adaprompt, eager_run, monkeypatch, launcher, tool):
    monkeypatch.setenv('SLURM_PROCID', '0')  # As in a batch script, outside srun.
    monkeypatch.delenv('SLURM_STEP_ID', raising=False)
    assert f'tools/{tool}_test.sh' in adaprompt('test', *eager_run, '--launcher', launcher).refusal


@pytest.mark.parametrize(
    'arguments', [[], ['a.py'], ['a.py', 'b.pth'], ['a.py', '0'], ['a.py', '--seed', '2'], ['-h']]
)
def test_dist_test_prints_its_usage(start, arguments):
    outcome = start.program(DIST_TEST, *arguments).outcome()
    assert outcome.status == 2
    assert outcome.err == f'usage: {DIST_TEST} CONFIG [CHECKPOINT] GPUS [options of test.py]\n'


@pytest.mark.parametrize('files', [['my config.py'], ['my config.py', 'my state.pth']])
def test_dist_test_finds_the_checkouts_python_and_keeps_spaces(start, tmp_path, files):
    tools = shutil.copytree(REPOSITORY / 'tools', tmp_path / 'my checkout/tools')
    python = tools.parent / '.venv/bin/python'
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    command = [tools / 'dist_test.sh', *files, 4, '--work-dir', 'my run']
    words = succeeded(start.program(*command, PYTHON='')).out.splitlines()
    script = [str(tools / 'test.py'), *files, '--launcher', 'pytorch', '--work-dir', 'my run']
    assert words[-len(script) - 1 :] == ['--nproc-per-node=4', *script]


@pytest.mark.slow
def test_dist_test_passes_a_signal_on(dist_test, ranks, trouble, uninterrupted):
    trouble.plan((0, 6, 'hold'), (1, 1, 'hold'))
    job = dist_test(2)
    trouble.held(2)
    job.process.send_signal(signal.SIGUSR1)
    outcome = job.outcome()
    assert outcome.status == 128 + signal.SIGUSR1
    assert outcome.err.count('with the work saved') == 2 and 'Traceback' not in outcome.err
    assert positions('run') == {0: 5, 1: 2, 2: 2}

    succeeded(*ranks(1, '--resume'))
    assert_same_results('run', uninterrupted)


@pytest.mark.slow
def test_dist_test_ends_with_the_error_of_a_rank_even_if_another_hangs(dist_test, trouble):
    trouble.plan((0, 0, 'hang'), (1, 2, 'hold'), (1, 3, 'fail', 'a cable came loose'))
    job = dist_test(2)
    trouble.held(2)
    trouble.release()
    outcome = job.outcome(MINUTE)
    assert outcome.status == 1
    assert 'error: a cable came loose' in outcome.err and 'Traceback' not in outcome.err


@pytest.mark.slow
def test_dist_test_joins_two_launchers_as_if_on_two_nodes(dist_test, trouble, uninterrupted):
    env = dict(NNODES='2', MASTER_ADDR='127.0.0.1', PORT=str(free_port()))
    succeeded(*(dist_test(1, NODE_RANK=node, **env) for node in '01'))
    assert domains_played(trouble, 2) == [[0, 2], [1]]
    assert_same_results('run', uninterrupted)


@pytest.mark.slow
def test_dist_test_says_that_its_port_is_taken(dist_test):
    with socket.create_server(('127.0.0.1', 0)) as taken:
        outcome = dist_test(2, PORT=str(taken.getsockname()[1])).outcome()
    assert 'Check MASTER_ADDR and PORT' in outcome.refusal
