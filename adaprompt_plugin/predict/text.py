"""Text files and names, as people and spreadsheets write them."""

import re
import unicodedata
from pathlib import Path

from ..errors import UserError
from ..files import PathLike

QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def read_text(path: PathLike) -> str:
    try:
        return Path(path).read_text(encoding='utf-8-sig')
    except UnicodeDecodeError as error:
        raise UserError(f'{path} is not UTF-8 text. Save it as UTF-8.') from error
    except OSError as error:
        raise UserError(f'Cannot read {path}: {error.strerror}. Check the path.') from error


def read_lines(path: PathLike) -> list[str]:
    """The lines that are not empty, without the quotes that a spreadsheet puts around some."""
    lines = (_unquote(line.strip()) for line in read_text(path).split('\n'))
    return [line for line in lines if line]


def _unquote(line: str) -> str:
    quoted = QUOTED.fullmatch(line)
    return quoted[1].replace('""', '"').strip() if quoted else line


def fold(name: str) -> str:
    """What is left of a name without letter case, spacing and the choice of Unicode form."""
    return ' '.join(unicodedata.normalize('NFKC', name).casefold().replace('_', ' ').split())
