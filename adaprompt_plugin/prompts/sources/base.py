"""The interface between a file of prompts and `PromptEnsemble`."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ...backbones.text.tower import TextTower
from ...classes.phrases import Classes
from ...utils.errors import UserError
from ...utils.files import PathLike, file_digest


class Texts(NamedTuple):
    tokens: Tensor  # (texts, length)
    slots: Tensor  # Likewise: each token's row of the context, or FIXED.
    counts: list[int]  # How many texts in turn each class has.


class PromptFile(ABC):
    #: A single placeholder template, which stands for the file in records and messages.
    templates: list[str]

    def __init__(self, key: str, path: PathLike, **options: str) -> None:
        if not isinstance(path, str | os.PathLike) or not Path(path).expanduser().is_file():
            raise UserError(f'There is no file of prompts {path}. Give one with --prompts.')
        self.path = Path(path).expanduser()
        #: `source` reopens the file from any folder. `identity` identifies it by its content.
        self.source = {key: str(self.path.absolute()), **options}
        self.identity = {key: f'sha256:{file_digest(self.path)}', **options}

    @abstractmethod
    def context(self, tower: TextTower) -> Tensor:
        """The embeddings that a method may tune: (rows, width)."""

    @abstractmethod
    def texts(self, tower: TextTower, classes: Classes) -> Texts: ...
