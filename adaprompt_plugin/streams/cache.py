"""Image features kept on disk, so that a second run skips decoding and encoding.

They lie in `<cache>/features/v3-<encoder>/<shelf>/`, under a key made from the image's content.
"""

import hashlib
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..images.decoding import DECODING
from ..utils.errors import UserError
from ..utils.files import digest, features_dir
from ..utils.log import warn
from ..utils.shards import Shards

FORMAT = 3
FLUSH_IMAGES, FLUSH_SECONDS = 4096, 60

Place = tuple[str, bytes]  # A shelf, and an image's key.


def cache_bytes() -> int:
    files = [*features_dir().rglob('*.features'), *features_dir().glob('*.tower')]
    return sum(path.stat().st_size for path in files)


def clear_cache() -> None:
    """Safe while jobs run: they encode what they no longer find."""
    if features_dir().exists():
        shutil.rmtree(features_dir())


def image_key(fingerprint: str, *reading: object) -> bytes:
    """`reading` is whatever else decides the pixels that a file is read as."""
    return hashlib.sha256(repr((fingerprint, reading, DECODING)).encode()).digest()[:16]


class FeatureCache:
    """The features of one encoder."""

    def __init__(self, root: Path, encoder: str, dim: int) -> None:
        self.folder, self.dim = root / f'v{FORMAT}-{encoder}', dim
        self._shelves: dict[str, Shards] = {}
        self._pending: dict[str, list[tuple[bytes, np.ndarray]]] = {}
        self._flushed_at = time.monotonic()
        self._writable = True
        for earlier in range(1, FORMAT):  # Nothing reads these any more.
            for folder in root.glob(f'v{earlier}-{"[0-9a-f]" * 16}'):
                shutil.rmtree(folder, ignore_errors=True)

    def get(self, shelf: str, key: bytes) -> np.ndarray | None:
        """None also for a damaged feature, which is then made again."""
        return next(self._shards(shelf).find(key), None)

    def add(self, places: Sequence[Place | None], features: np.ndarray) -> None:
        for place, feature in zip(places, features, strict=True):
            if place and self._writable and np.isfinite(feature).all():
                shelf, key = place
                self._pending.setdefault(shelf, []).append((key, feature))
        overdue = time.monotonic() - self._flushed_at > FLUSH_SECONDS
        if overdue or sum(map(len, self._pending.values())) >= FLUSH_IMAGES:
            self.flush()

    def flush(self) -> None:
        pending, self._pending, self._flushed_at = self._pending, {}, time.monotonic()
        try:
            for shelf, entries in pending.items():
                self._shards(shelf).write(entries)
        except UserError as error:
            self._writable = False
            warn(f'Going on without storing features. {error}')

    def _shards(self, shelf: str) -> Shards:
        if shelf not in self._shelves:
            folder = self.folder / digest(shelf)
            self._shelves[shelf] = Shards(folder, '.features', ('<f4', self.dim))
        return self._shelves[shelf]
