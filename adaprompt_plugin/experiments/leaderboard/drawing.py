"""Draws the leaderboard's tables in Markdown, and puts them between their markers in a page."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import PurePath

import numpy as np
from more_itertools import split_when
from scipy.stats import binomtest

from .layout import BASELINE, Column, Job, Table
from .records import Key, Record, key_of
from .tables import TABLES, TITLES

MARKED = re.compile(r'(?<=<!-- table: )(\w+) -->\n.*?(?=<!-- end -->)', re.DOTALL)
SAMPLES = 'samples'  # The marker for the list of the cells that are checked.
MINUS = '\N{MINUS SIGN}'

Records = Mapping[Key, Record]


class Scores:
    """Reads a table's figures from the records."""

    def __init__(self, table: Table, records: Records) -> None:
        self.table, self.records = table, records

    def of(self, method: str, column: Column) -> np.ndarray:
        """The column's score, with a row for each seed and a column for each domain or stream."""
        return np.array([self._of_seed(method, column, seed) for seed in self.table.seeds])

    def interval(self, method: str, column: Column) -> tuple[float, float]:
        """Wilson's 95% interval of the accuracy, as if the images were independent."""
        runs = product(column.streams, self.table.seeds)
        images = sum(self.records[key_of(Job(s, method, seed))].images for s, seed in runs)
        right = round(self.of(method, column).mean() / 100 * images)
        low, high = binomtest(right, images).proportion_ci(method='wilson')
        return 100 * low, 100 * high

    def _of_seed(self, method: str, column: Column, seed: int) -> list[float]:
        scores = []
        for stream in column.streams:
            record = self.records[key_of(Job(stream, method, seed))]
            if column.score not in ('accuracy', 'worst'):
                scores.append(getattr(record, column.score))
            elif column.domains:
                scores += [record.accuracies[stream.domains.index(d)] for d in column.domains]
            else:
                scores += record.accuracies
        return scores


def draw(table: Table, records: Records, own: Sequence[str] = ()) -> str:
    """`own` names more methods, whose rows come last."""
    scores, methods = Scores(table, records), [*table.methods, *own]
    rows = [[table.title, *table.columns]]
    rows += [[_title(m), *(_cell(scores, m, c) for c in table.columns.values())] for m in methods]
    drawn = _markdown(list(zip(*rows, strict=True)) if table.sideways else rows)
    if table.style != 'interval':
        return drawn
    columns = {name: own for name, own in table.columns.items() if own.score == 'accuracy'}
    return drawn + '\n' + ''.join(f'{_ranking(scores, methods, *c)}\n' for c in columns.items())


def redrawn(page: str, records: Records) -> str:
    def drawn(name: str) -> str:
        return _samples() if name == SAMPLES else draw(TABLES[name], records)

    return MARKED.sub(lambda found: f'{found[1]} -->\n\n{drawn(found[1])}\n', page)


def _samples() -> str:
    rows = [
        (f'`{n}`', _title(t.sample[0]), t.sample[1], f'{t.tolerance:g}') for n, t in TABLES.items()
    ]
    return _markdown([('Table', 'Method', 'Cell', 'Tolerance'), *rows], names=3)


def _markdown(rows: Sequence[Sequence[str]], names: int = 1) -> str:
    """The first `names` columns are aligned to the left."""
    rule = ['---'] * names + ['--:'] * (len(rows[0]) - names)
    return ''.join(f'| {" | ".join(row)} |\n' for row in (rows[0], rule, *rows[1:]))


def _title(method: str) -> str:
    return TITLES.get(method) or PurePath(method).stem.replace('|', '\\|')


def _cell(scores: Scores, method: str, column: Column) -> str:
    table, values = scores.table, scores.of(method, column)
    if column.score == 'ms':  # The median leaves out a first run's encoding of the texts.
        return np.format_float_positional(np.median(values), 2, fractional=False, trim='-')
    if column.score == 'calibration_error':
        return f'{values.mean():.0f}'
    if column.score == 'worst':
        return _signed((values - scores.of(BASELINE, column)).mean(axis=0).min(), 1)
    mean = f'{values.mean():.{table.decimals}f}'
    if column.score == 'accuracy' and table.style == 'interval':
        return '{} ({:.0f} to {:.0f})'.format(mean, *scores.interval(method, column))
    if column.score == 'accuracy' and table.style == 'gain' and method != BASELINE:
        values = values - scores.of(BASELINE, column)
        mean = _signed(values.mean(), table.decimals)
    if len(values) == 1 or not table.deviations:
        return mean
    return f'{mean} ± {values.mean(axis=1).std(ddof=1):.{table.decimals}f}'


def _signed(value: float, decimals: int) -> str:
    return f'{value:+z.{decimals}f}'.replace('-', MINUS)


def _ranking(scores: Scores, methods: Sequence[str], heading: str, column: Column) -> str:
    """Groups the methods, with a cut wherever the intervals of two neighbours do not overlap."""
    intervals = {method: scores.interval(method, column) for method in methods}
    ranked = sorted(methods, key=intervals.__getitem__, reverse=True)
    groups = list(split_when(ranked, lambda one, next: intervals[one][0] > intervals[next][1]))
    if len(groups) == 1:
        return f"- {heading}: each interval overlaps the next one's, so they give no ranking."
    largest = max(groups, key=len)
    names = [' and '.join(_title(m).removesuffix(', ours') for m in group) for group in groups]
    names = ['the others' if g is largest else n for g, n in zip(groups, names, strict=True)]
    return f'- {heading}: the intervals separate only these, best first: {"; ".join(names)}.'
