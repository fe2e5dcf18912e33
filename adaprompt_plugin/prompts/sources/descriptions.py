"""Whole sentences for each class, in the format of CuPL (Pratt et al., ICCV 2023)."""

import difflib
import re
from pathlib import Path

import torch
from more_itertools import map_reduce
from torch import Tensor

from ...backbones.text.packing import FIXED
from ...backbones.text.tower import TextTower
from ...classes.phrases import Classes, phrases_of, wordings
from ...utils.errors import UserError, abridge
from ...utils.files import PathLike
from ...utils.log import warn
from ...utils.text_files import fold, read_descriptions, visible
from ..distinct_texts import check_duplicates
from .base import PromptFile, Texts

EXAMPLE = 'Write it as {"cat": ["A cat has whiskers.", ...], ...}'


class Descriptions(PromptFile):
    """A class's text feature is the mean over its sentences, which get no template."""

    def __init__(self, descriptions: PathLike) -> None:
        super().__init__('descriptions', descriptions)
        self.templates = ['<descriptions of {}>']
        self.sentences = _read(self.path)
        self._spellings = map_reduce(self.sentences, _key)

    def context(self, tower: TextTower) -> Tensor:
        return tower.locate('')[1]

    def texts(self, tower: TextTower, classes: Classes) -> Texts:
        if phrases_of(classes):
            raise UserError(f'The classes have phrases, and {self.path} describes them. Give one.')
        names = list(classes)
        # One sentence of CuPL's own UCF101 file has a {} that was never filled in.
        found = [
            [
                sentence.replace('{}', words.replace('_', ' '))
                for sentence in self._find(name, words)
            ]
            for name, (words, *_) in zip(names, wordings(names), strict=True)
        ]
        if missing := [name for name, own in zip(names, found, strict=True) if not own]:
            near = difflib.get_close_matches(missing[0], self.sentences.keys() - set(names), n=1)
            advice = f'Is {near[0]!r} meant? Rename it' if near else 'Add some'
            lacking = abridge(map(repr, missing), 3)
            raise UserError(f'{self.path} has no descriptions of {lacking}. {advice}.')
        texts = [sentence for own in found for sentence in own]
        cut = int(tower.overflows(texts).sum())
        if 2 * cut > len(texts):
            raise UserError(
                f'Most sentences in {self.path} are too long for the text tower. Shorten them, or '
                'choose a backbone that reads longer texts.'
            )
        if cut:  # Published files have a few long sentences, whose start still describes the class.
            warn(f'{cut} of the sentences in {self.path} are cut, to fit the text tower.')
        check_duplicates(tower, names, found)
        tokens = tower.tokenize(texts)
        return Texts(tokens, torch.full_like(tokens, FIXED), list(map(len, found)))

    def _find(self, name: str, words: str) -> list[str]:
        if name in self.sentences:
            return self.sentences[name]
        spellings = self._spellings.get(_key(name)) or self._spellings.get(_key(words), [])
        if len(spellings) > 1:
            either = ' or '.join(map(repr, spellings))
            raise UserError(f'In {self.path}, {name!r} could be {either}. Keep one of them.')
        return self.sentences[spellings[0]] if spellings else []


def _key(name: str) -> str:
    """A key that ignores case, separators, and whether a car's year is first or last."""
    # The hyphen of 'grade A-' or '-5' is a sign, and stays.
    year_last = re.sub(r'^(\d{4}) (.+)', r'\2 \1', fold(visible(name)))
    return re.sub(r' |(?<=\w)-(?=\w)', '', year_last.replace(' - ', ' '))


def _read(path: Path) -> dict[str, list[str]]:
    given = read_descriptions(path, 'sentences', EXAMPLE)
    if not isinstance(given, dict):
        raise UserError(f'{path} describes no classes. {EXAMPLE}.')
    for name, own in given.items():
        if not isinstance(own, list) or not all(isinstance(text, str) for text in own):
            raise UserError(f'{path} has no list of sentences for {name!r}. {EXAMPLE}.')
    return {name: [text for text in own if text.strip()] for name, own in given.items()}
