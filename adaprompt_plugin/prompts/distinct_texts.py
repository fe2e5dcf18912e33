"""Refusing classes whose texts the model would truncate, or could not tell apart."""

import re
from collections.abc import Sequence

from more_itertools import chunked

from ..backbones.text.tower import TextTower
from ..classes.names import Name, name_key
from ..utils.errors import UserError, abridge
from ..utils.log import warn

# Each stands for two classes in one of the published lists of ImageNet's names.
IMAGENET_HOMONYMS = {'crane', 'cardigan', 'maillot', 'missile', 'sunglasses'}
OPAQUE = re.compile(r'n\d{8}|/m/\w+|\S+\.(jpe?g|png|txt|csv|json)', re.IGNORECASE)
TEXTS = 1024  # The number of texts that are tokenized at once.

Tokens = tuple[int, ...]
Wordings = Sequence[Sequence[str]]  # For each class, the words or sentences that stand for it.


def filled(template: str, words: str) -> str:
    return template.replace('{}', words).replace('_', ' ')


def require_fit(tower: TextTower, templates: Sequence[str], words: Sequence[str]) -> None:
    for template in templates:
        for index in tower.overflows([filled(template, word) for word in words]).nonzero()[:1]:
            name = words[int(index)]
            if len(name) < len(template) and not tower.overflows([name]).any():
                raise UserError(
                    f'The template {template!r:.80} is too long for the text tower, with the '
                    f'class name {name!r}. Shorten it.'
                )
            raise UserError(f'The class name {name!r} is too long for the text tower. Shorten it.')


def require_distinct(tower: TextTower, names: Sequence[str], by_class: Wordings) -> list[str]:
    """Refuse indistinguishable classes, except published or saved pairs, which are returned.

    Classes may share a phrase that was typed alike, as long as their other phrases differ.
    """
    tokens = _tokens(tower, [[''], *by_class])
    spellings: dict[Tokens, tuple[int, str]] = {}
    for row, own in enumerate(by_class):
        for word in own:
            if not _is_fixed(names[row]) and (tokens[word] == tokens[''] or OPAQUE.fullmatch(word)):
                raise UserError(f'The model can read no word in {word!r}. Say what is shown.')
            first, other = spellings.setdefault(tokens[word], (row, word))
            differ = first != row and name_key(other) != name_key(word)
            if differ and not _may_be_equal(names, first, row):
                raise _alike(other, word)
    return _duplicates(names, by_class, tokens)


def check_distinct(tower: TextTower, names: Sequence[str], by_class: Wordings) -> None:
    _announce(require_distinct(tower, names, by_class))


def check_duplicates(tower: TextTower, names: Sequence[str], by_class: Wordings) -> None:
    """Check whole sentences. Classes may share some of them, but not all."""
    _announce(_duplicates(names, by_class, _tokens(tower, by_class)))


def _duplicates(names: Sequence[str], by_class: Wordings, tokens: dict[str, Tokens]) -> list[str]:
    """Refuses classes whose texts are all the same, to the tokenizer or to a person."""
    seen: dict[frozenset[object], int] = {}
    pairs = []
    for row, own in enumerate(by_class):
        keys = frozenset(map(tokens.get, own)), frozenset(map(name_key, own))
        if (first := min(seen.setdefault(key, row) for key in keys)) == row:
            continue
        if not _may_be_equal(names, first, row):
            raise _alike(names[first], names[row])
        pairs.append(f'{names[first]!r} and {names[row]!r}')
    return pairs


def _announce(pairs: list[str]) -> None:
    if pairs:
        warn(f'These published or saved classes get the same prompt: {abridge(pairs)}.')


def _tokens(tower: TextTower, by_class: Wordings) -> dict[str, Tokens]:
    tokens: dict[str, Tokens] = {}
    for words in chunked(dict.fromkeys(word for own in by_class for word in own), TEXTS):
        rows = tower.tokenize([filled('{}', word) for word in words]).tolist()
        tokens.update(zip(words, map(tuple, rows), strict=True))
    return tokens


def _is_fixed(name: str) -> bool:
    return isinstance(name, Name) and name.fixed


def _may_be_equal(names: Sequence[str], first: int, second: int) -> bool:
    imagenet = name_key(names[first]) in IMAGENET_HOMONYMS
    return imagenet or (_is_fixed(names[first]) and _is_fixed(names[second]))


def _alike(first: str, second: str) -> UserError:
    return UserError(
        f'The model cannot tell {first!r:.80} from {second!r:.80}: it reads the same words in '
        'both. Remove one, or spell out in words how they differ.'
    )
