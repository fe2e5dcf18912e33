"""Named columns of a CSV file, whatever its separator and whatever stands above its header."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ..errors import UserError
from ..files import PathLike, spreadsheet_text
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


def read_columns(path: PathLike, wanted: Headings) -> list[Row]:
    """The rows below the header, with one cell for each of the `wanted` columns."""
    text = read_text(path)
    separator, header = _find_header(path, text, wanted)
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
    return [Row(row.line, [_unguard(row.cell(column)) for column in columns]) for row in rows]


def _rows(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    for cells in reader:
        row = Row(reader.line_num, [cell.strip() for cell in cells])
        if row.filled:
            yield row


def _find_header(path: PathLike, text: str, wanted: Headings) -> tuple[str, Row]:
    """The fullest row that names every column. A title may name one too, but stands alone."""
    found = []
    for separator in SEPARATORS:
        with suppress(csv.Error):  # Quotation marks make no sense under the wrong separator.
            for row in islice(_rows(text, separator), HEADER_WITHIN):
                if all(_columns(row, name, others) for name, others in wanted.items()):
                    found.append((separator, row))
    if not found:
        raise UserError(f'{path} has no header row that we know. Add one: {",".join(wanted)}')
    separator, header = max(found, key=lambda pair: pair[1].filled)
    for _, row in found:
        if row.filled == header.filled and row.line != header.line and row.cells != header.cells:
            raise UserError(
                f'{path}: line {header.line} and line {row.line} could each be the header. '
                'Remove or reword the one that is not.'
            )
    return separator, header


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
