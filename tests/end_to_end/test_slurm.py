"""tools/slurm_test.sh and sweeps as arrays, on a real Slurm."""

import os
import re
import shlex
from pathlib import Path

import local_slurm
import pytest
from local_slurm import PARTITION
from processes import IMAGES, assert_same_results, assert_units_predict_as, positions, succeeded
from small import REPOSITORY
from trouble import wait_for

from adaprompt_plugin.cluster.slurm import in_queue

pytest_plugins = ['processes', 'local_slurm']

SLURM_TEST = REPOSITORY / 'tools/slurm_test.sh'
AWKWARD = 'it\'s "a" #1; $(touch ran) `touch ran`\ntouch ran'


@pytest.fixture
def stub(tmp_path, monkeypatch):
    """Puts a shell script on the PATH, for what a CPU cluster in good health cannot show."""
    folder = tmp_path / 'stubs'
    folder.mkdir()
    monkeypatch.setenv('PATH', str(folder), prepend=os.pathsep)

    def write(name, script):
        (folder / name).write_text(f'#!/bin/sh\n{script}\n')
        (folder / name).chmod(0o755)

    return write


@pytest.fixture
def slurm_test(eager_run, trouble):
    return [SLURM_TEST, PARTITION, 'my job', *eager_run, *trouble.flags, '--work-dir', 'my run']


@pytest.fixture
def sweep(adaprompt, start, slurm, eager_run, trouble):
    """`eager_run` as an array with a task for each corruption."""
    command = ['sweep', *eager_run, *trouble.flags, '--work-dir', 'my sweep', '--slurm']
    return lambda *flags: adaprompt(*command, '--gpus', '0', *flags)


@pytest.fixture
def submit(sweep, slurm):
    """The same without waiting. It returns the job's id."""

    def submit(*flags):
        outcome = sweep('--no-wait', *flags)
        assert outcome.status == 0, outcome
        return max((job.partition('_')[0] for job in slurm.queue()), key=int, default=None)

    return submit


def units():
    return sorted(Path('my sweep/units').iterdir())


@pytest.mark.parametrize('arguments', [[], ['main', 'job'], ['main', 'job', '--seed', '1']])
def test_slurm_test_prints_its_usage(start, arguments):
    outcome = start.program(SLURM_TEST, *arguments).outcome()
    assert outcome.status == 2
    assert outcome.err.startswith(f'usage: {SLURM_TEST} PARTITION JOB_NAME CONFIG [CHECKPOINT]')


@pytest.mark.parametrize(
    ('resources', 'env', 'asked'),
    [
        ('gpu:a100:8', {}, '--ntasks=8 --ntasks-per-node=8 --cpus-per-task=5 --gres=gpu:8'),
        ('gpu:8', dict(GPUS='2'), '--ntasks=2 --ntasks-per-node=2 --cpus-per-task=5 --gres=gpu:2'),
        (
            '(null)',
            dict(GPUS='8', GPUS_PER_NODE='4', CPUS_PER_TASK='2'),
            '--ntasks=8 --ntasks-per-node=4 --cpus-per-task=2',
        ),
        (
            'gpu:8',
            dict(SRUN_ARGS='--gpus-per-task=1 --comment="a * b"'),
            '--ntasks=8 --ntasks-per-node=8 --cpus-per-task=5 --gpus-per-task=1 "--comment=a * b"',
        ),
    ],
)
def test_what_slurm_test_asks_for(start, stub, resources, env, asked):
    stub('sinfo', f'echo "{resources}"')
    stub('srun', r'printf "%s\n" "$@"')
    command = [SLURM_TEST, 'main', 'my job', 'my config.py', 'my state.pth', '--seed', '1']
    assert succeeded(start.program(*command, PYTHON='my python', **env)).out.splitlines() == [
        *('--partition=main', '--job-name=my job', '--kill-on-bad-exit=1', *shlex.split(asked)),
        *('my python', '-u', str(REPOSITORY / 'tools/test.py'), *command[3:]),
        *('--launcher', 'slurm'),
    ]


def test_slurm_test_runs_its_setup_on_the_node_and_no_other_text(start, stub):
    stub('sinfo', 'echo "(null)"')
    stub('srun', 'while [ "${1#--}" != "$1" ]; do echo "$1"; shift; done; exec "$@"')
    stub('python', r'printf "%s\n" "$LOADED" "$@"')
    command = [SLURM_TEST, AWKWARD, AWKWARD, 'config.py', '--work-dir', AWKWARD]
    env = dict(PYTHON='python', SRUN_ARGS='--account=lab --qos=long')
    out = succeeded(start.program(*command, JOB_SETUP='export LOADED=cuda # a remark', **env)).out
    assert '--account=lab\n--qos=long\ncuda\n' in out and out.count(AWKWARD) == 3
    assert not Path('ran').exists()

    failed = start.program(*command, JOB_SETUP='false\nexport LOADED=cuda', **env).outcome()
    assert failed.status == 1 and 'cuda' not in failed.out


@pytest.fixture
def submitted(adaprompt, stub, small_run):
    """Submits three streams to a stand-in. Returns the script, and the variables that it got."""
    stub('srun', '')
    stub('sbatch', 'cp "$1" script; env | grep ^SBATCH_ >variables; echo Submitted batch job 7')

    def submit(*flags):
        outcome = adaprompt('sweep', 'tda_cifar10c', *small_run, '--slurm', '--no-wait', *flags)
        assert outcome.status == 0, outcome.err
        return Path('script').read_text(), set(Path('variables').read_text().split())

    return submit


def test_by_default_a_gpu_gets_several_cores_and_the_job_no_wckey(submitted):
    script, _ = submitted()
    assert '#SBATCH --gres=gpu:1\n' in script and script.count('--cpus-per-task=4') == 2
    assert '#SBATCH --array=0-2%3\n' in script and '#SBATCH --wckey' not in script
    assert '--cpus-per-task' not in submitted('--gpus', 0)[0]


def test_sbatch_variables_count_unless_a_flag_or_the_array_needs_otherwise(submitted, monkeypatch):
    kept = dict(ACCOUNT='lab', TIMELIMIT='9:00', CPUS_PER_GPU='6', CONSTRAINT='a100')
    beaten = dict(QOS='low', MEM_PER_CPU='1G', GRES='gpu:8', ARRAY_INX='1-9', SIGNAL='HUP')
    for name, value in (kept | beaten).items():
        monkeypatch.setenv(f'SBATCH_{name}', value)
    script, variables = submitted('--qos', 'long', '--mem', '8G', '--gpus', 1)
    assert variables == {f'SBATCH_{name}={value}' for name, value in kept.items()}
    assert '#SBATCH --qos=long\n' in script and '--cpus-per-task' not in script


@pytest.mark.parametrize('flag', ['partition', 'account', 'qos', 'time', 'mem', 'work-dir'])
@pytest.mark.parametrize('text', ['a\ntouch ran', 'a\rb', "a\\' --hold"])
def test_text_that_would_leave_its_line_of_the_script_is_refused(adaprompt, flag, text):
    outcome = adaprompt('sweep', 'tda_cifar10c', '--slurm', f'--{flag}', text)
    assert f'Choose another --{flag}.' in outcome.refusal
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    'error', ['Invalid job array specification', 'QOSMaxSubmitJobPerUserLimit']
)
def test_too_many_tasks_get_advice(adaprompt, stub, small_run, error):
    stub('srun', '')
    stub('sbatch', f'echo "sbatch: error: {error}" >&2; exit 1')
    assert '--array-limit' in adaprompt('sweep', 'tda_cifar10c', *small_run, '--slurm').refusal


def test_a_slurm_that_does_not_answer_has_not_finished_the_job(stub):
    stub('squeue', 'echo "slurm_load_jobs error: Socket timed out" >&2; exit 1')
    assert in_queue('7')
    stub('squeue', 'echo "slurm_load_jobs error: Invalid job id specified" >&2; exit 1')
    assert not in_queue('7')


@pytest.mark.parametrize(('required', 'ending'), [('', pytest.skip), ('1', pytest.fail)])
def test_a_missing_slurm_is_skipped_unless_it_is_required(monkeypatch, required, ending):
    monkeypatch.setattr(local_slurm, 'SEARCH_PATH', '/nowhere')
    monkeypatch.setenv('ADAPROMPT_REQUIRE_SLURM', required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match='apt install') as end:
        local_slurm.require_slurm()
    assert end.type is ending.Exception


@pytest.mark.slow
def test_a_requeued_job_of_two_tasks_resumes_by_itself(
    start, slurm, slurm_test, trouble, uninterrupted
):
    trouble.plan((0, 6, 'hold'), (1, 1, 'hold'))
    script = f'GPUS=2 CPUS_PER_TASK=1 {shlex.join(map(str, slurm_test))}'
    sbatch = ['sbatch', '--parsable', '--requeue', '--ntasks=2', '--wrap', script]
    job = succeeded(start.program(*sbatch)).out.strip()
    trouble.held(2, slurm.queue)
    slurm.run('scontrol', 'requeue', job)
    slurm.wait_until_requeued(job)
    assert positions('my run') == {0: 5, 1: 2, 2: 2}

    slurm.start_soon(job)
    slurm.wait_until_empty()
    assert slurm.job(job)['JobState'] == 'COMPLETED'
    assert len(trouble.played(0) + trouble.played(1)) == 3 * IMAGES
    assert_same_results('my run', uninterrupted)


@pytest.mark.slow
def test_srun_ends_with_the_error_of_a_rank(start, slurm, slurm_test, trouble):
    trouble.plan((0, 0, 'hold', 'never'), (1, 2, 'hold'), (1, 3, 'fail', 'a cable came loose'))
    job = start.program(*slurm_test, GPUS='2')
    trouble.held(2, lambda: job.process.poll() is None)
    trouble.release()
    outcome = job.outcome(60)
    assert outcome.status != 0
    assert 'error: a cable came loose' in outcome.err and 'Traceback' not in outcome.err


@pytest.mark.slow
def test_array_tasks_resume_after_a_requeue_and_after_the_warning_of_the_time_limit(
    submit, slurm, trouble, uninterrupted
):
    # Each hold happens once, so the two tasks are held at different batches.
    trouble.plan((0, 1, 'hold'), (0, 2, 'hold'))
    array = submit('--corruptions', 'fog', 'snow')
    first, last = f'{array}_0', f'{array}_1'
    trouble.held(2, slurm.queue)

    slurm.run('scancel', '--signal=USR2', last)  # As Slurm does before the time limit.
    slurm.wait_until_requeued(last)
    assert slurm.queue()[first] == 'RUNNING'
    slurm.run('scontrol', 'requeue', first)
    slurm.wait_until_requeued(first)
    assert sorted(positions(unit)[0] for unit in units()) == [2, 3]

    for task in (first, last):
        slurm.start_soon(task)
    slurm.wait_until_empty()
    assert [slurm.job(task)['Restarts'] for task in (first, last)] == ['1', '1']
    assert len(trouble.played()) == 2 * IMAGES
    assert_units_predict_as('my sweep', uninterrupted, ['fog', 'snow'])


@pytest.mark.slow
def test_status_follows_an_array_and_a_cancelled_task_stays_cancelled(
    submit, adaprompt, slurm, trouble
):
    def status():
        return adaprompt('status', 'my sweep').out

    # One task at a time. The first fails, the second is held and goes on, the third is held.
    trouble.plan((0, 0, 'fail', 'a cable came loose'), (0, 1, 'hold'), (0, 1, 'hold', 'never'))
    flags = ['--at-once', '1', '--time', '0:30:00', '--mem', '2G', '--cpus', '2']
    array = submit(*flags, '--partition', PARTITION)
    wanted = {'TimeLimit': '00:30:00', 'MinMemoryNode': '2G', 'CPUs/Task': '2'}
    assert wanted.items() <= slurm.job(f'{array}_2').items()

    trouble.held(1, slurm.queue)
    assert status().startswith('0 done, 1 running, 1 failed, 1 waiting')
    log = re.search(r'Failed: a cable came loose\n.*\n +(.*)', status())[1]
    assert 'a cable came loose' in Path(log).read_text()

    trouble.release()
    trouble.held(2, slurm.queue)
    assert status().startswith('1 done, 1 running, 1 failed, 0 waiting')
    slurm.run('scancel', array)
    wait_for(lambda: set(slurm.queue().values()) <= {'PENDING'}, 'the task to stop')
    assert slurm.queue() == {}
    assert slurm.job(f'{array}_2')['JobState'] == 'CANCELLED'
    assert status().startswith('1 done, 0 running, 1 failed, 1 waiting')
    assert {0: 2} in map(positions, units())


@pytest.mark.slow
def test_an_array_keeps_to_its_flags_whatever_the_folder_and_the_variables(
    sweep, slurm, uninterrupted, monkeypatch
):
    hindrances = dict(PARTITION='elsewhere', ARRAY_INX='5-9', EXPORT='NONE', OUTPUT='/no/where')
    for name, value in hindrances.items():
        monkeypatch.setenv(f'SBATCH_{name}', value)
    folder = AWKWARD.splitlines()[0]
    outcome = sweep(
        *('--work-dir', folder, '--partition', PARTITION, '--account', 'lab', '--array-limit', 2),
        *(
            '--setup',
            f'export PYTHONPATH={shlex.quote(os.environ["PYTHONPATH"])} OMP_NUM_THREADS=1',
        ),
        *('--setup', f'export ADAPROMPT_CACHE={shlex.quote(os.environ["ADAPROMPT_CACHE"])}'),
        *('--setup', 'echo "$SLURM_ARRAY_TASK_ID $SLURM_JOB_ACCOUNT" >>set-up'),
    )
    assert outcome.status == 0, outcome
    assert sorted(Path('set-up').read_text().splitlines()) == ['0 lab', '1 lab']
    assert not Path('ran').exists()
    assert_units_predict_as(folder, uninterrupted, ['fog', 'snow', 'contrast'])


@pytest.mark.slow
def test_a_setup_line_that_fails_ends_the_task(sweep, trouble):
    outcome = sweep('--array-limit', 1, '--setup', 'no-such-module load cuda')
    assert outcome.status == 1 and not trouble.played()
    (log,) = Path(re.search('Their logs are in (.*)', outcome.out)[1]).glob('*.out')
    assert 'no-such-module: command not found' in log.read_text()


@pytest.mark.slow
def test_submitting_twice_runs_nothing_twice(submit, slurm, trouble, uninterrupted):
    trouble.plan((0, 1, 'hold'))
    first = submit('--corruptions', 'fog')
    trouble.held(1, slurm.queue)
    second = submit('--corruptions', 'fog')
    assert second != first
    wait_for(lambda: list(slurm.queue()) == [first], 'the second job to end')
    assert slurm.job(second)['JobState'] == 'COMPLETED'
    trouble.release()
    slurm.wait_until_empty()
    assert submit('--corruptions', 'fog') is None
    assert len(trouble.played()) == IMAGES
    assert_units_predict_as('my sweep', uninterrupted, ['fog'])


@pytest.mark.slow
@pytest.mark.parametrize(
    ('flags', 'told'),
    [
        (['--gpus', '1'], 'pass --gpus 0'),
        (['--partition', 'elsewhere'], 'invalid partition specified: elsewhere'),
        (['--time', 'long'], '--time'),
        (['--at-once', '0'], '--at-once must be'),
        (['--work-dir', '50%j'], 'Choose another --work-dir'),
    ],
)
def test_a_request_that_slurm_cannot_take_gets_one_line(sweep, slurm, flags, told):
    assert told in sweep(*flags).refusal
    assert slurm.queue() == {}


def test_tasks_inherit_nothing_of_the_job_that_submits_them(submitted, stub, monkeypatch):
    stub('sbatch', 'cp "$1" script; env >variables; echo Submitted batch job 7')
    of_the_job = dict(SLURM_JOB_ID='3', SLURM_CPU_BIND='mask_cpu:0x1', SRUN_CPUS_PER_TASK='1')
    of_the_job |= dict(SLURM_MEM_PER_CPU='9', CUDA_VISIBLE_DEVICES='5', LOCAL_WORLD_SIZE='8')
    for name, value in dict(of_the_job, SLURM_CONF='/site/slurm.conf').items():
        monkeypatch.setenv(name, value)
    _, variables = submitted()
    assert 'SLURM_CONF=/site/slurm.conf' in variables
    assert not of_the_job.keys() & {variable.partition('=')[0] for variable in variables}
    assert of_the_job.items() <= os.environ.items()


@pytest.mark.slow
def test_a_sweep_is_submitted_from_inside_a_step(start, slurm, sweep, uninterrupted, monkeypatch):
    step = ['srun', '--ntasks=1', '--cpus-per-task=1', '--mem-per-cpu=100', 'env', '-0']
    for variable in succeeded(start.program(*step)).out.split('\0'):
        if variable.startswith(('SLURM', 'SRUN_')):
            monkeypatch.setenv(*variable.split('=', 1))
    outcome = sweep('--corruptions', 'fog', '--cpus', 2, '--mem', '2G')
    assert outcome.status == 0, outcome
    assert_units_predict_as('my sweep', uninterrupted, ['fog'])


@pytest.mark.slow
@pytest.mark.parametrize(('cores', 'stays'), [(4, True), (1, False)])
def test_slurm_test_inside_a_step_uses_its_job_if_that_is_large_enough(
    start, slurm, stub, cores, stays
):
    stub('python', 'echo "$SLURM_JOB_ID $SLURM_STEP_NUM_TASKS $SLURM_CPUS_PER_TASK"')
    script = f'echo $SLURM_JOB_ID; exec {shlex.quote(str(SLURM_TEST))} {PARTITION} job config.py'
    step = ['srun', f'--cpus-per-task={cores}', '--mem-per-cpu=100', 'sh', '-c', script]
    env = dict(PYTHON='python', GPUS='2', CPUS_PER_TASK='2', SRUN_ARGS='--mem=50')
    outer, first, second = succeeded(start.program(*step, **env)).out.splitlines()
    job, *shape = first.split()
    assert first == second and shape == ['2', '2'] and (job == outer) == stays
