"""Image features kept on disk, so that a second run skips decoding and encoding.

`<cache>/features/<encoder>/<shelf>/<random>.features` are flat arrays of (key, feature, CRC).
A file appears whole and never changes, so any number of jobs may share the store without a lock.
"""

import hashlib
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from ..files import digest, store_root, write_bytes
from ..log import warn

FORMAT = 2
DECODING = 2  # Raise it when some picture is read as other pixels than before.
FLUSH_IMAGES, FLUSH_SECONDS = 4096, 60
NO_KEYS = np.empty(0, 'S16')

Place = tuple[str, bytes]  # A shelf, and an image's key.


def store_bytes() -> int:
    files = [*store_root().rglob('*.features'), *store_root().glob('*.tower')]
    return sum(path.stat().st_size for path in files)


def clear_store() -> None:
    """Safe while jobs run: they encode what they no longer find."""
    if store_root().exists():
        shutil.rmtree(store_root())


def image_key(source: str | np.ndarray, upright: bool) -> bytes:
    """An array goes by its pixels. A file's ctime changes even when its mtime is put back."""
    if isinstance(source, np.ndarray):
        identity = repr((source.shape, source.dtype)).encode() + source.tobytes()
        identity += b'' if source.dtype == np.uint8 else bytes([DECODING])
    else:
        stat = os.stat(source)
        facts = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        identity = repr((os.path.abspath(source), facts, upright, DECODING)).encode()
    return hashlib.sha256(identity).digest()[:16]


class FeatureStore:
    """The features of one encoder. A shelf's index is read once, when it is first needed."""

    def __init__(self, root: Path, encoder: str, dim: int) -> None:
        fields = [('key', 'S16'), ('feature', '<f4', dim)]
        self.folder, self.record = (
            root / f'v{FORMAT}-{encoder}',
            np.dtype([*fields, ('crc', '<u4')]),
        )
        self._layouts = {self.folder: self.record, root / f'v1-{encoder}': np.dtype(fields)}
        self._indexes: dict[str, list[Index]] = {}
        self._pending: dict[str, list[tuple[bytes, np.ndarray, int]]] = {}
        self._flushed_at = time.monotonic()
        self._writable = True

    def get(self, shelf: str, key: bytes) -> np.ndarray | None:
        """None also for a damaged feature, which is then made again."""
        if shelf not in self._indexes:
            layouts = self._layouts.items()
            self._indexes[shelf] = [Index(path / digest(shelf), record) for path, record in layouts]
        found = (record for index in self._indexes[shelf] for record in index.find(key))
        return next((record['feature'] for record in found if _is_whole(key, record)), None)

    def add(self, places: Sequence[Place | None], features: np.ndarray) -> None:
        for place, feature in zip(places, features, strict=True):
            if place and self._writable and np.isfinite(feature).all():
                shelf, key = place
                self._pending.setdefault(shelf, []).append((key, feature, _crc(key, feature)))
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


def _crc(key: bytes, feature: np.ndarray) -> int:
    return zlib.crc32(key + feature.astype('<f4').tobytes())


def _is_whole(key: bytes, record: Any) -> bool:
    if 'crc' in record.dtype.names:
        return _crc(key, record['feature']) == record['crc']
    return bool(np.isfinite(record['feature']).all())  # Format 1 has no checksum.


class Index:
    """Where each key lies among a shelf's files, in arrays of 24 bytes an image."""

    def __init__(self, folder: Path, record: np.dtype) -> None:
        self.record, self.paths = record, sorted(folder.glob('*.features'))
        keys = [self._read(path)['key'].copy() for path in self.paths]
        self.starts, joined = np.cumsum([0, *map(len, keys)]), np.concatenate([NO_KEYS, *keys])
        self.order = joined.argsort()
        self.keys = joined[self.order]

    def find(self, key: bytes) -> Iterator[np.ndarray]:
        for place in self.order[self.keys.searchsorted(key) : self.keys.searchsorted(key, 'right')]:
            file = self.starts.searchsorted(place, 'right') - 1
            yield from self._read(self.paths[file], 1, place - self.starts[file])

    def _read(self, path: Path, count: int = -1, first: int = 0) -> np.ndarray:
        try:
            return np.fromfile(path, self.record, count, offset=first * self.record.itemsize)
        except OSError:  # The store was cleared meanwhile.
            return np.empty(0, self.record)
