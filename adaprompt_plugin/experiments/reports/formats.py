"""A table as Markdown and CSV, with every name kept as text."""

import re

import pandas as pd

from ...utils.files import spreadsheet_text

# An underscore inside a word has no meaning in Markdown.
MARKDOWN_SPECIAL = re.compile(r'[\\`*\[\]<>&|$~#]|(?<![^\W_])_|_(?![^\W_])')
EMPHASIS = {1: '**{}**', 2: '<u>{}</u>'}
CSV_SUFFIXES = dict(mean='', std=', std', p=', p', remark=', remark')


def to_markdown(table: pd.DataFrame, caption: str, notes: list[str]) -> str:
    alignment = ['left'] + ['right'] * table.shape[1]
    cells = table.reset_index(allow_duplicates=True).map(_markdown).rename(columns=_markdown)
    text = cells.to_markdown(index=False, disable_numparse=True, colalign=alignment)
    return '\n\n'.join([f'### {_markdown(caption)}', text, *map(_markdown, notes)]) + '\n'


def to_csv(table: pd.DataFrame) -> str:
    """Numbers stay numbers, so deviations and remarks get columns of their own."""
    columns = []
    for heading, statistics in table.items():
        for field, suffix in CSV_SUFFIXES.items():
            column = pd.Series([getattr(cell, field, None) for cell in statistics], table.index)
            if field == 'mean' or any(column.dropna() != ''):
                columns.append(column.rename(spreadsheet_text(heading + suffix)))
    return pd.concat(columns, axis=1).rename(index=spreadsheet_text).to_csv(float_format='%.4f')


def _markdown(value: object) -> str:
    text = MARKDOWN_SPECIAL.sub(r'\\\g<0>', ' '.join(str(value).splitlines()))
    return EMPHASIS.get(getattr(value, 'rank', 0), '{}').format(text)
