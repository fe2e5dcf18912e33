"""Tables and figures that explain a method's accuracy, from its per-image predictions."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ...evaluation import diagnosis
from ...evaluation.record import PREDICTIONS
from ...utils.errors import UserError, abridge
from ...utils.log import warn
from . import captions
from . import diagnosis_figures as figures
from .notes import notes
from .results import Entry, Piece, Statistic

MOST_ROWS = 25  # The table of classes shows at most this many rows.


class MethodRuns(NamedTuple):
    entry: Entry
    seeds: dict[int, pd.DataFrame]  # Each seed's images, in stream order.


def diagnose(entries: list[Entry]) -> Iterator[Piece]:
    runs = [MethodRuns(entry, seeds) for entry in entries if (seeds := _read(entry))]
    if not runs:
        return
    names = runs[0].entry.records[0]['settings']['classes']
    runs = [p for p in runs if len(p.entry.records[0]['settings']['classes']) == len(names)]
    remarks = notes([own.entry for own in runs], timed=False)
    if absent := [e.titled_label for e in entries if not any(e is own.entry for own in runs)]:
        remarks.append(f'Left out, for lack of complete and comparable runs: {abridge(absent)}.')

    def caption(subject: str) -> str:
        return captions.caption(subject, entries[0].condition, entries)

    table = _by_class(runs, names)
    shown, cut = table, []
    if len(table) > MOST_ROWS:
        means = table.map(lambda cell: cell.mean).astype(float).mean(axis=1)
        shown = table.iloc[means.argsort(kind='stable')[:MOST_ROWS]]
        cut = [f'The worst {MOST_ROWS} of {len(table):,} classes. The CSV file has them all.']
    yield Piece('classes', caption('Accuracy by class (%)'), shown, cut + remarks, table)

    pooled = {
        entry.titled_label: pd.concat(seeds.values(), ignore_index=True) for entry, seeds in runs
    }
    about = (
        'Percent of each true class, over all seeds and domains. Of more than '
        f'{figures.MOST_CONFUSED} classes, those of the commonest mistakes are shown.'
    )
    yield Piece(
        'confusions', caption('Confusions'), figures.confusions(pooled, names), [about, *remarks]
    )

    # Each seed has its own order, and may collapse to its own class. A mean would hide that.
    first = {entry.titled_label: next(iter(seeds.values())) for entry, seeds in runs}
    numbers = abridge(dict.fromkeys(str(next(iter(own.seeds))) for own in runs))
    remarks = [f'The stream of seed {numbers}, with its domains end to end.', *remarks]
    yield Piece(
        'shares', caption('Share of each predicted class'), figures.shares(first, names), remarks
    )
    about = (
        'A pseudo-label counts when its image enters the buffer or cache. A method without one, '
        'or a run of an earlier release, has only its predictions.'
    )
    yield Piece('purity', caption('Purity'), figures.purity(first), [about, *remarks])


def _read(entry: Entry) -> dict[int, pd.DataFrame]:
    """The seeds that have all of their streams."""
    seeds = {}
    for number in entry.per_seed().dropna().index:
        records = list(filter(None, entry.runs[number]))
        if not all(Path(record['folder'], PREDICTIONS).exists() for record in records):
            continue  # The records alone were kept.
        try:
            streams = list(map(diagnosis.read_stream, records))
        except UserError as error:
            warn(f'Left out of the diagnosis: {error}')
        else:
            seeds[records[0]['settings']['seed']] = pd.concat(streams, ignore_index=True)
    return seeds


def _by_class(runs: list[MethodRuns], names: list[str]) -> pd.DataFrame:
    """The accuracy by class. With a single method, the table also shows it before adapting."""
    columns = [('Before adapting', runs[0], 'before')] if len(runs) == 1 else []
    columns += [(own.entry.titled_label, own, 'predicted') for own in runs]
    cells = []
    for heading, own, column in columns:
        by_seed = pd.concat(
            [diagnosis.class_accuracy(s, column) for s in own.seeds.values()], axis=1
        )
        cells.append(by_seed.apply(Statistic.over, axis=1).rename(heading))
    table = pd.concat(cells, axis=1).sort_index()
    table.index = pd.Index([names[number] for number in table.index], name='Class')
    return table.map(lambda cell: cell if isinstance(cell, Statistic) else Statistic())
