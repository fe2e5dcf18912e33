"""Submitting functions to Slurm through submitit, and requeueing them when time runs out."""

import io
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from more_itertools import flatten

from ..utils.errors import UserError, first_line, require_count
from ..utils.signals import Stopped

POLL_SECONDS = 5
WARNING_SECONDS = 90  # Between Slurm's signal and the time limit.
MOST_REQUEUES = 100  # A time limit too short to load the model would requeue for ever.
CPUS_WITH_A_GPU = 4  # Slurm's default is one, which cannot decode images as fast as a GPU encodes.

# sbatch lets its SBATCH_* variables win over the script. These would break the array...
OVERRULED = ('ARRAY_INX', 'OUTPUT', 'ERROR', 'OPEN_MODE', 'SIGNAL', 'NO_REQUEUE', 'WAIT')
# ...and these give way to a flag that the user has typed.
OVERRULED_BY_FLAG = dict(
    partition=['PARTITION'],
    account=['ACCOUNT'],
    qos=['QOS'],
    gpus=['GRES', 'GPUS', 'GPUS_PER_NODE', 'GPUS_PER_SOCKET', 'GPUS_PER_TASK'],
    cpus=['CPUS_PER_GPU'],
    time=['TIMELIMIT'],
    mem=['MEM_PER_NODE', 'MEM_PER_CPU', 'MEM_PER_GPU'],
)
# Submitted from inside a job, the tasks would inherit that job's cores, memory and ranks.
OF_A_JOB = re.compile(
    r'(SLURM|SLURMD|SRUN|PMI|PMIX)_.*|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)'
)
# These say how to reach the cluster and use it. tools/slurm_test.sh has the same list.
OF_THE_SITE = re.compile(r'SLURM_(CONF|CONF_SERVER|JWT|CLUSTERS|MPI_TYPE|ACCOUNT|QOS)')
ITS_GPUS = ('CUDA_VISIBLE_DEVICES', 'ROCR_VISIBLE_DEVICES', 'GPU_DEVICE_ORDINAL')
ADVICE = {
    'gres': 'On a cluster without GPUs, pass --gpus 0.',
    'job array|MaxSubmit|submit limit': 'Ask for fewer tasks with --array-limit.',
}


@dataclass(frozen=True)
class ArrayRequest:
    """The Slurm flags of a command. None stands for one that was not given."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    gpus: int | None = None
    cpus: int | None = None
    time: str | None = None
    mem: str | None = None
    setup: Sequence[str] = ()
    at_once: int = 32
    array_limit: int = 1000  # Slurm's own default.

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            flag = '--' + name.replace('_', '-')
            if isinstance(value, int):
                require_count(flag, value, least=0 if name == 'gpus' else 1)
            if isinstance(value, str):
                _require_quotable(value, flag)
        if not shutil.which('sbatch'):
            raise UserError('There is no sbatch here. Run on a login node, or leave out --slurm.')


def check_log_folder(folder: Path, flag: str) -> None:
    """Slurm also expands patterns such as %j in the name of a log."""
    _require_quotable(str(folder.absolute()), flag, '%')


def _require_quotable(text: str, flag: str, also: str = '') -> None:
    """submitit quotes for a shell, but an #SBATCH line has no way to quote these."""
    if found := re.search(rf'[\n\r\\\ud800-\udfff{also}]', text):
        raise UserError(f'Slurm would misread {found[0]!r} in {text!r}. Choose another {flag}.')


def submit(
    task: Callable[[Any], None],
    arguments: Sequence[Any],
    request: ArrayRequest,
    logs: Path,
    dependency: str | None = None,
) -> str:
    """Submit an array that calls `task` on each argument, and return its job id."""
    executor, parameters = submitit.SlurmExecutor(logs), _script_parameters(request)
    if dependency:  # By default, a job whose dependency has failed stays in the queue for ever.
        parameters['additional_parameters'].update(dependency=dependency, kill_on_invalid_dep='yes')
    try:
        # submitit prints sbatch's error as well.
        with _environment_for(request), redirect_stderr(io.StringIO()):
            executor.update_parameters(**parameters)
            return executor.map_array(task, arguments)[0].job_id.split('_')[0]
    except submitit.core.utils.FailedJobError as error:
        reason = first_line(error).removeprefix('sbatch: error: ').rstrip('.')
        advice = [text for sign, text in ADVICE.items() if re.search(sign, str(error))]
        raise UserError(' '.join([f'Slurm refused the job: {reason}.', *advice])) from error


@contextmanager
def _environment_for(request: ArrayRequest) -> Iterator[None]:
    """sbatch reads this process's environment, and hands it on to the tasks."""
    typed = [names for key, names in OVERRULED_BY_FLAG.items() if vars(request)[key] is not None]
    names = {f'SBATCH_{name}' for name in flatten([OVERRULED, *typed])}
    names.update(n for n in os.environ if OF_A_JOB.fullmatch(n) and not OF_THE_SITE.fullmatch(n))
    if 'SLURM_JOB_ID' in os.environ:
        names.update(ITS_GPUS)
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _script_parameters(request: ArrayRequest) -> dict[str, Any]:
    """submitit leaves out the parameters that are None."""
    gpus, cpus = 1 if request.gpus is None else request.gpus, request.cpus
    if gpus and not cpus and 'SBATCH_CPUS_PER_GPU' not in os.environ:
        cpus = CPUS_WITH_A_GPU
    return dict(
        job_name='adaprompt',
        partition=request.partition,
        account=request.account,
        qos=request.qos,
        wckey=None,  # submitit's default is refused by clusters that check these keys.
        gres=f'gpu:{gpus}' if gpus else None,
        cpus_per_task=cpus,
        time=request.time or '4:00:00',
        mem=request.mem,
        setup=['set -e', *request.setup],
        # srun does not always inherit the job's environment, nor since Slurm 22.05 its cores.
        srun_args=['--export=ALL', *([f'--cpus-per-task={cpus}'] if cpus else [])],
        array_parallelism=request.at_once,
        signal_delay_s=WARNING_SECONDS,
        stderr_to_stdout=True,
        additional_parameters=dict(requeue=True, ntasks=1),  # Even if submitted from a larger job.
    )


def in_queue(job_id: str) -> bool:
    """A job counts as queued while Slurm does not answer. submitit would need accounting."""
    return _states(job_id) != []


def wait_for(job_id: str) -> None:
    while in_queue(job_id):
        time.sleep(POLL_SECONDS)


def cancel(job_ids: Sequence[str]) -> None:
    subprocess.run(['scancel', *job_ids], capture_output=True)


@contextmanager
def requeued_if_stopped(most: int = MOST_REQUEUES) -> Iterator[None]:
    """For the body of a task. A signal raises Stopped, unless the work listens for it itself."""
    _handle_signals(_stop)
    try:
        yield
    except Stopped as stopped:
        _handle_signals(signal.SIG_IGN)
        name = signal.Signals(stopped.signal).name
        print(f'Stopped by {name}. {_requeue(most)}', file=sys.stderr)
        raise


def _stop(number: int, _frame: object) -> None:
    _handle_signals(signal.SIG_IGN)  # A second signal would cut the tidying up short.
    raise Stopped(number, 'Stopped by Slurm.')


def _handle_signals(handler: Any) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, handler)


def _requeue(most: int) -> str:
    """Put this task back in the queue, if that is called for, and say what became of it."""
    env = os.environ
    job_id = env['SLURM_JOB_ID']
    if 'SLURM_ARRAY_TASK_ID' in env:  # The last task's own id stands for the whole array.
        job_id = f'{env["SLURM_ARRAY_JOB_ID"]}_{env["SLURM_ARRAY_TASK_ID"]}'
    # A job that was cancelled, or that Slurm is requeueing itself, is no longer RUNNING.
    if (states := _states(job_id)) is not None and states != ['RUNNING']:
        return 'The work is saved.'
    allowed = int(env.get('SLURM_RESTART_COUNT', 0)) < most
    if states and allowed and subprocess.run(['scontrol', 'requeue', job_id]).returncode == 0:
        return 'The work is saved, and the task is back in the queue.'
    return 'The work is saved, but the task could not be requeued. Run the command again.'


def _states(job_id: str) -> list[str] | None:
    """Return the states of the job's unfinished tasks, or None if Slurm does not answer."""
    command = ['squeue', '--noheader', '--all', '--format=%T', f'--jobs={job_id}']
    # A user's own defaults for squeue could hide the job, or show it after its end.
    env = {name: value for name, value in os.environ.items() if not name.startswith('SQUEUE_')}
    answer = subprocess.run(command, env=env, capture_output=True, text=True)
    if answer.returncode and 'Invalid job id' not in answer.stderr:  # Slurm forgets old jobs.
        return None
    return answer.stdout.split()
