"""Choosing the best candidate of a grid search, and showing that choice in a report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .results import Entry, Statistic


def best(candidates: Sequence[Entry]) -> int:
    """The index of the best mean validation accuracy. A tie goes to the first candidate."""
    means = [np.mean([run['accuracy'] for run in c.totals_by_seed if run]) for c in candidates]
    return int(np.argmax(np.round(means, 9)))  # Rounding errors must not break a tie.


def values_title(values: Mapping[str, Any]) -> str:
    return ', '.join(f'{key.removeprefix("model.")}={value}' for key, value in values.items())


def table(entries: list[Entry]) -> pd.DataFrame:
    """A table with a row for each candidate and a column for each condition."""
    rows: dict[str, dict[str, Statistic]] = {}
    for entry in entries:
        if not (grid := entry.grid):
            continue
        heading = ', '.join(filter(None, [entry.condition, f'on {" + ".join(grid.validation)}']))
        for number, candidate in enumerate(grid.candidates):
            score = candidate.statistic('accuracy')
            if number == grid.chosen:
                score = replace(score, remark=f'{score.remark} (chosen)'.strip())
            rows.setdefault(f'{entry.method}, {candidate.method}', {})[heading] = score
    found = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name='Candidate'))
    return found.map(lambda score: score if isinstance(score, Statistic) else Statistic())


def notes(entries: Sequence[Entry]) -> list[str]:
    lines = []
    for entry in entries:
        if grid := entry.grid:
            name = ', '.join(filter(None, [entry.method, entry.condition]))
            domains = ', '.join(grid.validation)
            if grid.chosen is None:
                lines.append(f'{name}: not yet chosen on {domains}. Run the sweep again.')
            else:
                values, count = grid.candidates[grid.chosen].method, len(grid.candidates)
                lines.append(f'{name}: {values}, best of {count} on the held-out {domains}.')
    return lines
