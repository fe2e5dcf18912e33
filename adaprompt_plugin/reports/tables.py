"""The tables that a part can show."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter

from .cells import Cell, Section, Value, milliseconds
from .notes import FEWER, notes
from .published import published

Row = dict[str, Value]
ACCURACY = itemgetter('accuracy')


@dataclass
class Table:
    subject: str
    condition: str
    corner: str  # The heading over the rows' names.
    rows: dict[str, Row]
    notes: list[str]


def summary(section: Section) -> Iterator[Table]:
    yield _by_condition(section, 'Accuracy (%)', _accuracy)


def gain(section: Section) -> Iterator[Table]:
    subject = 'Gain over the baseline on the same images (points)'
    yield _by_condition(section, subject, lambda cell, heading: {heading: cell.gain()})


def metric(key: str, subject: str) -> Callable[[Section], Iterator[Table]]:
    def view(section: Section) -> Iterator[Table]:
        yield _by_condition(
            section, subject, lambda c, heading: {heading: c.value(itemgetter(key))}
        )

    return view


def domains(section: Section) -> Iterator[Table]:
    for condition, cells in section.conditions.items():
        rows: dict[str, Row] = {}
        for domain in (*domains_in(cells), None):
            row = rows['Mean' if domain is None else domain] = {}
            for cell in cells:
                row |= _accuracy(cell, method_label(section, cell), domain)
        yield Table('Accuracy (%)', condition, 'Domain', rows, notes(section, cells))


def cost(section: Section) -> Iterator[Table]:
    for condition, cells in section.conditions.items():
        first = cells[0]
        unit, published_unit = first.cost(milliseconds, '').mean, published(first, 'seconds')
        rows = {}
        for cell in cells:
            row = rows[method_label(section, cell)] = _accuracy(cell, 'Accuracy (%)')
            if cell.baseline:
                row['Gain'] = cell.gain()
            row['Seconds'] = cell.cost(itemgetter('seconds'), ',.1f')
            row['ms an image'] = time = cell.cost(milliseconds, ',.2f')
            if unit and time.mean and cell.hardware == first.hardware:
                row[f'Time over {first.method}'] = Value(time.mean / unit)
            if published_unit and (seconds := published(cell, 'seconds')):
                row[f'Time over {first.method}, published'] = Value(seconds / published_unit)
            row['Peak GiB'] = cell.cost(lambda scores: scores['peak_memory'] / 2**30, '.2f')
        yield Table('Cost', condition, 'Method', rows, notes(section, cells, timed=True))


def domains_in(cells: list[Cell]) -> list[str]:
    fullest = sorted(cells, key=lambda cell: -len(cell.domains))
    return list(dict.fromkeys(name for cell in fullest for name in cell.domains))


def method_label(section: Section, cell: Cell) -> str:
    return f'{cell.method} {FEWER}' if section.has_fewer_images(cell) else cell.method


def _by_condition(section: Section, subject: str, measure: Callable[[Cell, str], Row]) -> Table:
    """Methods down, and conditions across."""
    rows: dict[str, Row] = {method: {} for method in section.methods}
    for cell in section.cells:
        heading = cell.condition or subject
        row = measure(cell, heading)
        if section.has_fewer_images(cell):
            row[heading] = row[heading].marked(FEWER)
        rows[cell.method] |= row
    for row in rows.values():
        for condition in section.conditions:
            row.setdefault(condition or subject, Value(remark='missing'))
    return Table(subject, '', 'Method', rows, notes(section, section.cells))


def _accuracy(cell: Cell, heading: str, domain: str | None = None) -> Row:
    """Ours, and beside it the paper's, where there is one to compare."""
    ours = cell.value(ACCURACY, domain)
    row = {heading: ours}
    if ours.mean is not None and (theirs := published(cell, domain or 'mean')) is not None:
        row[f'{heading}, published'] = Value(theirs)
        row[f'{heading}, difference'] = Value(ours.mean - theirs, style='+.2f')
    return row
