"""Which lines of a text file name classes."""

import re

from ..utils.errors import UserError
from ..utils.files import PathLike
from ..utils.text_files import fold, read_lines
from .list_marks import COMMENT

CLASS_HEADINGS = (
    *('class', 'classes', 'classname', 'classnames', 'category', 'categories', 'categoryname'),
    *('label', 'labels', 'labelname'),
)
NAME_HEADINGS = (*CLASS_HEADINGS, 'name', 'names')  # In label tables, 'name' is the file name.
ALSO_THINGS = 'label', 'labels', 'name', 'names'  # These could also be real class names.
SETTLE = 'give the names with --classes, which takes them as typed'


def listed_names(path: PathLike) -> list[str]:
    """The lines of the file, without comments or a header. List marks are kept."""
    lines = [line for line in read_lines(path) if not COMMENT.match(line)]
    first = fold(lines[0]).replace(' ', '') if lines else ''
    if first in ALSO_THINGS:
        raise UserError(
            f'{path}: {lines[0]!r} could be a header or a class. Remove it, or move it down.'
        )
    if first.removesuffix(':') in NAME_HEADINGS:
        del lines[0]
    remarks = [line for line in lines if re.match(r'#+[^\W\d]|//|.*\w:$|[-=_*]{3,}$', line)]
    if 0 < len(remarks) < len(lines):
        raise UserError(
            f'{path}: {remarks[0]!r:.80} could be a comment or a class. Start a comment with '
            f'"# ", or {SETTLE}.'
        )
    return [re.sub(r'^(n\d{8})\t', r'\1 ', line) for line in lines]
