"""A sweep: plan the units, fetch what they need, and run those that are not done."""

import sys
import time
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..evaluation.record import read_record
from ..evaluation.table import text_table
from ..files import digest
from ..registry import MODELS, build
from ..settings import plain
from . import slurm
from .experiment import Cell, Experiment
from .local import run_locally
from .manifest import UNITS_FOLDER, update_manifest
from .planning import Planner
from .units import PlannedUnit, group

POLL_SECONDS = 5


class Sweep:
    """Making one checks every config, and with `fetch` downloads the missing data."""

    def __init__(
        self, experiment: Experiment, folder: Path, only: Sequence[str] | None, fetch: bool
    ) -> None:
        self.experiment, self.folder = experiment, folder.absolute()
        self._planner = Planner(self.folder / UNITS_FOLDER, fetch)
        self.parts = {name: self._plan(name, part) for name, part in experiment.cells(only).items()}
        self.units = list(self._planner.units.values())
        self._warned: set[str] = set()

    def _plan(self, name: str, cells: Sequence[Cell]) -> dict[str, Any]:
        part, seeds = self.experiment.parts[name], self.experiment.seeds
        planned, keys = [], []
        for cell in cells:
            label = ', '.join(filter(None, [cell.method, cell.condition]))
            runs = self._planner.add(cell.cfg, seeds, label)
            baseline = cell.baseline and self._planner.add(
                cell.baseline, seeds, f'Baseline of {label}'
            )
            planned.append(
                dict(method=cell.method, condition=cell.condition, runs=runs, baseline=baseline)
            )
            keys += [key for run in runs + (baseline or []) for key in run]
        labels = {key: self._planner.units[key].label for key in keys}
        return dict(title=part.title or name, show=part.views, cells=planned, units=labels)

    @property
    def left(self) -> list[PlannedUnit]:
        return [unit for unit in self.units if not unit.results.exists()]

    def describe_work(self) -> str:
        left = {unit.folder.name: unit for unit in self.left}
        keys = {name: list(part['units']) for name, part in self.parts.items()}
        rows = []
        for name, own in (*keys.items(), ('in all, each once', list(self._planner.units))):
            todo = [left[key] for key in own if key in left]
            known = not any(unit.obstacle for unit in todo)
            images = f'{sum(unit.images for unit in todo):,}' if known else 'data missing'
            rows.append((name, f'{len(own):,}', f'{len(todo):,}', images))
        return text_table(rows, ['part', 'streams', 'to do', 'images to do, at most'])

    def obstacles(self) -> dict[Path, str]:
        """Fetches the weights. For each unit that cannot run, the reason."""
        faults: dict[str, str | None] = {}
        found = {}
        for unit in self.left:
            backbone = unit.cfg['model']['backbone']
            if (key := digest(plain(backbone))) not in faults:
                faults[key] = _fault_of(backbone)
            if reason := unit.obstacle or faults[key]:
                found[unit.folder] = reason
        return found

    def run(self, workers: int | None = None) -> None:
        groups = self._prepare()
        total, turn = sum(map(len, groups)), count(1)

        def ended(unit: PlannedUnit, warnings: list[str]) -> None:
            _say(f'[{next(turn):,}/{total:,}] {unit.label}: {_outcome(unit)}')
            self._warn_once(warnings)

        if groups:
            run_locally(groups, workers, ended)

    def submit(self, cluster: slurm.Cluster, wait: bool) -> None:
        if not (groups := self._prepare()):
            return
        jobs = slurm.submit(groups, cluster, self.folder / 'slurm')
        array = jobs[0].job_id.split('_')[0]
        _say(f'Submitted {len(jobs):,} tasks as job {array}. See: adaprompt status {self.folder}')
        while wait and slurm.in_queue(array):
            time.sleep(POLL_SECONDS)

    def _prepare(self) -> list[list[PlannedUnit]]:
        update_manifest(self.folder, self.parts, self.experiment.parts)
        obstacles = self.obstacles()
        self._warn_once([f'Going on without some runs. {why}' for why in obstacles.values()])
        ready = []
        for unit in self.left:
            if unit.folder in obstacles:
                unit.fail(obstacles[unit.folder])
                continue
            if unit.state == 'failed':  # It is tried again, so it is waiting.
                unit.error_file.unlink(missing_ok=True)
            ready.append(unit)
        return group(ready)

    def _warn_once(self, messages: Sequence[str]) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                _say(f'Warning: {message}')


def _say(line: str) -> None:
    sys.stdout.write(f'{line}\n')  # In one piece, since each worker's thread speaks.
    sys.stdout.flush()


def _fault_of(backbone: dict[str, Any]) -> str | None:
    try:
        build(MODELS, backbone)
    except UserError as error:
        return str(error)
    return None


def _outcome(unit: PlannedUnit) -> str:
    if (state := unit.state) == 'done':
        return f'{read_record(unit.results)["accuracy"]:.2f}%'
    return dict(failed='FAILED', running='left to another job', waiting='stopped')[state]
