"""A table as LaTeX that fits the page: wide ones fold into bands, and long ones are continued."""

import math
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from more_itertools import constrained_batches, divide, sliced

from .latex_text import escape, printable
from .results import Compared, Statistic

POINTS = 4.25  # Widths are in digits of \footnotesize, each this wide.
# The page is that of the article class, which is among the narrowest.
PAGE_WIDTH, COLUMN_WIDTH, GAP = 81, 54, 1.2
BAND_WIDTH = 98  # A band this wide is shrunk to nearly 7 points on that page.
NAME_WIDTH, HEADING_WIDTH, WORD_WIDTH = 26, 12, 24
PAGE_LINES, CAPTION_WIDTH = 56, 58  # The caption's width is in characters per line.
SPREAD = 1.2  # The row spacing keeps an arrow clear of the deviation above it.
EMPHASIS = {1: r'\textbf', 2: r'\underline'}
FLOAT = r"""\begin{%(kind)s}[tp]
\centering
\caption{%(caption)s}
\smallskip\footnotesize\setlength{\tabcolsep}{%(padding).1fpt}
\renewcommand{\arraystretch}{%(spread)s}\providecommand{\resizebox}[3]{#3}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
\begin{tabular}{l%(columns)s}
\toprule
%(bands)s
\bottomrule
\end{tabular}}
\end{%(kind)s}
"""


class Cell(NamedTuple):
    code: str
    width: float
    lines: int = 1


Row = list[Cell]
Band = list[Row]  # Some of the columns, with the headings as its first row.


def to_latex(table: pd.DataFrame, caption: str, notes: list[str]) -> str:
    headings = [_text(name, HEADING_WIDTH, 'b', 'r') for name in table.columns]
    rows = [[_text(table.index.name, NAME_WIDTH), *headings]]
    rows += [[_text(name, NAME_WIDTH), *map(_figure, row)] for name, *row in table.itertuples()]
    whole = ' '.join([f'{caption}.', *notes])
    room = max(PAGE_LINES - len(printable(whole)) // CAPTION_WIDTH, 12)
    bands = [part for band in _fold(rows) for part in _cut(band, room)]
    pages = constrained_batches(bands, room, get_len=_height, strict=False)
    floats = [
        _float(list(page), f'{caption} (continued).' if number else whole)
        for number, page in enumerate(pages)
    ]
    return '% Needs the booktabs package, and graphicx to fit the width.\n' + '\n'.join(floats)


def _fold(rows: list[Row]) -> list[Band]:
    """Split the columns into as few equal bands as fit. Each band repeats the row names."""
    columns = range(1, len(rows[0]))
    bands = [rows]
    for count in columns:
        shares = [[0, *share] for share in divide(count, columns)]
        bands = [[[row[column] for column in share] for row in rows] for share in shares]
        if _width(bands) <= BAND_WIDTH:
            break
    return bands


def _cut(band: Band, room: int) -> Iterator[Band]:
    headings, *rows = band
    room = int((room - _height([headings])) / SPREAD)
    if not rows:
        yield band
    for some in constrained_batches(rows, max(room, 1), get_len=_lines, strict=False):
        yield [headings, *some]


def _width(bands: list[Band]) -> float:
    """The width of one tabular that holds all the bands."""
    rows = [row for band in bands for row in band]
    return sum(
        GAP + max(row[column].width for row in rows if column < len(row))
        for column in range(max(map(len, rows)))
    )


def _lines(row: Row) -> int:
    return max(cell.lines for cell in row)


def _height(band: Band) -> int:
    """The height of a band in lines, including its rules."""
    return 1 + math.ceil(SPREAD * sum(map(_lines, band)))


def _float(bands: list[Band], caption: str) -> str:
    def lines(band: Band) -> str:
        headings, *rows = (' & '.join(cell.code for cell in row) + r' \\' for row in band)
        return '\n'.join([headings, r'\midrule', *rows])

    width, columns = _width(bands), max(len(band[0]) for band in bands)
    wide = width > COLUMN_WIDTH
    spare = (PAGE_WIDTH if wide else COLUMN_WIDTH) - width
    words = (map(escape, sliced(word, WORD_WIDTH)) for word in printable(caption).split())
    return FLOAT % dict(
        kind='table*' if wide else 'table',
        padding=np.clip(POINTS * (GAP + spare / columns) / 2, POINTS * GAP / 2, 6),
        spread=SPREAD,
        caption=' '.join(r'\allowbreak{}'.join(word) for word in words),
        columns='r' * (columns - 1),
        bands='\n\\midrule\n'.join(map(lines, bands)),
    )


def _text(text: object, width: int, anchor: str = 't', side: str = 'l') -> Cell:
    lines = textwrap.wrap(printable(text), width) or ['']
    code = r' \\ '.join(map(escape, lines))
    if len(lines) > 1:
        code = rf'\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}{code}\end{{tabular}}'
    return Cell(code, max(map(len, lines)), len(lines))


def _figure(value: Statistic) -> Cell:
    if not isinstance(value, Compared) or value.mean is None:
        return Cell(escape(value), len(str(value)))
    code = rf'{EMPHASIS[value.rank]}{{{value.printed}}}' if value.rank else value.printed
    # The arrow stands above the deviation, and so takes no width.
    above = value.arrow and r'\scriptscriptstyle' + escape(value.arrow).strip('$')
    below = '' if value.std is None else rf'_{{\pm{value.std:{value.style}}}}'
    code += f'$^{{{above}}}{below}$' if above or below else ''
    small = 0 if value.std is None else 0.8 * len(f'±{value.std:{value.style}}') + 0.4
    width = len(value.printed) + small + len(value.remark)
    return Cell(f'{code} {escape(value.remark)}'.strip(), width)
