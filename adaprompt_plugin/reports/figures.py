"""The figures that a part can show."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from ..evaluation.metrics import BINS
from .cells import Cell, Section, Value, milliseconds
from .notes import notes
from .tables import domains_in, method_label

STYLE: Any = {
    'text.parse_math': False,  # A $ in a name stays a $.
    'text.usetex': False,
    'axes.spines.top': False,
    'axes.spines.right': False,
    'axes.grid': True,
    'axes.axisbelow': True,
    'grid.alpha': 0.3,
    'legend.frameon': False,
    'pdf.fonttype': 42,
}
MARKERS = 'osD^vPX*<>'
LEAST_BIN_SHARE = 0.005  # A bin with fewer of the images shows only noise.


@dataclass
class Picture:
    subject: str
    condition: str
    figure: Figure
    notes: list[str]


class Plot:
    """One pair of axes, in which each method has the colour that it has in the whole section."""

    def __init__(self, section: Section, x: str, y: str, width: float = 7.5) -> None:
        self.section = section
        self.figure = Figure((width, 4), layout='constrained')
        self.axes: Axes = self.figure.subplots()
        self.axes.set(xlabel=x, ylabel=y)
        self._legend: list[tuple[Any, str]] = []

    def colour(self, cell: Cell) -> Any:
        palette = colormaps['tab10' if len(self.section.methods) <= 10 else 'tab20']
        return palette(self.section.methods.index(cell.method) % palette.N)

    def line(self, cell: Cell, x: Any, y: Any, spread: Any = None, **style: Any) -> None:
        style.setdefault('marker', MARKERS[self.section.methods.index(cell.method) % len(MARKERS)])
        drawn = self.axes.errorbar(x, y, spread, color=self.colour(cell), capsize=2, **style)
        self.name(cell, drawn, y)

    def name(self, cell: Cell, drawn: Any, values: Any) -> None:
        gaps = np.isnan(np.asarray(values, dtype=float))
        remark = ' (missing)' if gaps.all() else ' (partly missing)' if gaps.any() else ''
        self._legend.append((drawn, method_label(self.section, cell) + remark))

    def done(self, subject: str, condition: str, cells: Sequence[Cell], **how: bool) -> Picture:
        self.figure.legend(*zip(*self._legend, strict=True), loc='outside right upper')
        self.axes.set_title(condition, fontsize='medium')
        return Picture(subject, condition, self.figure, notes(self.section, cells, **how))


def against_mean(section: Section) -> Iterator[Picture]:
    def difference(cell: Cell, domain: str) -> Value:
        peers = section.conditions[cell.condition]
        mean = sum(peer.accuracy(domain) for peer in peers) / len(peers)
        return Value.over(cell.accuracy(domain) - mean)

    return _bars(section, 'Accuracy over the mean of all (points)', difference)


def against_baseline(section: Section) -> Iterator[Picture]:
    return _bars(section, 'Accuracy over the baseline (points)', Cell.gain)


def _bars(
    section: Section, subject: str, measure: Callable[[Cell, str], Value]
) -> Iterator[Picture]:
    for condition, cells in section.conditions.items():
        domains, width = domains_in(cells), 0.8 / len(cells)
        plot = Plot(section, '', subject, width=max(7.5, 4 + 0.5 * len(domains)))
        for place, cell in enumerate(cells):
            mean, std = _columns([measure(cell, domain) for domain in domains] or [Value()])
            x = np.arange(len(mean)) - 0.4 + (place + 0.5) * width
            bars = plot.axes.bar(
                x, mean, width, yerr=std, color=plot.colour(cell), error_kw=dict(linewidth=0.8)
            )
            plot.name(cell, bars, mean)
        plot.axes.axhline(0, color='black', linewidth=1)
        plot.axes.set_xticks(range(len(domains)), domains, rotation=35, ha='right')
        plot.axes.grid(False, axis='x')
        yield plot.done(subject, condition, cells)


def curve(section: Section) -> Iterator[Picture]:
    """The conditions along the x axis, with the words that they share as its label."""
    names = list(section.conditions)
    beginnings = {name.rpartition(' ')[0] for name in names}
    shared = beginnings.pop() if len(beginnings) == 1 else ''
    plot = Plot(section, shared, 'Accuracy (%)')
    for method in section.methods:
        cells = [cell for cell in section.cells if cell.method == method]
        values = [cell.value(itemgetter('accuracy')) for cell in cells]
        plot.line(cells[0], [names.index(cell.condition) for cell in cells], *_columns(values))
    plot.axes.set_xticks(range(len(names)), [name.removeprefix(shared).strip() for name in names])
    yield plot.done('Accuracy (%)', '', section.cells)


def running(section: Section) -> Iterator[Picture]:
    for condition, cells in section.conditions.items():
        plot = Plot(section, 'Images seen', 'Accuracy so far (%)')
        for cell in cells:
            by_seed = _running_accuracy(cell)
            mean, std = by_seed.mean(axis=1), by_seed.std(axis=1)
            plot.line(cell, by_seed.index, mean, marker='')
            band = dict(color=plot.colour(cell), alpha=0.15, linewidth=0)
            plot.axes.fill_between(by_seed.index, mean - std, mean + std, **band)
        yield plot.done('Running accuracy', condition, cells)


def _running_accuracy(cell: Cell) -> pd.DataFrame:
    """Images seen down, seeds across, and the mean over domains inside."""
    whole = [run for run in cell.runs if not cell.conflict and run.scores()]
    curves = [[np.array(d['running_accuracy']).T for d in run.domains.values()] for run in whole]
    if not curves:
        return pd.DataFrame([np.nan])
    seen = min((x for run in curves for x, _ in run), key=max)
    means = [np.mean([np.interp(seen, x, y) for x, y in run], axis=0) for run in curves]
    return pd.DataFrame(np.transpose(means), index=seen)


def reliability(section: Section) -> Iterator[Picture]:
    for condition, cells in section.conditions.items():
        plot = Plot(section, 'Confidence (%)', 'Accuracy (%)')
        plot.axes.plot([0, 100], [0, 100], color='grey', linestyle='--', linewidth=1)
        for cell in cells:
            scores = [d for run in cell.runs for d in run.domains.values() if not cell.conflict]
            bins = sum((np.array(d['reliability']) for d in scores), np.zeros((BINS, 3)))
            images, confidence, right = bins[bins[:, 0] > LEAST_BIN_SHARE * bins[:, 0].sum()].T
            plot.line(cell, 100 * confidence / images, 100 * right / images, markersize=4)
        yield plot.done('Reliability', condition, cells)


def tradeoff(section: Section) -> Iterator[Picture]:
    for condition, cells in section.conditions.items():
        relative = all(cell.baseline for cell in cells)
        y = 'Gain over the baseline (points)' if relative else 'Accuracy (%)'
        plot = Plot(section, 'Milliseconds an image', y)
        times, _ = _columns([cell.cost(milliseconds, '') for cell in cells])
        for cell, time in zip(cells, times, strict=True):
            mean, std = _columns([cell.gain() if relative else cell.value(itemgetter('accuracy'))])
            plot.line(cell, [time], mean + 0 * time, std, linestyle='', markersize=8)
        if np.isfinite(times).any():
            plot.axes.set_xscale('log')
            plot.axes.set_xlim(np.nanmin(times) / 2, np.nanmax(times) * 2)
            plot.axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            plot.axes.xaxis.set_major_formatter(StrMethodFormatter('{x:g}'))
            plot.axes.xaxis.set_minor_formatter(NullFormatter())
        yield plot.done('Accuracy against cost', condition, cells, timed=True)


def _columns(values: Sequence[Value]) -> tuple[np.ndarray, np.ndarray]:
    """Means and deviations, with NaN for None."""
    mean, std = np.array([(value.mean, value.std) for value in values], dtype=float).T
    return mean, std
