"""The tables that a part can show. Each is a data frame of statistics."""

from dataclasses import replace
from itertools import product

import pandas as pd

from .published import published
from .results import FEWER_IMAGES, Entry, Statistic, domain_names

Row = dict[str, Statistic | None]  # A column that is None in every row is left out.


def by_condition(metric: str, subject: str, entries: list[Entry]) -> pd.DataFrame:
    """A row per method and a column per condition. An unnamed condition is headed `subject`."""
    found = {(entry.method, entry.condition): entry for entry in entries}
    rows: dict[str, Row] = {entry.method: {} for entry in entries}
    for method, condition in product(rows, dict.fromkeys(entry.condition for entry in entries)):
        entry = found.get((method, condition)) or Entry(method, condition, runs=[])
        ours = entry.statistic(metric)
        if entry.has_fewer_images:
            ours = replace(ours, remark=f'{ours.remark} {FEWER_IMAGES}'.strip())
        theirs = published(entry) if metric == 'accuracy' else None
        rows[method] |= _beside_published(condition or subject, ours, theirs)
    return _table('Method', rows)


def by_domain(entries: list[Entry]) -> pd.DataFrame:
    rows: dict[str, Row] = {}
    for domain, entry in product([*domain_names(entries), None], entries):
        ours, theirs = entry.statistic('accuracy', domain), published(entry, domain or 'mean')
        rows.setdefault(domain or 'Mean', {}).update(_beside_published(entry.label, ours, theirs))
    return _table('Domain', rows)


def cost(entries: list[Entry]) -> pd.DataFrame:
    first, rows = entries[0], {}
    for entry in entries:
        time = entry.statistic('milliseconds', style=',.2f')
        first_time = first.statistic('milliseconds').mean if entry.hardware == first.hardware else 0
        rows[entry.label] = {
            **_beside_published('Accuracy (%)', entry.statistic('accuracy'), published(entry)),
            'Gain': entry.statistic('gain') if entry.baseline else None,
            'Seconds': entry.statistic('seconds', style=',.1f'),
            'ms an image': time,
            f'Time over {first.method}': _ratio(time.mean, first_time),
            f'Time over {first.method}, published': _ratio(
                published(entry, 'seconds'), published(first, 'seconds')
            ),
            'Peak GiB': entry.statistic('peak_gib'),
        }
    return _table('Method', rows)


def _ratio(value: float | None, unit: float | None) -> Statistic | None:
    return Statistic(value / unit) if value and unit else None


def _beside_published(heading: str, ours: Statistic, theirs: float | None) -> Row:
    paper = difference = None
    if ours.mean is not None and theirs is not None:
        paper, difference = Statistic(theirs), Statistic(ours.mean - theirs, style='+.2f')
    return {heading: ours, f'{heading}, published': paper, f'{heading}, difference': difference}


def _table(row_heading: str, rows: dict[str, Row]) -> pd.DataFrame:
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name=row_heading))
    return table.dropna(axis='columns', how='all').map(lambda value: value or Statistic())
