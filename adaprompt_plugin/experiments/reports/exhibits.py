"""The tables and figures, by the names that a part's `show` can hold."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from . import choice, figures, tables
from .captions import caption
from .diagnosis import diagnose
from .notes import notes
from .paper import SUBJECTS, paper_tables
from .results import Entry, Piece


class Exhibit(NamedTuple):
    subject: str
    make: Callable[[list[Entry]], pd.DataFrame | Figure]
    per_condition: bool = True  # If False, there is one exhibit for the whole part.
    timed: bool = False  # If True, the notes name the hardware.

    def pieces(self, entries: list[Entry]) -> Iterable[Piece]:
        about = caption(self.subject, entries[0].condition * self.per_condition, entries)
        yield Piece('', about, self.make(entries), notes(entries, self.timed))


class Series(NamedTuple):
    """Several tables and figures under one name."""

    pieces: Callable[[list[Entry]], Iterable[Piece]]
    per_condition: bool


def _overview(metric: str, subject: str) -> Exhibit:
    return Exhibit(subject, partial(tables.by_condition, metric, subject), per_condition=False)


def _auroc(entries: list[Entry]) -> pd.DataFrame:
    open_sets = [entry for entry in entries if entry.is_open_set]
    return tables.by_condition('auroc', SUBJECTS['auroc'], open_sets or entries)


def _bars(subject: str, against_mean: bool) -> Exhibit:
    return Exhibit(subject, partial(figures.bars, against_mean, subject))


EXHIBITS: dict[str, Exhibit | Series] = dict(
    paper=Series(paper_tables, per_condition=False),
    diagnosis=Series(diagnose, per_condition=True),
    summary=_overview('accuracy', 'Accuracy (%)'),
    domains=Exhibit('Accuracy (%)', tables.by_domain),
    gain=_overview('gain', 'Gain over the baseline on the same images (points)'),
    calibration=_overview('calibration_error', 'Expected calibration error (%)'),
    auroc=Exhibit(SUBJECTS['auroc'], _auroc, per_condition=False),
    class_accuracy=_overview('mean_class_accuracy', 'Mean per-class accuracy (%)'),
    worst_domain=_overview('worst_domain_accuracy', 'Accuracy on the worst domain (%)'),
    cost=Exhibit('Cost', tables.cost, timed=True),
    grid=Exhibit('Validation accuracy of each candidate (%)', choice.table, per_condition=False),
    against_mean=_bars('Accuracy over the mean of all (points)', against_mean=True),
    against_baseline=_bars('Accuracy over the baseline (points)', against_mean=False),
    curve=Exhibit('Accuracy (%)', figures.curve, per_condition=False),
    running=Exhibit('Running accuracy', figures.running),
    reliability=Exhibit('Reliability', figures.reliability),
    tradeoff=Exhibit('Accuracy against cost', figures.tradeoff, timed=True),
)
