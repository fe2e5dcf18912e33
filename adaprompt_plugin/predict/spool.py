"""A folder's features, kept for later passes. Those of a large folder go to a temporary file."""

import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from typing import IO

import numpy as np
import torch
from torch import Tensor

from ..streams.loader import Batch
from ..utils.errors import UserError

IN_MEMORY = 2**27  # Bytes.


class Spool:
    """Collects the features of some of `images` rows. Iterating gives the batches again."""

    def __init__(self, images: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)
        self._places, self._count = np.full(images, -1), 0
        self._batches: list[np.ndarray] = []
        self._blank = np.empty(0, np.float32)  # It has the shape and type of one row.
        self.seconds: Counter[str] = Counter()

    def __len__(self) -> int:
        return self._count

    def add(self, rows: np.ndarray, features: Tensor) -> None:
        values = features.cpu().numpy()
        size = len(self._places) * values[0].nbytes
        if not self._count and size > IN_MEMORY and size > _free_bytes():
            raise _no_room(size)
        try:
            self._file.seek(self._count * values[0].nbytes)
            self._file.write(values.tobytes())
            self._file.flush()
        except OSError as error:
            raise _no_room(size) from error
        self._places[rows] = self._count + np.arange(len(rows))
        self._count, self._blank = self._count + len(rows), np.empty_like(values[0])
        self._batches.append(rows)

    def among(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that were added."""
        return rows[self._places[rows] >= 0]

    def read(self, rows: np.ndarray) -> Tensor:
        values = np.empty((len(rows), *self._blank.shape), self._blank.dtype)
        places = self._places[rows]
        for at in places.argsort().tolist():
            self._file.seek(places[at] * self._blank.nbytes)
            self._file.readinto(values[at].data)
        return torch.from_numpy(values)

    def __iter__(self) -> Generator[Batch, None, None]:
        for rows in self._batches:
            yield Batch(samples=np.c_[np.zeros_like(rows), rows], features=self.read(rows))


def _free_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


def _no_room(size: int) -> UserError:
    return UserError(
        f'Cannot keep {size / 2**20:,.0f} MiB of features in {tempfile.gettempdir()}. '
        'Make room there, or set TMPDIR to another place.'
    )


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing writes again what a full disk has refused.
        file.close()
