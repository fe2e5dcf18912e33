"""The figures that a part can show."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from more_itertools import map_reduce

from ...evaluation.metrics import BINS
from ...evaluation.record import Record
from .results import Entry, Statistic, domain_names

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
COLOURS = colormaps['tab20']([*range(0, 20, 2), *range(1, 20, 2)])  # The ten dark ones first.
MARKERS = 'osD^vPX*<>'
LEAST_BIN_SHARE = 0.005  # A bin with fewer of the images shows only noise.


class Plot:
    """One pair of axes. A method has the same colour and marker in every plot of its section."""

    def __init__(self, title: str, x: str, y: str, width: float = 7.5) -> None:
        self.figure = Figure((width, 4), layout='constrained')
        self.axes = self.figure.subplots(subplot_kw=dict(xlabel=x, ylabel=y))
        self.axes.set_title(title, fontsize='medium')
        self._legend: list[tuple[Any, str]] = []  # matplotlib would drop names that start with _.

    def line(self, entry: Entry, x: Any, y: Any, spread: Any = None, **style: Any) -> None:
        style.setdefault('marker', MARKERS[entry.method_number % len(MARKERS)])
        drawn = self.axes.errorbar(x, y, spread, color=_colour(entry), capsize=2, **style)
        self.add_to_legend(entry, drawn, y)

    def add_to_legend(self, entry: Entry, drawn: Any, values: Any) -> None:
        gaps = np.isnan(values)
        remark = ' (missing)' if gaps.all() else ' (partly missing)' if gaps.any() else ''
        self._legend.append((drawn, entry.label + remark))

    def finish(self) -> Figure:
        self.figure.legend(*zip(*self._legend, strict=True), loc='outside right upper')
        return self.figure


def bars(against_mean: bool, subject: str, entries: list[Entry]) -> Figure:
    """For each domain, the accuracy less the mean of all entries, or else less the baseline's."""

    def difference(entry: Entry, domain: str) -> Statistic:
        if not against_mean:
            return entry.statistic('gain', domain)
        mean = sum(peer.per_seed(domain=domain) for peer in entries) / len(entries)
        return Statistic.over(entry.per_seed(domain=domain) - mean)

    domains, width = domain_names(entries), 0.8 / len(entries)
    plot = Plot(entries[0].condition, '', subject, width=max(7.5, 4 + 0.5 * len(domains)))
    for place, entry in enumerate(entries):
        mean, std = _arrays([difference(entry, domain) for domain in domains] or [Statistic()])
        x = np.arange(len(mean)) - 0.4 + (place + 0.5) * width
        drawn = plot.axes.bar(x, mean, width, yerr=std, color=_colour(entry), error_kw=dict(lw=0.8))
        plot.add_to_legend(entry, drawn, mean)
    plot.axes.axhline(0, color='black', linewidth=1)
    plot.axes.set_xticks(range(len(domains)), domains, rotation=35, ha='right')
    plot.axes.grid(False, axis='x')
    return plot.finish()


def curve(entries: list[Entry]) -> Figure:
    """The conditions along the x axis, with the words that they share as its label."""
    names = list(dict.fromkeys(entry.condition for entry in entries))
    beginnings = {name.rpartition(' ')[0] for name in names}
    shared = beginnings.pop() if len(beginnings) == 1 else ''
    plot = Plot('', shared, 'Accuracy (%)')
    for own in map_reduce(entries, lambda entry: entry.method).values():
        mean, std = _arrays([entry.statistic('accuracy') for entry in own])
        plot.line(own[0], [names.index(entry.condition) for entry in own], mean, std)
    plot.axes.set_xticks(range(len(names)), [name.removeprefix(shared).strip() for name in names])
    return plot.finish()


def running(entries: list[Entry]) -> Figure:
    """Plot running accuracy: over the whole stream if any run is continual, else per domain.

    The curves of the domains are averaged.
    """
    protocols = [record['settings']['protocol'] for entry in entries for record in entry.records]
    continual = any(not protocol['reset'] and not protocol['mixed'] for protocol in protocols)
    plot = Plot(entries[0].condition, 'Images seen', 'Accuracy so far (%)')
    for entry in entries:
        complete = entry.per_seed().dropna().index
        runs = [list(entry.domains_by_seed[seed].values()) for seed in complete]
        by_seed = _align([_running_accuracy(domains, continual) for domains in runs])
        mean, std = by_seed.mean(axis=1), by_seed.std(axis=1)
        plot.line(entry, by_seed.index, mean, marker='')
        plot.axes.fill_between(by_seed.index, mean - std, mean + std, fc=_colour(entry), alpha=0.15)
    return plot.finish()


def _running_accuracy(domains: list[Record], continual: bool) -> pd.Series:
    """The accuracy by the number of images seen. A record's curves restart at each domain."""
    if not continual:
        return _align([pd.Series(dict(d['running_accuracy'])) for d in domains]).mean(axis=1)
    points: dict[int, float] = {}
    for domain in domains:
        before, accuracy_before = max(points.items(), default=(0, 0))
        for seen, accuracy in domain['running_accuracy']:
            points[before + seen] = (before * accuracy_before + seen * accuracy) / (before + seen)
    return pd.Series(points)


def _align(curves: list[pd.Series]) -> pd.DataFrame:
    """A column for each curve, at the points of the shortest."""
    seen = min((curve.index for curve in curves), key=max, default=[0])
    return pd.DataFrame(dict(enumerate(np.interp(seen, c.index, c) for c in curves)), seen)


def reliability(entries: list[Entry]) -> Figure:
    plot = Plot(entries[0].condition, 'Confidence (%)', 'Accuracy (%)')
    plot.axes.plot([0, 100], [0, 100], color='grey', linestyle='--', linewidth=1)
    for entry in entries:
        scores = [d for run in entry.domains_by_seed for d in run.values() if not entry.conflict]
        bins = sum((np.array(d['reliability']) for d in scores), np.zeros((BINS, 3)))
        images, confidence, right = bins[bins[:, 0] > LEAST_BIN_SHARE * bins[:, 0].sum()].T
        plot.line(entry, 100 * confidence / images, 100 * right / images, markersize=4)
    return plot.finish()


def tradeoff(entries: list[Entry]) -> Figure:
    relative = all(entry.baseline for entry in entries)
    y = 'Gain over the baseline (points)' if relative else 'Accuracy (%)'
    plot = Plot(entries[0].condition, 'Milliseconds an image', y)
    times, _ = _arrays([entry.statistic('milliseconds') for entry in entries])
    for entry, time in zip(entries, times, strict=True):
        mean, std = _arrays([entry.statistic('gain' if relative else 'accuracy')])
        mean[np.isnan([time])] = np.nan  # The legend then shows the entry as missing.
        plot.line(entry, [time], mean, std, linestyle='', markersize=8)
    if np.isfinite(times).any():
        plot.axes.set(xscale='log', xlim=(np.nanmin(times) / 2, np.nanmax(times) * 2))
        plot.axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        plot.axes.xaxis.set_major_formatter(StrMethodFormatter('{x:g}'))
        plot.axes.xaxis.set_minor_formatter(NullFormatter())
    return plot.finish()


def _colour(entry: Entry) -> np.ndarray:
    return COLOURS[entry.method_number % len(COLOURS)]


def _arrays(statistics: list[Statistic]) -> np.ndarray:
    """A row of means and a row of deviations, with NaN for None."""
    return np.array([(found.mean, found.std) for found in statistics], dtype=float).T
