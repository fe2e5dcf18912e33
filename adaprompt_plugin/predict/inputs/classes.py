"""Class names from the command line or a file."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...classes.list_marks import COMMENT, AmbiguousMark, named, read_marks
from ...classes.lists import CLASS_HEADINGS, NAME_HEADINGS, SETTLE, listed_names
from ...classes.names import name_key
from ...classes.phrases import Classes, phrases_of
from ...methods.core.state import read_state
from ...prompts.ensemble import check_classes
from ...utils.errors import UserError
from ...utils.files import PathLike
from ...utils.text_files import fold, read_descriptions, read_lines
from .tables import Row, read_columns, read_numbers

__all__ = ['CLASS_HEADINGS', 'check_names', 'class_numbers', 'read_classes']

LISTS, TABLES = ('.txt', '.names', ''), ('.csv', '.tsv')
NUMBER_HEADINGS = (
    *('id', 'index', 'idx', 'number', 'no', 'target', *CLASS_HEADINGS),
    *(kind + word for kind in ('class', 'label', 'category') for word in ('id', 'index', 'number')),
)
NUMBER = re.compile(r'-?\d{1,9}')
EXAMPLE = 'Write it as {"recyclable": ["a glass bottle", "a tin can"], "food": []}'


class ClassFile(NamedTuple):
    classes: Classes
    numbers: dict[int, str]


def read_classes(path: PathLike) -> Classes:
    return _read(path).classes


def class_numbers(path: PathLike) -> dict[int, str]:
    """The numbers that the file itself states for its classes, with the names of `read_classes`."""
    return _read(path).numbers


def named_classes(names: Sequence[str] | None, file: str | None, state: str | None) -> Classes:
    """The classes of the first of these flags that was given, or none."""
    if names:
        check_names(names)
        return names
    if file:
        return read_classes(file)
    return read_state(state)['classes'] if state else ()


def check_names(names: Sequence[str], how: str = 'Separate the names with spaces') -> None:
    """Refuse names that cannot be what was meant. `how` says how to write them."""
    if len(names) == 1:
        raise UserError(f'{names[0]!r:.80} is one class, and two are needed. {how}.')
    check_classes(names)
    seen: dict[str, str] = {}
    for name in names:
        if name.endswith((',', ';')) or any(unicodedata.category(c) == 'Cc' for c in name):
            raise UserError(f'{name!r:.80} holds a separator or a control character. {how}.')
        if '\ufffd' in name:
            raise UserError(f'{name!r:.80} has lost a letter to a wrong encoding. Type it again.')
        if (key := name_key(name)) in seen:
            raise UserError(f'{seen[key]!r} and {name!r} are the same class. Remove or reword one.')
        seen[key] = name


def _read(path: PathLike) -> ClassFile:
    readers = {'.json': _read_json} | dict.fromkeys(TABLES, _read_table)
    reader = (readers | dict.fromkeys(LISTS, _read_list)).get(Path(path).suffix.lower())
    if reader is None:
        raise UserError(
            f'{path} is not a class file. Give a .txt with one name a line, or a .csv or .json.'
        )
    file = reader(path)
    try:
        check_names(list(file.classes), 'Write one name a line')
        phrases_of(file.classes)
    except UserError as error:
        raise UserError(f'{path}: {error}') from error
    return file


def _read_list(path: PathLike) -> ClassFile:
    """A spreadsheet's 'Unicode text' is a table with tabs, though its name ends in .txt."""
    lines = [line for line in read_lines(path) if not COMMENT.match(line)]
    rows = [match for line in lines if (match := re.fullmatch(r'(\d{1,9})\t+"?([^\t]+?)"?', line))]
    if rows and len(rows) == len(lines):
        return _of_names(path, [row[2] for row in rows], [int(row[1]) for row in rows])
    # A title may stand above the header. 'label, sticker' is a name if no other line has a comma.
    for line in lines[:3]:
        separators = ['\t', *(sign for sign in ',;|' if line is lines[0] and sign in lines[-1])]
        cells = re.split(f'[{"".join(separators)}]', line)
        if len(cells) > 1 and any(fold(c).replace(' ', '') in NAME_HEADINGS for c in cells):
            return _read_table(path)
    return _of_names(path, listed_names(path))


def _read_table(path: PathLike) -> ClassFile:
    wanted = {'class': NAME_HEADINGS}
    rows = read_columns(path, wanted, dict(phrase=['phrases']))
    rows = [row for row in rows if row.filled and not COMMENT.match(row.cells[0])]
    by_line = read_numbers(path, wanted, NUMBER_HEADINGS)
    numbered = all(row.line in by_line for row in rows)
    numbers = [by_line[row.line] for row in rows if numbered]
    if any(phrase for _, (_, phrase) in rows):
        return _grouped(path, rows, numbers)
    return _of_names(path, [row.cells[0] for row in rows], numbers)


def _grouped(path: PathLike, rows: list[Row], numbers: list[int]) -> ClassFile:
    """Read a table that has one row for each phrase."""
    classes: dict[str, list[str]] = {}
    spellings: dict[str, str] = {}
    for line, (name, phrase) in rows:
        if not name:
            raise UserError(f'{path}, line {line}: repeat the class beside each of its phrases.')
        own = classes.setdefault(spellings.setdefault(name_key(name), name), [])
        own += [phrase] if phrase else []
    names = [spellings[name_key(row.cells[0])] for row in rows]
    marked = named(list(classes), read_marks(list(classes), 'keep').words)
    described = {str(name) if classes[name] else name: classes[name] for name in marked}
    return ClassFile(described, _by_number(path, numbers, names))


def _read_json(path: PathLike) -> ClassFile:
    given = read_descriptions(path, 'phrases', EXAMPLE)
    if isinstance(given, dict) and isinstance(given.get('id2label'), dict):
        given = given['id2label']  # The config of a transformers model.
    if not isinstance(given, list | dict):
        raise UserError(f'{path} lists no classes. {EXAMPLE}.')
    if pairs := sorted(_numbered(given)):
        return _of_names(path, [name for _, name in pairs], [number for number, _ in pairs])
    if isinstance(given, list):
        worded = all(isinstance(name, str) for name in given)
        return _of_names(path, given) if worded else ClassFile(given, {})
    if any(isinstance(own, str) for own in given.values()):
        # {"cat": "a pet"} is as likely to give a name as to describe one.
        raise UserError(f'{path} needs a list of phrases for each class. {EXAMPLE}.')
    return ClassFile(given, {int(k): k for k in given} if all(map(str.isdecimal, given)) else {})


def _numbered(given: list[Any] | dict[str, Any]) -> list[tuple[int, str]]:
    """Read {"0": "dog"}, {"dog": 0}, [{"id": 0, "name": "dog"}] or Keras's ImageNet index."""
    pairs: list[tuple[Any, Any]]
    if isinstance(given, list):
        pairs = [(row.get('id'), row.get('name')) for row in given if isinstance(row, dict)]
    elif all(type(value) is int for value in given.values()):
        pairs = [(number, name) for name, number in given.items()]
    else:
        pairs = [(key, _without_list(value)) for key, value in given.items()]
    fit = [(int(n), name) for n, name in pairs if NUMBER.fullmatch(str(n)) and type(name) is str]
    return fit if len(fit) == len(given) else []


def _without_list(value: Any) -> Any:
    """Keras gives ["n01440764", "tench"], which are an id and a name rather than two phrases."""
    if isinstance(value, list) and len(value) == 2 and re.fullmatch(r'n\d{8}', str(value[0])):
        return f'{value[0]} {value[1]}'
    return value


def _of_names(path: PathLike, names: list[str], numbers: Sequence[int] = ()) -> ClassFile:
    """Where the numbers stand apart from the names, a doubtful mark belongs to its name."""
    try:
        reading = read_marks(names, 'keep' if numbers else 'refuse')
    except AmbiguousMark as doubt:
        raise UserError(
            f'{path}: {doubt}. Write every line like "1. cat", or without a mark; or {SETTLE}.'
        ) from doubt
    stated = _by_number(path, numbers or reading.numbers, names)
    return ClassFile(named(names, reading.words), stated)


def _by_number(path: PathLike, numbers: Sequence[int], names: Sequence[str]) -> dict[int, str]:
    stated: dict[int, str] = {}
    for number, name in zip(numbers, names, strict=False):
        if stated.setdefault(number, name) != name:
            raise UserError(
                f'{path} gives {stated[number]!r} and {name!r} the number {number}. Change one.'
            )
    return stated
