"""Image features kept on disk, so that a second run skips decoding and encoding.

`<cache>/features/<encoder>/<shelf>/<random>.features` are flat arrays of (key, feature). A file
appears whole and never changes, so any number of jobs may share the store without a lock.
"""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import UserError
from ..files import cache_dir, digest, write_bytes
from ..log import warn

FORMAT = 1
FLUSH_IMAGES, FLUSH_SECONDS = 4096, 60


def store_root() -> Path:
    return cache_dir() / 'features'


def store_bytes() -> int:
    return sum(path.stat().st_size for path in store_root().rglob('*.features'))


def clear_store() -> None:
    """Safe while jobs run: they encode what they no longer find."""
    if store_root().exists():
        shutil.rmtree(store_root())


def image_key(source: str | np.ndarray, upright: bool) -> bytes:
    """An array goes by its pixels. A file's ctime changes even when its mtime is put back."""
    if isinstance(source, np.ndarray):
        identity = repr((source.shape, source.dtype)).encode() + source.tobytes()
    else:
        stat = os.stat(source)
        facts = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        identity = repr((os.path.abspath(source), facts, upright)).encode()
    return hashlib.sha256(identity).digest()[:16]


class FeatureStore:
    """The features of one encoder. Shelves only keep the index of each lookup small."""

    def __init__(self, root: Path, encoder: str, dim: int) -> None:
        self.folder = root / f'v{FORMAT}-{encoder}'
        self.record = np.dtype([('key', 'V16'), ('feature', '<f4', dim)])
        self._indexes: dict[str, dict[bytes, tuple[str, int]]] = {}
        self._pending: dict[str, list[tuple[bytes, np.ndarray]]] = {}
        self._flushed_at = time.monotonic()
        self._writable = True

    def get(self, shelf: str, key: bytes) -> np.ndarray | None:
        if not (place := self._index(shelf).get(key)):
            return None
        path, row = place
        try:
            with open(path, 'rb', buffering=0) as file:
                file.seek(row * self.record.itemsize)
                return np.frombuffer(file.read(self.record.itemsize), self.record)['feature'][0]
        except FileNotFoundError:  # The store was cleared meanwhile.
            return None

    def add(self, places: Sequence[tuple[str, bytes]], features: np.ndarray) -> None:
        for (shelf, key), feature in zip(places, features, strict=True):
            if self._writable and np.isfinite(feature).all():
                self._pending.setdefault(shelf, []).append((key, feature))
        overdue = time.monotonic() - self._flushed_at > FLUSH_SECONDS
        if overdue or sum(map(len, self._pending.values())) >= FLUSH_IMAGES:
            self.flush()

    def flush(self) -> None:
        pending, self._pending, self._flushed_at = self._pending, {}, time.monotonic()
        try:
            for shelf, rows in pending.items():
                path = self.folder / digest(shelf) / f'{uuid.uuid4().hex}.features'
                write_bytes(path, np.array(rows, self.record).tobytes())
        except UserError as error:
            self._writable = False
            warn(f'Going on without storing features. {error}')

    def keep_indexes(self, shelves: set[str]) -> None:
        """Drop the others from memory. They are read anew when next needed."""
        self._indexes = {shelf: self._indexes[shelf] for shelf in shelves & self._indexes.keys()}

    def _index(self, shelf: str) -> dict[bytes, tuple[str, int]]:
        if shelf not in self._indexes:
            index = self._indexes[shelf] = {}
            for path in map(str, sorted((self.folder / digest(shelf)).glob('*.features'))):
                try:
                    keys = np.fromfile(path, self.record)['key'].tolist()
                except OSError:
                    continue
                index.update((key, (path, row)) for row, key in enumerate(keys))
        return self._indexes[shelf]
