"""Named columns of a CSV file, whatever its separator and whatever stands above its header."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from ...utils.errors import UserError
from ...utils.files import PathLike, spreadsheet_text
from ...utils.text_files import fold, read_text

# The first separator occurs in no file, so a table of one column keeps the commas in its cells.
SEPARATORS = '\x1f,;\t|'
HEADER_WITHIN = 20  # The header is among this many rows, not counting empty ones.
WHOLE = re.compile(r'\d{1,9}(\.0+)?')  # pandas writes 1.0 for 1 in a column with gaps.

Headings = Mapping[str, Sequence[str]]  # For each column, the other headings that it goes by.


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ''


def read_columns(path: PathLike, wanted: Headings, optional: Headings = {}) -> list[Row]:
    """The rows below the header, with a cell for each `wanted` column, and each `optional` one."""
    header, rows = _read_table(path, wanted)
    columns = [_choose_column(path, header, rows, name, wanted[name]) for name in wanted]
    only_numbers = len(columns) == 1 and all(row.cell(columns[0]).isdigit() for row in rows)
    if only_numbers and any(cell and not cell.isdigit() for row in rows for cell in row.cells):
        raise UserError(
            f'{path}: the column {header.cells[columns[0]]!r} holds only numbers. Head the '
            f'column of names with {next(iter(wanted))!r}, or remove the others.'
        )
    for name, others in optional.items():
        there = _columns(header, name, others)
        columns.append(
            _choose_column(path, header, rows, name, others) if there else len(header.cells)
        )
    return [Row(row.line, [_unguard(row.cell(column)) for column in columns]) for row in rows]


def read_numbers(path: PathLike, wanted: Headings, headings: Sequence[str]) -> dict[int, int]:
    """By line, the whole numbers in the only column under `headings` that holds nothing else."""
    header, rows = _read_table(path, wanted)
    rows = [row for row in rows if row.filled > 1]  # A comment has no number.
    columns = {
        tuple(int(float(row.cell(column))) for row in rows)
        for column in _columns(header, '', headings)
        if header.cells[column] and all(WHOLE.fullmatch(row.cell(column)) for row in rows)
    }
    if len(columns) != 1:
        return {}
    return {row.line: number for row, number in zip(rows, columns.pop(), strict=True)}


def _read_table(path: PathLike, wanted: Headings) -> tuple[Row, list[Row]]:
    text = read_text(path)
    separator, header = _find_header(path, text, wanted)
    rows: list[Row] = []
    try:
        rows += _rows(text, separator)  # On an error, the rows before it stay.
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
    return header, rows


def _rows(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    for cells in reader:
        row = Row(reader.line_num, [cell.strip() for cell in cells])
        if row.filled:
            yield row


def _find_header(path: PathLike, text: str, wanted: Headings) -> tuple[str, Row]:
    """The separator, and the fullest row that names every wanted column."""
    candidates = []
    for separator in SEPARATORS:
        rows: list[Row] = []
        with suppress(csv.Error):  # Quotation marks make no sense under the wrong separator.
            rows += islice(_rows(text, separator), HEADER_WITHIN)
        for at, row in enumerate(rows):
            above, below = rows[:at], rows[at + 1 :]
            # A spreadsheet pads a title with empty cells, to the width of the table below it.
            padded = len(row.cells) > 1 and not any(row.cells[1:])
            is_title = padded and below and below[0].filled > 1
            if not is_title and all(_columns(row, name, wanted[name]) for name in wanted):
                rank = row.filled, all(len(other.cells) > 1 for other in below)
                candidates.append((rank, separator, row, above, below))
    if not candidates:
        raise UserError(f'{path} has no header row that we know. Add one: {",".join(wanted)}')
    _, separator, header, above, below = max(candidates, key=itemgetter(0))
    for _, _, other, _, _ in candidates:
        if other.line != header.line and _could_be_header(other, header, below):
            raise UserError(
                f'{path}: line {header.line} and line {other.line} could each be the '
                'header. Remove or reword the one that is not.'
            )
    # In one column, only an empty line or a comment sign tells a title from a row.
    titles = [row for row in above if not row.cells[0].startswith('#')]
    if header.filled == 1 and titles and (len(titles) > 1 or titles[0].line == header.line - 1):
        raise UserError(
            f'{path}: {titles[0].cells[0]!r:.80} could be a title or a row, since line '
            f'{header.line} looks like the header. Make the header the first line.'
        )
    return separator, header


def _could_be_header(other: Row, header: Row, below: list[Row]) -> bool:
    if other.filled == header.filled:  # Files joined end to end repeat their header.
        return other.cells != header.cells or other.filled == 1
    # A row that is wider than all below it may be a title with commas.
    return other.line > header.line and all(row.filled < header.filled for row in below)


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
        headings = ' and '.join(repr(header.cells[column]) for column in worded)
        raise UserError(f'{path}: the columns {headings} could each be the {name}. Keep only one.')
    return worded[0]


def _unguard(cell: str) -> str:
    """Remove the apostrophe that our own CSV output puts before a cell like a formula."""
    return cell[1:] if cell and spreadsheet_text(cell[1:]) == cell else cell
