"""Named columns of a CSV file, whatever its separator and whatever stands above its header."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ..errors import UserError, abridge
from ..files import PathLike, spreadsheet_text
from ..log import warn
from .text import fold, read_text

# The first occurs in no file, so that a table of one column keeps the commas in its cells.
SEPARATORS = '\x1f,;\t|'
HEADER_WITHIN = 20  # Rows that are not empty.

Headings = Mapping[str, Sequence[str]]  # For each column, the other headings that it goes by.


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ''


class Header(NamedTuple):
    """A row that could be the header, and the rows around it."""

    separator: str
    row: Row
    above: list[Row]
    below: list[Row]

    @property
    def splits_every_row(self) -> bool:
        return all(len(row.cells) > 1 for row in self.below)

    @property
    def is_title(self) -> bool:
        padded = len(self.row.cells) > 1 and not any(self.row.cells[1:])
        return padded and any(row.filled > 1 for row in self.below[:1])

    def is_rivalled_by(self, other: Row) -> bool:
        if other.line == self.row.line:
            return False
        if other.filled == self.row.filled:  # Files joined end to end repeat their header.
            return other.cells != self.row.cells or other.filled == 1
        too_wide = all(row.filled < self.row.filled for row in self.below)
        return too_wide and other.line > self.row.line


def read_columns(path: PathLike, wanted: Headings) -> list[Row]:
    """The rows below the header, with one cell for each of the `wanted` columns."""
    text = read_text(path)
    separator, header, _, _ = _find_header(path, text, wanted)
    rows: list[Row] = []
    try:
        for row in _rows(text, separator):
            rows.append(row)
    except csv.Error as error:
        raise UserError(
            f'{path} cannot be read after line {rows[-1].line}: {error}. Check its quotation marks.'
        ) from error
    rows = [row for row in rows if row.line > header.line and row.cells != header.cells]
    for row in rows:
        if any(row.cells[len(header.cells) :]):
            raise UserError(
                f'{path}, line {row.line}, has more cells than the header. '
                f'Put quotation marks around a cell that holds {separator!r}.'
            )
    columns = [_choose_column(path, header, rows, name, wanted[name]) for name in wanted]
    if len(columns) == 1 and all(row.cell(columns[0]).isdigit() for row in rows):
        for row in rows:
            if any(cell and not cell.isdigit() for cell in row.cells):
                raise UserError(
                    f'{path}: the column {header.cells[columns[0]]!r} holds only numbers. Head the '
                    f'column of names with {next(iter(wanted))!r}, or remove the others.'
                )
    return [Row(row.line, [_unguard(row.cell(column)) for column in columns]) for row in rows]


def _rows(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    for cells in reader:
        row = Row(reader.line_num, [cell.strip() for cell in cells])
        if row.filled:
            yield row


def _find_header(path: PathLike, text: str, wanted: Headings) -> Header:
    """The fullest row that names every column. A title may name one too, but stands alone."""
    found = []
    for separator in SEPARATORS:
        rows = []
        with suppress(csv.Error):  # Quotation marks make no sense under the wrong separator.
            for row in islice(_rows(text, separator), HEADER_WITHIN):
                rows.append(row)
        for at, row in enumerate(rows):
            if all(_columns(row, name, others) for name, others in wanted.items()):
                found.append(Header(separator, row, rows[:at], rows[at + 1 :]))
    # A lone cell, padded to the width of the fuller rows below it, is a title.
    found = [header for header in found if not header.is_title]
    if not found:
        raise UserError(f'{path} has no header row that we know. Add one: {",".join(wanted)}')
    header = max(found, key=lambda header: (header.row.filled, header.splits_every_row))
    for other in found:
        if header.is_rivalled_by(other.row):
            raise UserError(
                f'{path}: line {header.row.line} and line {other.row.line} could each be the '
                'header. Remove or reword the one that is not.'
            )
    if header.row.filled == 1 and header.above:  # In one column, a title looks like any row.
        skipped = abridge(repr(row.cells[0]) for row in header.above)
        warn(f'{path}: line {header.row.line} is read as the header, and {skipped} as a title.')
    return header


def _columns(header: Row, name: str, others: Sequence[str]) -> list[int]:
    headings = (fold(cell).replace(' ', '').replace('-', '') for cell in header.cells)
    return [column for column, heading in enumerate(headings) if heading in (name, *others)]


def _choose_column(
    path: PathLike, header: Row, rows: list[Row], name: str, others: Sequence[str]
) -> int:
    columns = _columns(header, name, others)
    # Beside a column of names, one of numbers is only their index.
    worded = [c for c in columns if not all(row.cell(c).isdigit() for row in rows)] or columns
    if len(worded) > 1:
        rivals = ' and '.join(repr(header.cells[column]) for column in worded)
        raise UserError(f'{path}: the columns {rivals} could each be the {name}. Keep only one.')
    return worded[0]


def _unguard(cell: str) -> str:
    """Our own output may come back, with the apostrophes that kept its cells text."""
    return cell[1:] if cell and spreadsheet_text(cell[1:]) == cell else cell
