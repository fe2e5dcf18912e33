"""The words that stand for a class's name in a prompt. Labels stay as they were typed."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Self

from open_clip.zero_shot_metadata import IMAGENET_CLASSNAMES
from timm.data import ImageNetInfo

from ..utils.errors import abridge
from ..utils.log import warn
from ..utils.text_files import fold, visible

WORDNET_ID = re.compile(r'(n\d{8})(?:[\s_:,;-]+(?:\d+\s+)?([^,]*).*)?', re.IGNORECASE)
CODE = re.compile(r'(class|label|category|cluster|id)?[ -]?\d+')
SPLIT = re.compile(
    r'(seg )?(train(ing)?|val(id(ation)?)?|dev|eval(uation)?|test(ing)?|pred)'
    r'([ -]?(set|data|images|split|\d+))?'
)


class Name(str):
    """A class name that carries its prompt words, and whether the user can change it.

    Args:
        words: The words to use in prompts, such as 'cat' for the line '1. cat' of a file.
        fixed: Whether the user cannot reword it, since a benchmark or a saved state has it.
    """

    words: list[str]
    fixed: bool

    def __new__(cls, name: str, words: Sequence[str] = (), fixed: bool = False) -> Self:
        self = super().__new__(cls, name)
        self.words, self.fixed = list(words), fixed
        return self


def prompt_words(names: Sequence[str]) -> list[str]:
    """Each name as it was typed, without invisible characters. A WordNet id becomes words."""
    words = without_ids([visible(name).strip() for name in names])
    # The tokenizer deals with spacing and Unicode forms by itself.
    return [
        word if word.strip(' _') and word != name.strip() else str(name)
        for name, word in zip(names, words, strict=True)
    ]


def name_key(name: str) -> str:
    """A key that is equal for variants of one name, such as 'Sea-lion.' and 'sea_lion'."""
    key = re.sub(r'(?<=[^\W\d])-(?=[^\W\d])', ' ', fold(visible(name)))
    return key.rstrip(' .\u3002') or key


def is_split(name: str) -> bool:
    """Whether `name` is a usual name for a split of a data set, such as 'train'."""
    return bool(SPLIT.fullmatch(fold(name)))


def warn_of_names(pairs: Sequence[tuple[str, str]]) -> None:
    """Given (name, prompt words) pairs, warn of reworded names and of uninformative ones."""
    if reworded := [f'{name!r} as {word!r}' for name, word in pairs if name != word]:
        warn(f'The prompts read {abridge(reworded, 3)}. The labels stay as they were typed.')
    # Neither kind is refused: digits are real classes, and taught labels work under any name.
    if codes := [repr(name) for name, word in pairs if _is_code(fold(word))]:
        warn(
            f'CLIP knows a class only by its name, and these are no words: {abridge(codes, 3)}. '
            'Say what is shown, or teach some labels.'
        )
    if foreign := [repr(name) for name, word in pairs if _is_foreign(fold(word))]:
        warn(
            f'Unless the backbone is multilingual, it cannot read {abridge(foreign, 3)}. '
            'Give English names or phrases.'
        )


def _is_code(word: str) -> bool:
    wordless = not any(unicodedata.category(c).startswith(('L', 'N', 'So')) for c in word)
    return wordless or bool(CODE.fullmatch(word))


def _is_foreign(word: str) -> bool:
    return any(c.isalpha() and not unicodedata.name(c, '').startswith('LATIN') for c in word)


def without_ids(words: list[str]) -> list[str]:
    """Replace WordNet ids by words: 'n01440764 tench, Tinca tinca' becomes 'tench'.

    If the line has no lemma, or shares it with another line, the id is looked up.
    """
    matches = [WORDNET_ID.fullmatch(word) for word in words]
    uses = Counter(fold(match[2]) for match in matches if match and match[2])

    def name(match: re.Match[str]) -> str:
        if match[2] and uses[fold(match[2])] == 1:
            return match[2]
        return _wordnet_names().get(match[1].lower(), match[2] or match[0])

    return [name(match) if match else word for word, match in zip(words, matches, strict=True)]


@cache
def _wordnet_names() -> dict[str, str]:
    """Map each WordNet id to CLIP's ImageNet name if that is unique, or to its first lemma."""
    info = ImageNetInfo('imagenet-22k')
    lemmas = info.label_name_to_description
    names = {wnid: lemmas(wnid).split(',')[0] for wnid in info.label_names()}
    curated = zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True)
    return names | {wnid: name for wnid, name in curated if IMAGENET_CLASSNAMES.count(name) == 1}
