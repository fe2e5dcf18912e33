"""A sweep as one Slurm array, through submitit."""

import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import submitit

from ..engine.stopping import Stopped
from ..errors import UserError, first_line
from .units import PlannedUnit
from .work import run_unit

WARNING_SECONDS = 90  # Between Slurm's signal and the time limit.


@dataclass(frozen=True)
class Cluster:
    """What each array task asks for. None leaves it to the cluster's defaults."""

    partition: str | None = None
    gpus: int = 1
    cpus: int | None = None
    time: str = '4:00:00'
    mem: str | None = None
    at_once: int = 32

    def __post_init__(self) -> None:
        if not shutil.which('sbatch'):
            raise UserError('There is no sbatch here. Run on a login node, or leave out --slurm.')


def submit(
    groups: Sequence[Sequence[PlannedUnit]], cluster: Cluster, folder: Path
) -> list[submitit.Job[None]]:
    executor = submitit.SlurmExecutor(folder)
    requests = dict(
        job_name='adaprompt',
        partition=cluster.partition,
        gres=f'gpu:{cluster.gpus}' if cluster.gpus else None,
        cpus_per_task=cluster.cpus,
        time=cluster.time,
        mem=cluster.mem,
        array_parallelism=cluster.at_once,
        signal_delay_s=WARNING_SECONDS,
        stderr_to_stdout=True,
        additional_parameters=dict(requeue=True),
    )
    executor.update_parameters(**{k: v for k, v in requests.items() if v is not None})
    try:
        return executor.map_array(run_task, groups)
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f'Slurm refused the job: {first_line(error)}') from error


def in_queue(job_id: str) -> bool:
    """From squeue, since submitit's own states need Slurm's accounting."""
    return bool(_states(job_id))


def run_task(units: Sequence[PlannedUnit]) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, _stop)
    try:
        for unit in units:
            run_unit(unit)
    except Stopped:
        job_id = os.environ['SLURM_JOB_ID']
        # A job that was cancelled, or that Slurm is requeueing itself, is no longer RUNNING.
        if _states(job_id) == ['RUNNING']:
            subprocess.run(['scontrol', 'requeue', job_id], check=True)
        raise


def _stop(number: int, _frame: FrameType | None) -> None:
    raise Stopped(number, 'Stopped between two streams.')


def _states(job_id: str) -> list[str]:
    command = ['squeue', '--noheader', '--format=%T', f'--jobs={job_id}']
    return subprocess.run(command, capture_output=True, text=True).stdout.split()
