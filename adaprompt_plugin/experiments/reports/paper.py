"""Tables for a paper, with a row for each method, ranks, and significance tests."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import NamedTuple

import pandas as pd
from more_itertools import first, map_reduce

from ...utils.errors import abridge
from .captions import caption
from .comparison import LEVEL, Verdict, paired_test
from .notes import notes
from .results import FEWER_IMAGES, Compared, Entry, Piece, domain_names
from .titles import domain_heading, method_title, split_conditions

SUBJECTS = dict(
    accuracy='Accuracy (%)',
    calibration_error='Expected calibration error (%, lower is better)',
    auroc='AUROC of the confidence, known against unknown classes (%)',
    milliseconds='Milliseconds an image (lower is better)',
)
FEW_COLUMNS = 6  # With more columns, there is room for only one decimal.


class Column(NamedTuple):
    heading: str
    entries: list[Entry]  # They all have the same condition.
    domain: str | None = None  # None stands for the mean.


def paper_tables(entries: list[Entry]) -> Iterator[Piece]:
    """The columns are the conditions, or the domains if there is only one condition."""
    groups = list(map_reduce(entries, lambda entry: entry.condition).values())
    shared, headings = split_conditions([group[0].condition for group in groups])
    unnamed = 'default' if len(groups) > 1 else 'Mean'
    conditions = [Column(h or unnamed, group) for h, group in zip(headings, groups, strict=True)]
    columns = conditions if len(groups) > 1 else _domains(entries)
    yield _table('', 'accuracy', shared, columns)
    yield _table('calibration', 'calibration_error', shared, columns)
    if open_sets := [c for c in columns if any(entry.is_open_set for entry in c.entries)]:
        yield _table('auroc', 'auroc', shared, open_sets)
    yield _table('cost', 'milliseconds', shared, conditions)
    for number, group in enumerate(groups, 1):
        if len(groups) > 1 and len(domain_names(group)) > 1:
            yield _table(f'domains-{number}', 'accuracy', group[0].condition, _domains(group))


def _domains(entries: list[Entry]) -> list[Column]:
    columns = [Column(domain_heading(name), entries, name) for name in domain_names(entries)]
    return columns if len(columns) == 1 else [*columns, Column('Mean', entries)]


def _table(name: str, metric: str, condition: str, columns: list[Column]) -> Piece:
    entries = list({id(entry): entry for column in columns for entry in column.entries}.values())
    titles = {entry.method: entry.title for entry in entries}
    timed = metric == 'milliseconds'
    style = '.2f' if timed or len(columns) <= FEW_COLUMNS else '.1f'
    whole = {entry.method for entry in entries if entry.records and not entry.has_fewer_images}
    fewer = {entry.method for entry in entries if entry.has_fewer_images}

    cells, untested = [], []
    for column in columns:
        found = {}
        for entry in column.entries:
            statistic = entry.statistic(metric, column.domain, style)
            verdict = Verdict()
            if not timed and statistic.mean is not None and not _is_baseline(entry):
                verdict = paired_test(entry, metric, column.domain)
                untested += [(verdict.obstacle, entry.title)] if verdict.obstacle else []
            if entry.has_fewer_images and entry.method in whole:  # Else the row has the mark.
                statistic = replace(statistic, remark=f'{statistic.remark} {FEWER_IMAGES}'.strip())
            found[entry.method] = Compared(**asdict(statistic), p=verdict.p, arrow=verdict.arrow)
        lower_is_better = metric not in ('accuracy', 'auroc')
        found |= _ranked({m: found[m] for m in _rivals(column, timed)}, lower_is_better)
        cells.append([found.get(method, Compared(remark='missing')) for method in titles])

    rows = [f'{t} {FEWER_IMAGES}' if m in fewer - whole else t for m, t in titles.items()]
    table = pd.DataFrame(
        zip(*cells, strict=True),
        pd.Index(rows, name='Method'),
        [column.heading for column in columns],
    )
    legend = _legend([cell for column in cells for cell in column], bool(fewer) and not timed)
    tested = any(cell.p is not None for column in cells for cell in column)
    legend += _describe_test(entries, tested, untested)
    about = caption(SUBJECTS[metric], condition, entries)
    return Piece(name, about, table, legend + notes(entries, timed))


def _rivals(column: Column, timed: bool) -> list[str]:
    """The methods whose figures can be ranked against each other."""
    if not timed:
        return [entry.method for entry in column.entries if not entry.has_fewer_images]
    machines = {machine for entry in column.entries for machine in entry.hardware}
    return [entry.method for entry in column.entries if len(machines) == 1]


def _ranked(cells: dict[str, Compared], lower_is_better: bool) -> dict[str, Compared]:
    """Mark the best two by their printed values, so that equal-looking values rank equally."""
    values = {key: float(cell.printed) for key, cell in cells.items() if cell.mean is not None}
    best = sorted(set(values.values()), reverse=not lower_is_better)[:2] if len(values) > 1 else []
    return {k: replace(cells[k], rank=best.index(v) + 1) for k, v in values.items() if v in best}


def _is_baseline(entry: Entry) -> bool:
    return bool(entry.tested_against and entry.is_same_as(entry.tested_against))


def _legend(cells: list[Compared], some_left_out: bool) -> list[str]:
    lines = []
    if any(cell.std is not None for cell in cells):
        lines.append('Mean ± standard deviation over seeds.')
    if any(cell.rank for cell in cells):
        among = f', among those without {FEWER_IMAGES}' if some_left_out else ''
        lines.append(f'The best is bold and the second underlined{among}.')
    return lines


def _describe_test(
    entries: list[Entry], tested: bool, untested: list[tuple[str, str]]
) -> list[str]:
    baselines = [e.tested_against for e in entries if e.tested_against and e.tested_against.records]
    if not baselines:
        return []
    rows = (entry.title for entry in entries if _is_baseline(entry))
    name = first(rows, None) or method_title(baselines[0].records[0])
    reasons = map_reduce(dict.fromkeys(untested), lambda pair: pair[0], lambda pair: pair[1])
    if not tested:
        return [f'No test against {name}: {"; ".join(reasons)}.'] if reasons else []
    return [
        f'↑ and ↓: above and below {name} at p < {LEVEL} in a two-sided t-test that pairs the '
        'runs of each seed on the same images, uncorrected for the number of tests.',
        *(
            f'Untested in some or all columns ({why}): {abridge(who, 5)}.'
            for why, who in reasons.items()
        ),
    ]
