"""What an archive or a video holds. Each is gone through once, and the cache keeps the result."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...utils.errors import UserError
from ...utils.files import features_dir, write_bytes
from ...utils.image_names import real
from .blobs import Blob, stamp_of

FORMAT = 1
MOST_HELD = 100_000


@dataclass
class Index:
    arrays: dict[str, np.ndarray]
    problem: str = ''  # Why the arrays hold only a part of the file, or nothing.
    saved: bool = False


_held: dict[tuple[str, str], Index] = {}


def index_of(blob: Blob, build: Callable[[Blob], Index]) -> Index:
    if not (index := _held.get(key := (blob.name, blob.stamp))):
        if len(_held) >= MOST_HELD:
            _held.clear()
        index = _held[key] = _load(blob) or build(blob)
    return index


def save_index(blob: Blob) -> None:
    """An index with a problem is not saved, since a failed request may be all that is wrong."""
    index = _held.get((blob.name, blob.stamp))
    if index and not index.problem and not (index.saved and _path(blob).exists()):
        np.savez(data := io.BytesIO(), **index.arrays)  # type: ignore[arg-type]
        with suppress(UserError):  # The feature cache will fail too, and will warn.
            write_bytes(_path(blob), data.getvalue())
        index.saved = True


def forget_indexes(only_failed: bool = False) -> None:
    for key, index in list(_held.items()):
        if index.problem or not only_failed:
            _held.pop(key, None)


def _load(blob: Blob) -> Index | None:
    # A damaged file fails its checksum, with an error that depends on where the damage is.
    with suppress(Exception), _path(blob).open('rb') as file, np.load(file) as arrays:
        return Index(dict(arrays), saved=True)
    return None


def _path(blob: Blob) -> Path:
    return features_dir() / f'indexes-{FORMAT}' / f'{stamp_of(real(blob.name), blob.stamp)}.npz'
