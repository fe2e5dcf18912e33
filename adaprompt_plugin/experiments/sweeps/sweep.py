"""A sweep: plan the units, fetch what they need, and run those that are not done."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from itertools import count
from pathlib import Path

import torch
from mmengine.device import get_device
from more_itertools import collapse, flatten, map_reduce

from ...cluster.slurm import ArrayRequest, wait_for
from ...evaluation.record import FILE_NAME, read_record
from ...evaluation.table import text_table
from ...registry import MODELS, build
from ...utils.devices import device_notice
from ...utils.errors import UserError, require_choice
from ..sweep_folder import update_manifest
from . import slurm
from .cells import Cell
from .experiment import Experiment, Names
from .local import run_locally
from .planning import PlannedUnit, Planner

OF_UNKNOWN_CODE = (
    'Some results do not say which version of your code made them, and are kept. '
    'If it has changed since, pass --rerun NAME.'
)
IN_FORMER_FORM = (
    '{} keeps the ConfidenceBuffer with which this sweep began. '
    "For today's default, choose another --work-dir."
)
Groups = list[list[PlannedUnit]]


class Sweep:
    """The constructor checks every config, and with `fetch` downloads the missing data."""

    def __init__(
        self,
        experiment: Experiment,
        folder: Path,
        fetch: bool,
        only: Names = None,
        methods: Names = None,
        rerun: Collection[str] = (),
    ) -> None:
        self.experiment, self.folder = experiment, folder.absolute()
        self._planner = planner = Planner(self.folder, fetch)
        self._parts = {
            name: [Cell(entry, experiment.seeds, planner) for entry in entries]
            for name, entries in experiment.configs(only, methods).items()
        }
        self._cells = list(flatten(self._parts.values()))
        self._warn_once = cache(lambda message: _say(f'Warning: {message}'))
        for name in rerun:
            require_choice('method to rerun', name, {c.entry.method: c for c in self._cells})
        again = [cell for cell in self._cells if cell.entry.method in rerun]
        self._to_discard = set(flatten(cell.keys_of_method() for cell in again))
        for cell in self._cells:
            if self._to_discard.isdisjoint(collapse(cell.trials)):
                cell.choose()

    @property
    def units(self) -> list[PlannedUnit]:
        return self._units_of(self._cells)

    @property
    def left(self) -> list[PlannedUnit]:
        return [u for u in self.units if u.folder.name in self._to_discard or not u.done]

    def _units_of(self, cells: Iterable[Cell]) -> list[PlannedUnit]:
        keys = dict.fromkeys(flatten(cell.keys for cell in cells))
        return [self._planner.units[key] for key in keys]

    def describe_plan(self) -> str:
        left, rows = {unit.folder for unit in self.left}, []
        for name, cells in (*self._parts.items(), ('in all, each once', self._cells)):
            units = self._units_of(cells)
            todo = [unit for unit in units if unit.folder in left]
            known = not any(unit.obstacle for unit in todo)
            images = f'{sum(unit.images for unit in todo):,}' if known else 'data missing'
            rows.append((name, f'{len(units):,}', f'{len(todo):,}', images))
        lines = [cell.describe_choice() for cell in self._cells if cell.trials]
        for cell in self._cells:
            if self._planner.keys.with_changed_code & set(collapse([cell.trials, cell.runs])):
                lines.append(f'The code of {cell.entry.method} has changed, so it runs again.')
        lines += map(IN_FORMER_FORM.format, sorted(self._planner.keys.in_former_form))
        table = text_table(rows, ['part', 'streams', 'to do', 'images to do, at most'])
        return '\n'.join([*dict.fromkeys(lines), table])

    def obstacles(self) -> dict[Path, str]:
        """Fetch the weights, and return the reason for each unit that cannot run."""
        found: dict[Path, str] = {}
        for units in map_reduce(self.left, lambda u: str(u.cfg['model']['backbone'])).values():
            try:
                build(MODELS, units[0].cfg['model']['backbone'])
            except UserError as error:
                found |= {unit.folder: str(error) for unit in units}
            found |= {unit.folder: unit.obstacle for unit in units if unit.obstacle}
        return found

    def run(self, workers: int | None = None) -> None:
        turn, total = count(1), 0

        def on_end(unit: PlannedUnit, warnings: list[str]) -> None:
            _say(f'[{next(turn):,}/{total:,}] {unit.label}: {_outcome(unit)}')
            for message in warnings:
                self._warn_once(message)

        for groups in self._rounds():
            if not total:
                _say(device_notice(torch.device(get_device())))
            total += sum(map(len, groups))
            run_locally(groups, workers, on_end)

    def submit(self, request: ArrayRequest, wait: bool) -> None:
        for groups in self._rounds():
            job, tasks = slurm.submit(groups, request, self.folder)
            status = shlex.join(['adaprompt', 'status', str(self.folder)])
            _say(f'Submitted {tasks:,} tasks as job {job}. See: {status}')
            if not wait:
                if any(cell.undecided for cell in self._cells):
                    _say('When they have ended, the same command submits what the grids choose.')
                return
            wait_for(job)
            if any(unit.state == 'waiting' for unit in flatten(groups)):
                _say(f'Some tasks ended early. Their logs are in {self.folder / slurm.LOG_FOLDER}')

    def _rounds(self) -> Iterator[Groups]:
        """Yield the units that can run now, and then those that the grids choose by the results."""
        self._discard()
        self._save_plan()
        if groups := self._groups(self.left):
            yield groups
        tried = {unit.folder for unit in self.units}
        if decided := [cell for cell in self._cells if cell.choose()]:
            _say('\n'.join(cell.describe_choice() for cell in decided))
            self._save_plan()
            if groups := self._groups([unit for unit in self.left if unit.folder not in tried]):
                yield groups
        for cell in self._cells:
            if cell.undecided:
                self._warn_once(f'{cell.label} has no choice until all its candidates have run.')

    def _discard(self) -> None:
        units = [self._planner.units[key] for key in sorted(self._to_discard)]
        for unit in units:
            if unit.state == 'running':
                raise UserError(f'Another job is running {unit.label}. Stop it before --rerun.')
        obstacles = self.obstacles() if units else {}
        for unit in units:
            if unit.done and (reason := obstacles.get(unit.folder)):
                raise UserError(f'{unit.label} cannot run again, so its results stay. {reason}')
        for unit in units:
            unit.discard()
        self._to_discard = set()

    def _save_plan(self) -> None:
        # The index comes first, since the old `sweep.json` helps to find an older release's units.
        keys = self._planner.keys
        keys.save()
        if any(u.code and u.folder.name in keys.inherited and u.done for u in self.units):
            self._warn_once(OF_UNKNOWN_CODE)
        stored = {}
        for name, cells in self._parts.items():
            part = self.experiment.parts[name]
            stored[name] = dict(
                title=part.title or name,
                show=part.show,
                cells=[cell.as_stored() for cell in cells],
                units={unit.folder.name: unit.label for unit in self._units_of(cells)},
            )
        update_manifest(self.folder, stored, self.experiment.parts)

    def _groups(self, units: list[PlannedUnit]) -> Groups:
        """Units that share cached features form a group, so that each image is encoded once."""
        obstacles, groups = self.obstacles(), defaultdict(list)
        for unit in (unit for unit in units if not unit.placeholder):
            if reason := obstacles.get(unit.folder):
                self._warn_once(f'Going on without some runs. {reason}')
                unit.fail(reason)
                continue
            if unit.state == 'failed':  # It is tried again, so it is waiting.
                unit.clear_error()
            groups[unit.features or unit.folder].append(unit)
        # Streams over several domains come last, and find the features that the others have cached.
        return sorted(groups.values(), key=lambda units: units[0].domains > 1)


def _say(line: str) -> None:
    print(f'{line}\n', end='', flush=True)  # One write, so that the workers' lines never mix.


def _outcome(unit: PlannedUnit) -> str:
    if (state := unit.state) == 'done':
        return f'{read_record(unit.folder / FILE_NAME)["accuracy"]:.2f}%'
    return dict(failed='FAILED', running='left to another job', waiting='stopped')[state]
