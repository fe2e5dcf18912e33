"""The rows of a user's labels, from a table or from an export of Label Studio."""

import os
import re
from contextlib import suppress

from ...images.storage.credentials import public_name
from ...utils.errors import UserError
from ...utils.files import PathLike
from .classes import CLASS_HEADINGS
from .label_rows import CANNOT_TELL_LABEL, NONE_OF_THESE_LABEL, LabelRow
from .label_studio_exports import read_export
from .tables import Headings, read_columns

HEADINGS = dict(
    path=(
        *('file', 'filename', 'filepath', 'name', 'id', 'photo', 'img', 'imgpath'),
        *('image', 'imagename', 'imagepath', 'imagefile', 'imageid'),
    ),
    label=(*CLASS_HEADINGS, 'gtlabel', 'truelabel', 'groundtruth', 'target'),
)
OPTIONAL = dict(sample_order=['sampleorder'], sha256=[], answer=[], new_class=['newclass'])
# A review's table keeps these in the column `answer`, and leaves the label empty.
ANSWERS = {'none of these': NONE_OF_THESE_LABEL, 'cannot tell': CANNOT_TELL_LABEL}
WHOLE_NUMBER = re.compile(r'(\d+)(?:[.,]0*)?')  # A spreadsheet may write 3 as 3.0 or 3,00.


def read_label_rows(table: PathLike) -> list[LabelRow]:
    """The rows that have a label or another answer."""
    if os.path.isfile(inside := os.path.join(table, 'labels.csv')):
        raise UserError(f'{table} is a folder. Give the table in it: {inside}')
    if (rows := read_export(table)) is None:
        cells = read_columns(table, HEADINGS, OPTIONAL)
        rows = [_row(f'{table}, line {line}', *own) for line, own in cells]
    return [r._replace(path=public_name(r.path, remember=False)) for r in rows if r.label]


def has_columns(path: PathLike, columns: Headings) -> bool:
    with suppress(UserError):
        if os.fspath(path).lower().endswith(('.csv', '.tsv')):
            return bool(read_columns(path, columns))
    return False


def _row(
    place: str, path: str, label: str, order: str, fingerprint: str, answer: str, new_class: str
) -> LabelRow:
    number = WHOLE_NUMBER.fullmatch(order)
    if order and not number:
        raise UserError(f'{place}: sample_order is a whole number, not {order}.')
    if fingerprint and not re.fullmatch('[0-9a-f]{64}', fingerprint.lower()):
        raise UserError(
            f'{place}: {fingerprint!r:.80} is no SHA-256. Restore it or empty the cell.'
        )
    label, position = label or ANSWERS.get(answer, ''), int(number[1]) if number else None
    return LabelRow(place, path, label, fingerprint.lower(), position, new_class.lower() == 'yes')
