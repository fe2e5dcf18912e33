"""The bullets and numbers around the names in a class file, or in the names of class folders.

We strip a mark only if every line has one. Names from a flag or from Python are never stripped.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..utils.errors import UserError
from ..utils.text_files import fold, visible
from .names import Name, prompt_words

COMMENT = re.compile(r'(#+|//)(\s|$)|```\w*$')
REMARK = re.compile(r'\s+#\s+\D.*')
BULLET = re.compile(
    r'(?:([-*+\u2013\u2014])\s+(?:\[[ xX]\]\s+)?|([•◦‣▪●·])\s*|\(?[a-zA-Z]\)\s+)(.+)'
)
QUOTED = re.compile(r"""(?:\*\*|["'`“„«\u2018])(.+?)(?:\*\*|["'`”“»\u2019])""")
# A digit right after the sign continues the number, as in '1,000 yen', '1.5 V' and '1-2 people'.
NUMBER_FIRST = re.compile(
    r'[(\[]?(?P<number>\d{1,9})'
    r'(?:(?P<sign>[.):\],;|](?:[\s_]+|(?!\d))|\s+-\s+)|(?P<gap>\s+|[_-](?!\d)))(?P<words>.+)'
)
NUMBER_LAST = re.compile(
    r'(?P<words>.+?)(?:(?P<sign>(?<!\d)\s*[,;:|=]\s*)|(?P<gap>[\s_]+))(?P<number>\d{1,9})'
)
LONG_LIST = 5  # From this length on, consecutive numbers are taken for list numbering.


class Reading(NamedTuple):
    words: list[str]
    numbers: list[int]  # One for each name, or none if the list states none.


class AmbiguousMark(UserError):
    """A name may or may not include a list mark. The caller adds advice to the message."""

    def __init__(self, name: str, words: str) -> None:
        super().__init__(f'{name!r:.80} could be a whole name, or {words!r:.80} with a list mark')


def read_marks(names: Sequence[str], when_in_doubt: str = 'refuse') -> Reading:
    """Strip the list marks. `when_in_doubt` is 'refuse', 'keep' or 'strip'.

    With 'refuse', a mark that could be a part of its name raises `AmbiguousMark`.
    """
    words = [REMARK.sub('', visible(name).strip()) for name in names]
    words = _without_bullets(words, when_in_doubt)
    first = _without_numbers(words, NUMBER_FIRST, when_in_doubt)
    # CUB-200 numbers its lines twice: '1 001.Black_footed_Albatross'.
    second = _without_numbers(first.words, NUMBER_FIRST, 'keep')
    last = second if first.numbers else _without_numbers(second.words, NUMBER_LAST, when_in_doubt)
    quoted = [match[1] for word in last.words if (match := QUOTED.fullmatch(word))]
    return Reading(
        quoted if len(quoted) == len(names) else last.words, first.numbers or last.numbers
    )


def named(names: Sequence[str], words: Sequence[str]) -> list[str]:
    """The names as typed. A name that has a mark becomes a `Name` with its prompt words."""
    return [
        name if bare == name.strip() or not bare.strip(' _') else Name(name, [word])
        for name, bare, word in zip(names, words, prompt_words(words), strict=True)
    ]


def _without_bullets(words: list[str], when_in_doubt: str) -> list[str]:
    matches = [BULLET.fullmatch(word) for word in words]
    found = [match for match in matches if match]
    if not found or _are_one_name([match[3] for match in found]):
        return words
    if len(found) < len(words) or len({match.group(1, 2) for match in found}) > 1:
        if when_in_doubt == 'refuse':
            raise AmbiguousMark(found[0][0], found[0][3])
        if when_in_doubt == 'keep':
            return words
    return [match[3] if match else word for word, match in zip(words, matches, strict=True)]


def _without_numbers(words: list[str], pattern: re.Pattern[str], when_in_doubt: str) -> Reading:
    matches = [pattern.fullmatch(word) for word in words]
    found = [match for match in matches if match and any(map(str.isalpha, match['words']))]
    whole = len(found) == len(words)
    found = found if whole else [match for match in found if match['sign']]
    if len(found) < 2 or _are_one_name([match['words'] for match in found]):
        return Reading(words, [])
    numbers = [int(match['number']) for match in found]
    # Some numbers may be missing, as among COCO's 80 classes, which go up to 90.
    counted = len(set(numbers)) == len(numbers) and max(numbers) <= 1.2 * len(numbers)
    signed = pattern is NUMBER_FIRST and all(match['sign'] for match in found)
    padded = all(re.match(r'0\d', match['number']) for match in found)
    if not (counted or signed or padded):
        return Reading(words, [])
    if not (whole and (signed or padded or _count_is_sure(found))):
        if when_in_doubt == 'refuse':
            raise AmbiguousMark(found[0][0], found[0]['words'])
        if when_in_doubt == 'keep' or not whole:
            return Reading(words, [])
    stated = numbers if len(set(numbers)) == len(numbers) else []
    return Reading([match['words'].strip() for match in found], stated)


def _count_is_sure(found: list[re.Match[str]]) -> bool:
    """Whether the numbers are surely list numbering, and not amounts as in '0 defects'."""
    if all(match['sign'] for match in found):
        return True
    rests = [fold(match['words']).removesuffix('s') for match in found]
    # ImageNet has two cranes, so a long list may repeat a few names.
    if len(set(rests)) < 0.9 * len(rests) or any(r.startswith(('or ', 'and ')) for r in rests):
        return False
    # In '0_real' the underscore sets off a number, unless the names use it for spaces too.
    joined = all(m['gap'] in ('_', '-') and m['gap'] not in m['words'] for m in found)
    return len(found) >= LONG_LIST or (joined and any(int(m['number']) == 0 for m in found))


def _are_one_name(rests: list[str]) -> bool:
    """Whether only the marks tell the classes apart, as in '1 star' and '2 stars'."""
    return len(rests) > 1 and len({fold(rest).removesuffix('s') for rest in rests}) == 1
