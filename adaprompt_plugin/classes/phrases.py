"""Classes that several phrases describe. Such a class's text feature is the mean of theirs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.errors import UserError
from .names import Name, prompt_words, warn_of_names

#: A list of names, or a dict from each name to its phrases. A class without any uses its name.
Classes = Sequence[str] | Mapping[str, Any]
Phrases = dict[str, list[str]]

ARTICLE = re.compile(r'^(an?|the)\s+', re.IGNORECASE)
LETTER = re.compile(r'([b-hB-H])\s')


def phrases_of(classes: Classes) -> Phrases:
    """The phrases of each class that has any."""
    described = {}
    for name, given in classes.items() if isinstance(classes, Mapping) else ():
        phrases = [given] if isinstance(given, str) else [] if given is None else given
        listed = isinstance(phrases, list | tuple)
        if not listed or not all(isinstance(p, str) and p.strip(' _') for p in phrases):
            raise UserError(f'Describe {name!r} by a list of phrases, not by {given!r:.80}.')
        if phrases:
            described[str(name)] = list(dict.fromkeys(str(phrase).strip() for phrase in phrases))
    return described


def described(names: Sequence[str], phrases: Phrases) -> Classes:
    return {name: phrases.get(name) for name in names} if phrases else list(names)


def wordings(classes: Classes) -> list[list[str]]:
    """For each class, the texts that can fill a template's {}."""
    names, phrases = list(classes), phrases_of(classes)
    # Beside 'B grade apple', the first word of 'A grade apple' is a letter and no article.
    texts = (text for name in names for text in phrases.get(name, [name]))
    letters = (match[1] for match in map(LETTER.match, texts) if match)
    lettered = tuple({'A ' if letter.isupper() else 'a ' for letter in letters})

    def bare(phrase: str) -> str:
        """Drop a leading article, or a template would read 'a photo of a a tin can'."""
        return phrase if phrase.startswith(lettered) else ARTICLE.sub('', phrase)

    return [
        (isinstance(name, Name) and name.words) or list(map(bare, phrases.get(name, ()))) or [word]
        for name, word in zip(names, prompt_words(names), strict=True)
    ]


def with_saved_words(names: Sequence[str], saved: Mapping[str, Any]) -> list[str]:
    """The classes of a saved state keep the words that it was adapted to."""
    by_name = dict(zip(saved['classes'], saved['words'], strict=True))
    return [Name(name, by_name[name], fixed=True) if name in by_name else name for name in names]


def warn_of_classes(classes: Classes) -> None:
    phrases, pairs = phrases_of(classes), zip(classes, wordings(classes), strict=True)
    warn_of_names([(str(name), words[0]) for name, words in pairs if name not in phrases])


def class_features(features: Tensor, counts: Sequence[int]) -> Tensor:
    """Average each class's `counts` consecutive texts into unit features (..., classes, dim)."""
    if len(counts) == features.shape[-2]:
        return features
    means = [part.mean(dim=-2) for part in features.split(list(counts), dim=-2)]
    return F.normalize(torch.stack(means, dim=-2), dim=-1)
