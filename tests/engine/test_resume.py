"""Snapshots, signals, full disks, and a work directory that has been used before."""

import argparse
import json
import pickle
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import BATCH, EVERY_BATCH, IMAGES, assert_same_results, positions, succeeded
from small import EAGER, write_cifar_c, write_clip

from adaprompt_cli import test as test_command
from adaprompt_plugin.utils.signals import SIGNALS

pytest_plugins = ['processes']

RESULTS = ('results.json', 'predictions.npz', 'adapted.pth')


@pytest.fixture
def run(adaprompt, eager_run, trouble):
    """`eager_run` in this process, into the folder `run` unless the flags name another."""
    return lambda *flags: adaprompt('test', *eager_run, *trouble.flags, '--work-dir', 'run', *flags)


@pytest.fixture
def fork(start, eager_run, trouble):
    return lambda *flags: start.fork('test', *eager_run, *trouble.flags, '--work-dir=run', *flags)


@pytest.fixture
def finished(uninterrupted, tmp_path):
    return shutil.copytree(uninterrupted, tmp_path / 'run')


def contents(folder):
    paths = [*(Path(folder, name) for name in RESULTS), *Path(folder).glob('snapshots/*')]
    return {path.name: path.read_bytes() for path in paths if path.exists()}


@pytest.mark.parametrize(
    ('name', 'batch', 'saved'),
    [('SIGTERM', 7, {0: 5, 1: 3}), ('SIGUSR1', 4, {0: 5}), ('SIGINT', 14, {0: 5, 1: 5, 2: 5})],
)
def test_a_signal_saves_the_work_and_none_is_repeated(
    run, trouble, uninterrupted, name, batch, saved
):
    handlers = list(map(signal.getsignal, SIGNALS))
    trouble.plan((0, batch, 'signal', name))
    stopped = run()
    assert stopped.status == 128 + signal.Signals[name]
    assert stopped.err == f'Stopped by {name}, with the work saved. Go on with --resume.\n'
    assert positions('run') == saved
    assert not Path('run/results.json').exists()
    assert list(map(signal.getsignal, SIGNALS)) == handlers

    assert f'Resuming with {BATCH * (batch + 1)} images done' in run('--resume').out
    assert len(trouble.played()) == 3 * IMAGES
    assert_same_results('run', uninterrupted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ('method', 'flags', 'batch'),
    [
        ('adaprompt_released', EAGER, 4),  # Just before a reset that keeps the prompts.
        ('adaprompt_released', EAGER, 6),
        ('adaprompt', [*EAGER, '--protocol', 'continual'], 6),
        ('adaprompt', [*EAGER, '--protocol', 'mixed', '--amp'], 6),
        ('adaprompt', [*EAGER, 'test_dataloader.num_workers=1'], 6),
        ('tpt_continual', ['--limit', '3', '--cfg-options', 'model.views=16'], 4),
        ('tda', [], 6),
        ('tent', [], 6),
        ('cliptta', [], 6),
    ],
)
def test_other_methods_and_protocols_resume(adaprompt, small_run, trouble, method, flags, batch):
    command = ['test', f'{method}_cifar10c', *small_run, *flags, *trouble.flags]
    trouble.plan((0, batch, 'signal', 'SIGTERM'))
    assert adaprompt(*command, '--work-dir', 'run').status == 128 + signal.SIGTERM
    assert adaprompt(*command, '--work-dir', 'run', '--resume').status == 0
    assert len(trouble.played()) == len(set(trouble.played()))
    assert adaprompt(*command, '--work-dir', 'whole').status == 0
    assert_same_results('run', 'whole')


@pytest.mark.slow
def test_ten_kills_at_seeded_moments_change_nothing(run, fork, trouble):
    flags, batches = ['--batch-size', '2', *EVERY_BATCH], IMAGES // 2
    assert run(*flags, '--work-dir', 'whole', '--no-store').status == 0

    rng = random.Random(0)
    inside = [stream * batches + batch for stream in range(3) for batch in (2, 7, 12, 16)]
    for moment in sorted(rng.sample(inside, 10)):
        done = sum(positions('run').values())
        trouble.plan((0, moment - done, 'kill_after', rng.uniform(0, 0.05)))
        assert fork(*flags, '--resume').outcome().status == -signal.SIGKILL
        stream, batch = divmod(moment, batches)
        assert batch <= positions('run')[stream] <= batch + 2 < batches

    done = sum(positions('run').values())
    trouble.plan()
    succeeded(fork(*flags, '--resume'))
    assert len(trouble.played()) == 3 * IMAGES - 2 * done
    assert_same_results('run', 'whole')


@pytest.mark.slow
def test_a_kill_while_writing_leaves_the_last_snapshot(run, fork, trouble, uninterrupted):
    trouble.plan((0, 7, 'kill_while_writing'))
    assert fork(*EVERY_BATCH).outcome().status == -signal.SIGKILL
    assert positions('run') == {0: 5, 1: 2}
    assert list(Path('run/snapshots').glob('.*.part'))

    assert run('--resume').status == 0
    assert not list(Path('run/snapshots').glob('.*.part'))
    assert_same_results('run', uninterrupted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ('batch', 'flags', 'saved'),
    [
        (7, [], {0: 5, 1: 2}),  # A snapshot meets it first.
        (12, ['--cfg-options', 'default_hooks.adaptation.log_seconds=0'], {0: 5, 1: 5, 2: 2}),
    ],
)
def test_a_full_disk_is_one_line_and_loses_nothing(
    run, fork, trouble, uninterrupted, batch, flags, saved
):
    trouble.plan((0, batch, 'fill_disk'))
    line = fork(*EVERY_BATCH, *flags).outcome().refusal
    assert 'Cannot write' in line and str(Path('run').resolve()) in line and 'Make room' in line
    assert positions('run') == saved
    assert not list(Path('run').rglob('.*.part'))

    assert run('--resume').status == 0
    assert_same_results('run', uninterrupted)


@pytest.mark.slow
def test_a_full_disk_leaves_earlier_results_readable(fork, trouble, finished):
    before = contents(finished)
    trouble.plan((0, 0, 'fill_disk'))
    assert 'Cannot write' in fork('--seed', '1').outcome().refusal
    assert contents('run/earlier/1') == before


@pytest.mark.parametrize(
    ('flags', 'named'),
    [
        (['--seed', '1'], 'seed=0, not 1'),
        (['--cfg-options', 'model.optimizer.lr=0.1'], 'method.optimizer.lr=0.005, not 0.1'),
        (['--protocol', 'continual'], "protocol.name='reset', not 'continual'"),
        (['--out', 'scores.pkl'], '--out'),
    ],
)
def test_a_snapshot_of_other_settings_is_refused(run, finished, flags, named):
    before = contents(finished)
    assert named in run('--resume', *flags).refusal
    assert contents(finished) == before


@pytest.mark.slow
def test_other_weights_and_data_are_refused_but_a_new_place_is_not(
    run, finished, tmp_path, tiny_clip
):
    other_clip = write_clip(tmp_path / 'other_clip', seed=1)
    assert 'backbone.sha256' in run('--resume', '--backbone', other_clip).refusal
    other_data = write_cifar_c(tmp_path / 'other_data', ['snow', 'fog', 'contrast'])
    assert 'data.' in run('--resume', '--data-root', other_data).refusal

    moved_clip = shutil.copytree(tiny_clip.removeprefix('local-dir:'), tmp_path / 'moved_clip')
    moved = ['--backbone', f'local-dir:{moved_clip}', '--data-root', write_cifar_c(tmp_path / 'd')]
    assert 'Resuming with 120 images done' in run('--resume', *moved).out


def test_a_snapshot_of_a_stream_that_is_not_planned_is_refused_too(run, finished):
    for name in ('stream-000.pth', 'stream-001.pth'):
        (finished / 'snapshots' / name).unlink()
    assert 'dataset.corruptions' in run('--resume', '--corruptions', 'fog').refusal


def test_a_damaged_snapshot_is_named_and_only_its_stream_is_repeated(
    run, trouble, finished, uninterrupted
):
    path = finished / 'snapshots/stream-001.pth'
    snapshot = torch.load(path, weights_only=True)
    torch.save(dict(snapshot, format=3), path)
    assert str(path) in run('--resume').refusal
    path.write_bytes(path.read_bytes()[:500])
    assert str(path) in run('--resume').refusal

    path.unlink()
    assert run('--resume').status == 0
    assert {domain for domain, _ in trouble.played()} == {1}
    assert_same_results('run', uninterrupted)


def test_resuming_a_finished_run_plays_nothing_and_keeps_its_files(run, trouble, finished):
    record = json.loads((finished / 'results.json').read_text())
    (finished / 'results.json').write_text(json.dumps(dict(record, hardware='another machine')))
    before = contents(finished)
    assert run('--resume', '--out', 'metrics.json').status == 0
    assert json.loads(Path('metrics.json').read_text())['accuracy'] == record['accuracy']
    assert trouble.played() == []
    assert contents(finished) == before


@pytest.mark.slow
def test_a_resumed_run_dumps_and_draws_every_image(run, trouble):
    flags = ['--limit', '3', '--batch-size', '2', '--out', 'scores.pkl', '--show-dir', 'shown']
    trouble.plan((0, 2, 'signal', 'SIGTERM'))
    assert run(*flags).status == 128 + signal.SIGTERM
    assert run(*flags, '--resume').status == 0
    confidences = [s['pred_score'].max() for s in pickle.loads(Path('scores.pkl').read_bytes())]
    np.testing.assert_equal(np.array(confidences), np.load('run/predictions.npz')['confidence'])
    assert len(list(Path('shown').iterdir())) == len(confidences) == 9


def test_a_second_run_sets_the_first_aside(run, trouble, finished, uninterrupted):
    first = contents(finished)
    trouble.plan((0, 1, 'signal', 'SIGTERM'))
    assert f'earlier run to {finished}/earlier/1' in run().out
    assert contents('run/earlier/1') == first
    assert list(contents('run')) == ['stream-000.pth']  # Nothing to mistake for its result.

    # --resume was forgotten.
    assert f'--resume --work-dir {finished}/earlier/2' in run('--limit', '1', '--no-store').out
    assert 'with 16 images done' in run('--resume', '--work-dir', 'run/earlier/2').out
    assert_same_results('run/earlier/2', uninterrupted)


def test_resume_does_not_overwrite_results_that_have_no_snapshots(run, finished):
    shutil.rmtree(finished / 'snapshots')
    first = contents(finished)
    assert run('--resume', '--limit', '1').status == 0
    assert contents('run/earlier/1') == first


@pytest.mark.slow
def test_a_run_from_its_own_work_directory_keeps_what_it_was_given(adaprompt, trouble, finished):
    config, checkpoint = finished / 'adaprompt_cifar10c.py', finished / 'adapted.pth'
    config.write_text('# My notes\n' + config.read_text())
    state = checkpoint.read_bytes()
    command = ['test', config, checkpoint, '--work-dir', finished, *trouble.flags]
    trouble.plan((0, 6, 'signal', 'SIGTERM'))
    assert adaprompt(*command).status == 128 + signal.SIGTERM
    assert 'with 56 images done' in adaprompt(*command, '--resume').out
    assert config.read_text().startswith('# My notes')
    assert checkpoint.read_bytes() != state == (finished / 'earlier/1/adapted.pth').read_bytes()


@pytest.mark.slow
def test_two_runs_at_once_do_not_share_a_work_directory(run, fork, trouble, uninterrupted):
    trouble.plan((0, 7, 'hold'))
    first = fork()
    trouble.held()
    assert 'Another run is using' in run('--seed', '1').refusal
    trouble.release()
    succeeded(first)
    assert_same_results('run', uninterrupted)


def test_a_failed_run_gives_the_signals_back(eager_run, trouble, tmp_path):
    handlers = list(map(signal.getsignal, SIGNALS))
    trouble.plan((0, 1, 'fail', 'a cable came loose'))
    parser = argparse.ArgumentParser()
    test_command.add_arguments(parser)
    args = parser.parse_args([*eager_run, *trouble.flags, '--work-dir', str(tmp_path / 'run')])
    with pytest.raises(OSError) as caught:  # It keeps the run's frames alive, as a caller may.
        test_command.run(args)
    assert list(map(signal.getsignal, SIGNALS)) == handlers
    assert caught.match('cable')


def test_a_wrong_snapshot_interval_is_refused(run):
    flag = 'default_hooks.adaptation.snapshot_seconds=often'
    assert 'snapshot_seconds must be a number' in run('--cfg-options', flag).refusal


def test_saved_files_need_no_unpickling(run, trouble, uninterrupted, monkeypatch):
    loads, load = [], torch.load

    def noting_load(*arguments, **options):
        loads.append(options.get('weights_only'))
        return load(*arguments, **options)

    trouble.plan((0, 2, 'signal', 'SIGUSR2'))
    assert run().status == 128 + signal.SIGUSR2
    snapshot = torch.load('run/snapshots/stream-000.pth', weights_only=True)
    assert snapshot['format'] == 2
    assert snapshot['state']['remembered']['optimizer']['state']

    monkeypatch.setattr(torch, 'load', noting_load)
    assert run('--resume').status == 0
    assert loads == [True, True]  # Once for the method's form, and once to resume.
    assert_same_results('run', uninterrupted)
