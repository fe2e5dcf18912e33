"""Reading text files that people or spreadsheets wrote, and comparing names."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit
from ftfy.badness import is_bad
from more_itertools import duplicates_everseen

from .errors import UserError
from .files import PathLike

ENCODINGS = 'utf-8', 'utf-16le', 'utf-16be', 'windows-1252'
# Other code pages also decode as Windows-1252, but give these patterns, which real words lack.
GARBLED = re.compile(
    r"""
      [À-ÿ]{4}                                               # A long run of accented letters.
    | (?<![\w\x80-\uffff]) [\x80-\uffff]+ [À-ÿ] (?!\w)       # A word without a plain letter.
    | [a-z] [À-ÖØ-ÞŠŒŽŸ]                                     # A capital inside a word.
    | [A-Za-z] [„¥§±¶¼½¾¿¡¢¹] | [³¹£¥¾] [a-z]{2}             # A sign in the place of a letter.
    | [\u0192\u02c6\u02dc\u201a\xb8†‡¤¦¨¬¯]                  # A sign that nobody types.
    """,
    re.VERBOSE,
)


def read_text(path: PathLike) -> str:
    """Read UTF-8, UTF-16 with a byte-order mark, or Excel's Windows-1252."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UserError(f'Cannot read {path}: {error.strerror}. Check the path.') from error
    if not data:
        return ''
    if data.startswith(b'PAR1') and data.endswith(b'PAR1'):
        raise UserError(f'{path} is a Parquet file, which is not read here. Save it as .csv.')
    decoded = UnicodeDammit(data, user_encodings=['utf-8', 'windows-1252'])
    text, encoding = decoded.unicode_markup or '', decoded.original_encoding
    garbled = encoding == 'windows-1252' and (GARBLED.search(text) or is_bad(text))
    if (
        encoding not in ENCODINGS
        or garbled
        or '\0' in text
        or decoded.contains_replacement_characters
    ):
        raise UserError(f'{path} is in an encoding that cannot be identified. Save it as UTF-8.')
    # Files that were joined end to end have a byte-order mark where the next one begins.
    return re.sub(r'\r\n?|(?<=\w)\ufeff', '\n', text).replace('\ufeff', '')


def read_descriptions(path: PathLike, parts: str, example: str) -> Any:
    """Read JSON that describes classes by `parts`. JSON alone would drop a repeated class."""

    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name in duplicates_everseen(name for name, _ in pairs):
            raise UserError(f'{path} describes {name!r} twice. Join its {parts} into one list.')
        return dict(pairs)

    try:
        return json.loads(read_text(path), object_pairs_hook=once_each)
    except json.JSONDecodeError as error:
        raise UserError(f'{path}, line {error.lineno}, is not JSON. {example}.') from error


def read_lines(path: PathLike) -> list[str]:
    """The lines that are not empty, without the quotes that a spreadsheet puts around some."""
    lines = (_unquote(line.strip()) for line in read_text(path).split('\n'))
    return [line for line in lines if line]


def _unquote(line: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', line)
    return quoted[1].replace('""', '"').strip() if quoted else line


def visible(name: str) -> str:
    """Remove invisible characters, except the joiners that some scripts and emoji need."""
    needed = '' if name.replace('\u200c', '').replace('\u200d', '').isascii() else '\u200c\u200d'
    return ''.join(c for c in name if c in needed or unicodedata.category(c) != 'Cf')


def fold(name: str) -> str:
    """A key for comparing names, which ignores letter case, spacing and the Unicode form."""
    return ' '.join(unicodedata.normalize('NFKC', name).casefold().replace('_', ' ').split())
