"""Gives each unit of a worker a fresh backbone, without loading and checking the weights again."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

import torch

from ...backbones import Backbone
from ...config.defaults import plain
from ...registry import MODELS, build
from ...utils.files import digest


class BackboneCopies:
    """Keeps the last backbone as it was before any method used it.

    A method may change weights, layers, hooks or attributes, and no check would notice all of
    that. The copy is in a temporary file, so it does not count towards a run's peak memory.
    """

    def __init__(self) -> None:
        self._key: str | None = None
        self._file: IO[bytes] | None = None

    def fresh(self, cfg: Mapping[str, Any]) -> Backbone:
        key = digest(plain(cfg))
        if self._file and key == self._key:
            self._file.seek(0)
            return torch.load(self._file, weights_only=False)  # This process wrote it.
        self._forget()
        backbone = build(MODELS, cfg)
        try:
            self._key, self._file = key, tempfile.TemporaryFile()  # noqa: SIM115
            torch.save(backbone, self._file)
            self._file.flush()
        except Exception:  # The disk is full, or a user's backbone cannot be pickled.
            self._forget()
        return backbone

    def _forget(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()
