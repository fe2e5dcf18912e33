"""A cell of a table: the planned units of one method under one condition."""

from collections.abc import Sequence
from typing import Any

from more_itertools import collapse

from ...config.defaults import plain
from ...evaluation.record import FILE_NAME, read_record
from ..reports.choice import best, values_title
from ..reports.results import Entry
from .experiment import EntryConfig
from .grid import Candidate, Split
from .planning import Planner

Runs = list[list[str]]  # For each seed, the keys of its units.


class Cell:
    """With a grid, every candidate runs on the validation domains, and the best on the others."""

    def __init__(self, entry: EntryConfig, seeds: Sequence[int], planner: Planner) -> None:
        self.entry, self._seeds, self._planner = entry, seeds, planner
        self.label = ', '.join(filter(None, [entry.method, entry.condition]))
        cfg, baseline = entry.cfg, entry.baseline
        self.trials: list[Runs] = []
        self.chosen: int | None = None
        if entry.validation:
            self._split = split = Split.of(cfg, entry.validation, planner.domains)
            cfg = split.to_report(entry.candidates[0].cfg if entry.candidates else cfg)
            baseline = baseline and split.to_report(baseline)
            self.trials = [
                planner.add(split.to_validate(c.cfg), seeds, f'{self._label(c)}, validation')
                for c in entry.candidates
            ]
        self.runs = planner.add(cfg, seeds, self.label, placeholder=self.undecided)
        self.baseline = baseline and planner.add(baseline, seeds, f'Baseline of {self.label}')

    @property
    def undecided(self) -> bool:
        return bool(self.trials) and self.chosen is None

    @property
    def keys(self) -> list[str]:
        return list(collapse([self.trials, self.runs, self.baseline or []]))

    def keys_of_method(self) -> list[str]:
        """List the method's keys, including those of candidates that are not chosen now."""
        return list(collapse([self.trials, self.runs, map(self._reported, self.entry.candidates)]))

    def choose(self) -> bool:
        """Makes the choice, if it is still open and all the trials are done."""
        units = self._planner.units
        if not self.undecided or not all(units[key].done for key in collapse(self.trials)):
            return False

        def results(runs: Runs) -> Entry:
            found = [[read_record(units[key].folder / FILE_NAME) for key in run] for run in runs]
            return Entry('', '', found)  # type: ignore[arg-type]

        self.chosen = best(list(map(results, self.trials)))
        self.runs = self._reported(self.entry.candidates[self.chosen])
        return True

    def describe_choice(self) -> str:
        domains = ', '.join(self._split.validation)
        if self.chosen is None:
            return f'{self.label}: {len(self.trials):,} candidates to try on {domains}'
        values = values_title(self.entry.candidates[self.chosen].values)
        return f'{self.label}: chose {values} on {domains}'

    def as_stored(self) -> dict[str, Any]:
        cell: dict[str, Any] = dict(method=self.entry.method, condition=self.entry.condition)
        cell.update(runs=self.runs, baseline=self.baseline)
        if self.trials:
            pairs = zip(self.entry.candidates, self.trials, strict=True)
            tried = [dict(values=plain(candidate.values), runs=runs) for candidate, runs in pairs]
            validation = self._split.validation
            cell['grid'] = dict(validation=validation, candidates=tried, chosen=self.chosen)
        return cell

    def _reported(self, candidate: Candidate) -> Runs:
        cfg = self._split.to_report(candidate.cfg)
        return self._planner.add(cfg, self._seeds, self._label(candidate))

    def _label(self, candidate: Candidate) -> str:
        return f'{self.label}, {values_title(candidate.values)}'
