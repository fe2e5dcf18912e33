"""Encoding shared out among ranks and Slurm tasks gives the labels of one process."""

import os
import re
import shlex
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
import submitit
from containers import counting_frames, members_of, serving, write_tar, write_video
from photos import CLASSES, confidences, read_rows, write_photos
from PIL import Image
from processes import free_port, succeeded
from small import REPOSITORY
from watched_tasks import BATCH, CONFIG, encoded, interrupt_one
from werkzeug import Response

from adaprompt_plugin.experiments.benchmark.sharing import ENCODING

pytest_plugins = ['processes', 'local_slurm']

IMAGES = 64
PAGE = (REPOSITORY / 'docs/label/large.md').read_text('utf-8')


@pytest.fixture
def flags(adaprompt, start, fitted_clip):
    write_photos('photos', IMAGES)
    Path('classes.txt').write_text('\n'.join(CLASSES))
    Path('watched.py').write_text(CONFIG)
    return ['--backbone', fitted_clip, '--method', 'watched.py', '--batch-size', str(BATCH)]


@pytest.fixture
def command(flags):
    return ['predict', 'photos/', '--classes', *CLASSES, '--out', 'out.csv', *flags]


@pytest.fixture
def assert_as_one_process(adaprompt, command):
    def check(*more):
        assert adaprompt(*command, *more, '--no-store', '--out', 'one.csv').status in (0, 3)
        one, shared = read_rows('one.csv'), read_rows('out.csv')
        assert len({row['label'] for row in one}) > 1
        assert [(r['path'], r['label']) for r in shared] == [(r['path'], r['label']) for r in one]
        np.testing.assert_allclose(confidences(shared), confidences(one), atol=1e-3)

    return check


def from_the_page(word):
    """The page's command with this word, for the test's images."""
    (text,) = [text for text in re.findall(r'```bash\n(.*?)```', PAGE, re.DOTALL) if word in text]
    words = shlex.split(text.replace('\\\n', ' '))
    return ['photos/' if word == 'shards/' else word for word in words] + ['--out', 'out.csv']


def counts():
    return sorted(map(len, encoded()))


@pytest.mark.slow
def test_two_slurm_tasks_of_which_one_is_killed(adaprompt, flags, slurm, assert_as_one_process):
    interrupt_one('SIGKILL')
    small = ['--gpus', 0, '--cpus', 1, '--at-once', 2]
    outcome = adaprompt(*from_the_page('--slurm')[1:], *flags, *small)
    assert outcome.status == 0, outcome
    assert '1 of 2 tasks did not finish' in outcome.out and 'Saved out.csv' in outcome.out
    # The fit has encoded the batch that was lost, and the one that was never reached.
    assert counts() == [2 * BATCH, 3 * BATCH, 4 * BATCH]
    assert_as_one_process()


@pytest.mark.slow
def test_two_ranks_of_torchrun(start, flags, assert_as_one_process):
    write_deep_images()
    _, *words = from_the_page('torchrun')
    words[words.index('--nproc-per-node') + 1] = '2'
    torchrun = [sys.executable, '-m', 'torch.distributed.run', '--local-addr=127.0.0.1']
    out = succeeded(start.program(*torchrun, *words, *flags)).out
    assert out.count('Loading the model') == out.count('Saved out.csv') == 1
    assert counts() == [IMAGES // 2 + 1] * 2 and ENCODING.search(out)
    assert_as_one_process()


def write_deep_images():
    """The first share has a 10-bit image, which must be read with the range of the last one's."""
    for name, white in (('photos/a.png', 1000), ('photos/z.png', 4000)):
        values = np.random.default_rng(0).integers(0, white, (32, 32), np.uint16)
        Image.fromarray(values).save(name)


@pytest.mark.parametrize(
    ('more', 'told'),
    [
        (['--no-store'], 'Leave out --no-store'),
        (['--method', 'tent'], 'tunes the image tower'),
        (['--device', 'cuda:1'], 'CUDA_VISIBLE_DEVICES'),
        (['--slurm'], 'Use one of the two'),
    ],
)
def test_what_ranks_cannot_share_is_refused(adaprompt, command, monkeypatch, cache, more, told):
    monkeypatch.setattr('adaprompt_cli.predict.UNDER_TORCHRUN', True)
    env = dict(RANK=0, WORLD_SIZE=1, MASTER_ADDR='127.0.0.1', MASTER_PORT=free_port())
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))
    assert told in adaprompt(*command, *more).refusal
    assert not list(cache.glob('features/*/*'))


class Queue:
    """Stands in for sbatch, so that a test can run the submitted tasks in any order and place."""

    def __init__(self, start, folder):
        self.start, self.folder = start, folder
        folder.mkdir()
        self.answer('srun', '')
        self.answer('squeue', '')
        self.answer('sbatch', 'echo >>jobs; echo Submitted batch job $(wc -l <jobs)')

    def answer(self, program, script):
        (self.folder / program).write_text(f'#!/bin/sh\n{script}\n')
        (self.folder / program).chmod(0o755)

    def script(self, job):
        return Path(f'out.csv.slurm/{job}_submission.sh').read_text()

    def run(self, job, task=None, **env):
        env |= dict(SUBMITIT_EXECUTOR='slurm', SLURM_JOB_ID=str(job))
        if task is not None:
            env |= dict(SLURM_ARRAY_JOB_ID=str(job), SLURM_ARRAY_TASK_ID=str(task))
        program = Path(submitit.__file__).parent / 'core/_submit.py'
        return self.start.script(program, Path('out.csv.slurm').absolute(), **env).outcome()

    def finish(self, *steps):
        for step in steps:
            assert (outcome := self.run(*step)).status == 0, outcome


@pytest.fixture
def queue(start, tmp_path, monkeypatch):
    monkeypatch.setenv('PATH', str(tmp_path / 'stubs'), prepend=os.pathsep)
    return Queue(start, tmp_path / 'stubs')


@pytest.fixture
def submit(adaprompt, command, queue):
    return lambda *more: adaprompt(*command, '--slurm', '--no-wait', '--at-once', 2, *more)


@pytest.mark.slow
def test_all_tasks_read_deep_images_with_one_range(submit, queue, assert_as_one_process):
    write_deep_images()
    assert submit('--fast').status == 0
    assert 'dependency=afterok:1\n' in queue.script(2) and 'afterany:2\n' in queue.script(3)
    queue.finish((1, 0), (1, 1), (2, 0), (2, 1), (3,))
    assert counts() == [IMAGES // 2 + 1] * 2
    assert_as_one_process('--fast')


@pytest.mark.slow
def test_a_second_submission_encodes_only_what_is_left(submit, queue, cache, assert_as_one_process):
    Path('photos/fox/broken.png').write_text('no image')
    for path in Path('photos').rglob('*.png'):
        path.chmod(0o600)
    assert submit().status == 0
    interrupt_one('SIGTERM')
    assert 'The work is saved' in queue.run(1, 0).err
    assert queue.run(2).status == 1 and not Path('out.csv').exists()
    assert '2 of 2 tasks did not finish' in Path('out.csv.slurm/summary.txt').read_text()

    assert submit().status == 0
    queue.finish((3, 0), (3, 1), (4,))
    assert counts() == [BATCH, 3 * BATCH, 4 * BATCH]
    assert 'broken.png' in Path('out.csv.slurm/summary.txt').read_text()
    private = [Path('out.csv'), Path('out.csv.slurm'), *cache.glob('features/v3-*/*/*')]
    assert len(private) > 2 and not any(stat.S_IMODE(p.stat().st_mode) & 0o077 for p in private)
    assert_as_one_process()


@pytest.mark.slow
def test_a_node_with_another_cache_or_encoder_encodes_nothing(submit, queue, flags, tiny_clip):
    model = shutil.copytree(flags[1].removeprefix('local-dir:'), 'model')
    assert submit('--backbone', 'local-dir:model').status == 0
    elsewhere = queue.run(1, 0, ADAPROMPT_CACHE='local')
    assert 'a folder that all nodes share' in elsewhere.refusal and not encoded()

    queue.finish((1, 0))
    shutil.copytree(tiny_clip.removeprefix('local-dir:'), model, dirs_exist_ok=True)
    assert 'would not match' in queue.run(1, 1).err
    assert 'would not match' in queue.run(2).refusal
    assert counts() == [IMAGES // 2]


@pytest.mark.slow
def test_a_task_gets_a_whole_shard_or_clip(adaprompt, flags, queue):
    write_tar('a.tar', members_of(write_photos('more', 41), 'more'))
    write_video('b.mp4', counting_frames(39))
    command = ['predict', 'a.tar', 'b.mp4', '--fps', 10, '--classes', *CLASSES, *flags]
    sharing = ['--slurm', '--no-wait', '--array-limit', 2]
    assert adaprompt(*command, '--out', 'out.csv', *sharing).status == 0
    queue.finish((1, 0), (1, 1), (2,))
    assert counts() == [39, 41] and len(read_rows('out.csv')) == 80


def test_a_password_reaches_no_file_of_the_jobs(adaprompt, flags, queue):
    picture = Response(Path('photos/bear/000.png').read_bytes(), mimetype='image/png')
    with serving(picture) as (address, _):
        command = ['predict', f'http://me:secret@{address}/a.png', '--classes', *CLASSES, *flags]
        refusal = adaprompt(*command, '--out', 'out.csv', '--slurm').refusal
    assert 'credentials' in refusal and not Path('out.csv.slurm').exists()


@pytest.mark.parametrize(
    ('more', 'told'),
    [
        (['--no-store'], 'Leave out --no-store'),
        (['--method', 'tent'], 'tunes the image tower'),
        (['--top-k', 0], '--top-k'),
        (['--out', '50%j.csv'], 'Choose another --out'),
        (['--account', 'a\ntouch ran'], 'Choose another --account'),
        (['--out', 'mine.csv'], 'mine.csv.slurm is needed for the logs'),
    ],
)
def test_a_mistake_submits_nothing(submit, more, told):
    Path('mine.csv.slurm').mkdir()
    assert told in submit(*more).refusal and not Path('jobs').exists()


def test_the_flags_of_slurm_need_it(adaprompt, command):
    assert 'need --slurm' in adaprompt(*command, '--partition', 'main').refusal


def test_a_run_in_the_queue_is_not_submitted_again(submit, queue):
    assert 'scancel 1 2' in submit().out
    queue.answer('squeue', 'case "$*" in *--jobs=2) echo PENDING; esac')
    assert submit().refusal.endswith('scancel 2')


def test_the_tasks_are_cancelled_if_the_fit_is_refused(submit, queue):
    first = 'touch jobs; echo Submitted batch job 7'
    queue.answer('sbatch', f'if [ -e jobs ]; then echo Too many >&2; exit 1; fi; {first}')
    queue.answer('scancel', 'echo "$@" >cancelled')
    assert 'Too many' in submit().refusal and Path('cancelled').read_text() == '7\n'


def test_waiting_for_a_fit_that_never_ran_fails(adaprompt, command, queue):
    assert 'The fit did not finish' in adaprompt(*command, '--slurm').refusal
