"""A sweep as one Slurm array."""

from pathlib import Path

from more_itertools import distribute, flatten

from ...cluster import slurm
from .planning import PlannedUnit
from .worker import run_unit

LOG_FOLDER = 'slurm'


def submit(
    groups: list[list[PlannedUnit]], request: slurm.ArrayRequest, work_dir: Path
) -> tuple[str, int]:
    """Returns the array's job id and its number of tasks."""
    shares = distribute(min(len(groups), request.array_limit), groups)
    tasks = [list(flatten(share)) for share in shares]
    return slurm.submit(run_task, tasks, request, work_dir / LOG_FOLDER), len(tasks)


def run_task(units: list[PlannedUnit]) -> None:
    """What each task of the array runs."""
    with slurm.requeued_if_stopped():
        for unit in units:
            run_unit(unit)
