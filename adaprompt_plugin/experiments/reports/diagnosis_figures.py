"""The figures of a diagnosis, with a panel for each method's table of images."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ...evaluation import diagnosis
from .figures import COLOURS
from .titles import domain_heading

Methods = Mapping[str, pd.DataFrame]
MOST_CONFUSED, MOST_SHARES, MOST_DOMAINS = 12, 10, 20  # More labels would be illegible.
NAME_WIDTH, TITLE_WIDTH = 20, 45
WINDOWS, WINDOWS_A_DOMAIN, MOST_WINDOWS, LEAST_IMAGES = 25, 5, 150, 32
CURVES: dict[str, dict[str, Any]] = dict(
    before=dict(label='Predictions before adapting', color='0.6', linestyle='--'),
    predicted=dict(label='Predictions', color='black'),
    taken=dict(label='Pseudo-labels taken in', color='tab:orange', linestyle='', marker='.'),
    held=dict(label='Buffer', color='tab:blue'),
)


def confusions(methods: Methods, names: Sequence[str]) -> Figure:
    figure, panels = _panels(list(methods), across=3, size=(4.6, 4.5))
    for axes, images in zip(panels, methods.values(), strict=True):
        table = diagnosis.confusions(images, MOST_CONFUSED)
        # On a linear scale the mistakes, which are what matters, would be nearly white.
        axes.imshow(table, cmap='Blues', norm=PowerNorm(0.5, 0, 100), aspect='auto')
        for (row, column), value in np.ndenumerate(table.to_numpy()):
            if value >= 0.5:
                style = dict(color='white' if value > 40 else 'black', fontsize=8, in_layout=False)
                axes.text(column, row, f'{value:.0f}', style, ha='center', va='center')
        across, down = ([_name(names, n) for n in own] for own in (table.columns, table.index))
        axes.set_xticks(range(len(across)), across, rotation=45, ha='right', rotation_mode='anchor')
        axes.set_yticks(range(len(down)), down)
        axes.set(xlabel='Predicted', ylabel='True class')
    return figure


def shares(methods: Methods, names: Sequence[str]) -> Figure:
    longest = max(methods.values(), key=len)
    streams = [(longest, 'label'), *((images, 'predicted') for images in methods.values())]
    tables = [diagnosis.class_shares(images[key], _windows(images)) for images, key in streams]
    shown = diagnosis.largest_classes(tables, MOST_SHARES)
    figure, panels = _panels(['True labels', *methods], across=2, size=(5.5, 2.7), margin=0.7)
    others = any(table.columns.difference(shown).size for table in tables)
    for axes, table, (images, _) in zip(panels, tables, streams, strict=True):
        edges = np.linspace(0, len(images), len(table) + 1)
        tops = table.reindex(columns=shown, fill_value=0).cumsum(axis=1).to_numpy().T
        # Each band is painted over those above it.
        layers = [*zip(tops, COLOURS, strict=False), *[(np.full(len(table), 100), '0.9')] * others]
        drawn = [axes.stairs(top, edges, fill=True, color=colour) for top, colour in layers[::-1]]
        _along_stream(axes, images, 'Share (%)')
        axes.set_ylim(0, 100)
    _legend(figure, drawn[::-1], [_name(names, number) for number in [*shown, *[-1] * others]])
    return figure


def purity(methods: Methods) -> Figure:
    figure, panels = _panels(list(methods), across=2, size=(5.5, 2.7), margin=0.6)
    drawn = {}
    for axes, images in zip(panels, methods.values(), strict=True):
        for key, curve in diagnosis.purity(images, _windows(images)).items():
            if len(curve := curve.dropna()):
                style: Any = {'marker': '.' * (len(curve) == 1), **CURVES[key]}
                (drawn[key],) = axes.plot(curve, **style)
        _along_stream(axes, images, 'Right (%)')
        axes.grid(True, axis='y')
        axes.set_ylim(-3, 103)
    _legend(figure, list(drawn.values()), [line.get_label() for line in drawn.values()])
    return figure


def _panels(
    titles: list[str], across: int, size: tuple[float, float], margin: float = 0
) -> tuple[Figure, list[Axes]]:
    """Make a grid of panels, each `size` inches large, plus `margin` inches for a legend."""
    across = min(across, len(titles))
    down = math.ceil(len(titles) / across)
    figure = Figure((across * size[0], down * size[1] + margin), layout='constrained')
    panels = [figure.add_subplot(down, across, place + 1) for place in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(textwrap.fill(title, TITLE_WIDTH), fontsize='medium')
        axes.tick_params(labelsize='small')
        axes.grid(False)
    return figure, panels


def _legend(figure: Figure, drawn: Sequence[Any], labels: Sequence[Any]) -> None:
    columns = int(figure.get_figwidth() // (0.6 + 0.07 * max(map(len, labels))))
    figure.legend(drawn, labels, loc='outside lower center', ncols=columns, fontsize='small')


def _along_stream(axes: Axes, images: pd.DataFrame, subject: str) -> None:
    """Label the x axis with the domains if a few follow in turn, and else with image counts."""
    axes.set(xlim=(0, len(images)), ylabel=subject)
    starts = _starts(images)
    if 1 < len(starts) == images.domain.nunique() <= MOST_DOMAINS:
        axes.vlines(starts[1:], -3, 103, color='0.3', linewidth=0.5)
        middles = (starts + np.append(starts[1:], len(images))) / 2
        headings = [_shortened(domain_heading(name)) for name in images.domain.iloc[starts]]
        axes.set_xticks(middles, headings, rotation=45, ha='right', rotation_mode='anchor')
        axes.set_xlabel(f'{len(images):,} images')
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=''))
        axes.set_xlabel('Position in the stream')


def _windows(images: pd.DataFrame) -> np.ndarray:
    wanted = np.clip(WINDOWS_A_DOMAIN * images.domain.nunique(), WINDOWS, MOST_WINDOWS)
    count = min(wanted, max(len(images) // LEAST_IMAGES, 2))
    # We round the count so that no window spans two domains of equal size.
    stretches = len(_starts(images))
    return diagnosis.in_windows(images, count // stretches * stretches or count)


def _starts(images: pd.DataFrame) -> np.ndarray:
    return np.flatnonzero(images.domain != images.domain.shift())


def _name(names: Sequence[str], number: int) -> str:
    return 'All others' if number < 0 else _shortened(names[number])


def _shortened(name: str) -> str:
    return name if len(name) <= NAME_WIDTH else f'{name[: NAME_WIDTH - 1]}…'
