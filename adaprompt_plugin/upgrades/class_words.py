"""The words of the classes in a saved state that does not record them.

Such a state was adapted to the words that these rules gave, so the rules must never change.
"""

import re
from collections.abc import Mapping, Sequence

from ..classes.names import without_ids
from ..utils.text_files import fold, visible

COMMENT = re.compile(r'#+(\s|$)|#[^\W\d]|//')
BULLET = re.compile(r'^([-*+>\u2013\u2014]\s+(\[[ xX]\]\s+)?|[•◦‣▪●·]\s*|\(?[a-zA-Z]\)\s+)')
REMARK = re.compile(r'\s+(#|//)\s+\D.*')
QUOTED = re.compile(r"""[\[{]?(\*\*|["'`“„«\u2018])(.+?)(\*\*|["'`”“»\u2019])[\]}]?,?""")
NUMBER_FIRST = re.compile(
    r'[(\[]?(?P<number>\d{1,9})(?P<gap>[.):\]][\s_]+|[.):\]](?!\d)|[\s_,;|-]+)(?P<words>.+)'
)
NUMBER_LAST = re.compile(r'(?P<words>.+?)(?P<gap>[\s_,;:|=]+)(?P<number>\d{1,9})')
ARTICLE = re.compile(r'^(an?|the)\s+', re.IGNORECASE)


def former_wordings(names: Sequence[str], phrases: Mapping[str, list[str]]) -> list[list[str]]:
    words = [BULLET.sub('', REMARK.sub('', visible(name).strip())) for name in names]
    words = _without_numbering(_without_numbering(words, NUMBER_FIRST), NUMBER_LAST)
    words = without_ids([match[2] if (match := QUOTED.fullmatch(w)) else w for w in words])
    return [
        [ARTICLE.sub('', phrase) for phrase in phrases.get(name, ())]
        or [word if word.strip(' _') and word != name.strip() else name]
        for name, word in zip(names, words, strict=True)
    ]


def _without_numbering(words: list[str], pattern: re.Pattern[str]) -> list[str]:
    matches = {
        row: pattern.fullmatch(word) for row, word in enumerate(words) if not COMMENT.match(word)
    }
    found = {row: match for row, match in matches.items() if match}
    numbers = sorted({int(match['number']) for match in found.values()})
    # What remains must name the classes, which it does not in '1 star', '2 stars'.
    rests = {fold(match['words']).removesuffix('s') for match in found.values()}
    if not 2 <= len(numbers) == len(matches) or len(rests) < max(2, 0.9 * len(matches)):
        return words
    counted = numbers == list(range(numbers[0], numbers[-1] + 1))
    numbered = counted and numbers[0] == 0
    if pattern is NUMBER_FIRST:
        marked = all(match['gap'][0] in '.):],;|\t' for match in found.values())
        padded = any(re.match(r'0\d', match['number']) for match in found.values())
        numbered |= marked or padded or (counted and numbers[0] == 1 and len(numbers) > 2)
    if not numbered or not all(any(map(str.isalpha, rest)) for rest in rests):
        return words
    return [found[row]['words'].strip() if row in found else word for row, word in enumerate(words)]
