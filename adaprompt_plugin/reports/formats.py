"""A table as Markdown, LaTeX and CSV, with every name kept as text."""

import re

import pandas as pd
from tabulate import tabulate

from ..files import spreadsheet_text
from .cells import Value
from .tables import Table

# An underscore inside a word has no meaning in Markdown.
MARKDOWN_SPECIAL = re.compile(r'[\\`*\[\]<>&|$~#]|(?<![^\W_])_|_(?![^\W_])')
LATEX = str.maketrans(
    {character: '\\' + character for character in '&%$#_{}'}
    | {character: f'{{{character}}}' for character in '[]*'}  # After \\ they would be arguments.
    | {
        '\\': r'\textbackslash{}',
        '~': r'\textasciitilde{}',
        '^': r'\textasciicircum{}',
        '<': r'\textless{}',
        '>': r'\textgreater{}',
        '|': r'\textbar{}',
        '±': r'$\pm$',
        '†': r'$\dagger$',
    }
)


def headings(table: Table) -> list[str]:
    """In order, although not every row has every column."""
    order: list[str] = []
    for row in sorted(table.rows.values(), key=len, reverse=True):
        place = 0
        for heading in row:
            if heading not in order:
                order.insert(place, heading)
            place = order.index(heading) + 1
    return order


def grid(table: Table) -> list[list[str]]:
    """The text of the header and of each row."""
    columns = headings(table)
    body = [[name, *(str(row.get(c, '')) for c in columns)] for name, row in table.rows.items()]
    return [[_one_line(text) for text in line] for line in ([table.corner, *columns], *body)]


def to_markdown(table: Table, caption: str) -> str:
    header, *body = [[_markdown(text) for text in line] for line in grid(table)]
    alignment = ['left'] + ['right'] * (len(header) - 1)
    text = tabulate(body, header, 'pipe', disable_numparse=True, colalign=alignment)
    return '\n\n'.join([f'### {_markdown(caption)}', text, *map(_markdown, table.notes)]) + '\n'


def to_latex(table: Table, caption: str) -> str:
    header, *body = [' & '.join(map(_latex, line)) + r' \\' for line in grid(table)]
    lines = [
        r'\begin{table}  % Needs the booktabs package.',
        r'\centering',
        rf'\caption{{{_latex(" ".join([caption + ".", *table.notes]))}}}',
        rf'\begin{{tabular}}{{l{"r" * len(headings(table))}}}',
        *(r'\toprule', header, r'\midrule', *body, r'\bottomrule'),
        r'\end{tabular}',
        r'\end{table}',
    ]
    return '\n'.join(lines) + '\n'


def to_csv(table: Table) -> str:
    """Numbers stay numbers, so deviations and remarks get columns of their own."""
    columns = []
    for heading in headings(table):
        values = [row.get(heading, Value()) for row in table.rows.values()]
        for field, suffix in dict(mean='', std=', std', remark=', remark').items():
            cells = [getattr(value, field) for value in values]
            if field == 'mean' or any(cell not in (None, '') for cell in cells):
                columns.append(pd.Series(cells, name=spreadsheet_text(heading + suffix)))
    names = pd.Series(map(spreadsheet_text, table.rows), name=table.corner)
    return pd.concat([names, *columns], axis=1).to_csv(index=False, float_format='%.4f')


def _one_line(text: str) -> str:
    return ' '.join(text.splitlines())


def _markdown(text: str) -> str:
    return MARKDOWN_SPECIAL.sub(r'\\\g<0>', _one_line(text))


def _latex(text: str) -> str:
    return _one_line(text).translate(LATEX)
