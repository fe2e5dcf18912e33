"""Image features kept on disk, so that a second run skips decoding and encoding.

They are in `<cache>/features/v3-<encoder>/<partition>/`, keyed by the image's content. A partition
holds one domain, so that a run reads the index of only the domains that it uses.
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

Address = tuple[str, bytes]  # A partition, and the key of an image in it.


def cache_bytes() -> int:
    files = [*features_dir().rglob('*.features'), *features_dir().glob('*.tower')]
    return sum(path.stat().st_size for path in files)


def clear_cache() -> None:
    """Delete the cache. This is safe while jobs run, since they encode whatever is missing."""
    if features_dir().exists():
        shutil.rmtree(features_dir())


def image_key(fingerprint: str, *reading: object) -> bytes:
    """The cache key of an image. `reading` holds the settings that affect its decoding."""
    return hashlib.sha256(repr((fingerprint, reading, DECODING)).encode()).digest()[:16]


class FeatureCache:
    """The features of one encoder."""

    def __init__(self, root: Path, encoder: str, dim: int) -> None:
        self.folder, self.dim = root / f'v{FORMAT}-{encoder}', dim
        self._partitions: dict[str, Shards] = {}
        self._pending: dict[str, list[tuple[bytes, np.ndarray]]] = {}
        self._flushed_at = time.monotonic()
        self.writable = True
        for earlier in range(1, FORMAT):  # Nothing reads these any more.
            for folder in root.glob(f'v{earlier}-{"[0-9a-f]" * 16}'):
                shutil.rmtree(folder, ignore_errors=True)

    def get(self, partition: str, key: bytes) -> np.ndarray | None:
        """The cached feature, or None if it is missing or damaged."""
        return next(self._shards(partition).find(key), None)

    def add(self, addresses: Sequence[Address | None], features: np.ndarray) -> None:
        for address, feature in zip(addresses, features, strict=True):
            if address and self.writable and np.isfinite(feature).all():
                partition, key = address
                self._pending.setdefault(partition, []).append((key, feature))
        overdue = time.monotonic() - self._flushed_at > FLUSH_SECONDS
        if overdue or sum(map(len, self._pending.values())) >= FLUSH_IMAGES:
            self.flush()

    def flush(self) -> None:
        pending, self._pending, self._flushed_at = self._pending, {}, time.monotonic()
        try:
            for partition, entries in pending.items():
                self._shards(partition).write(entries)
        except UserError as error:
            self.writable = False
            warn(f'Going on without caching features. {error}')

    def _shards(self, partition: str) -> Shards:
        if partition not in self._partitions:
            folder = self.folder / digest(partition)
            self._partitions[partition] = Shards(folder, '.features', ('<f4', self.dim))
        return self._partitions[partition]
