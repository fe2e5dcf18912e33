"""Fixed-size records on disk, looked up by a 16-byte key.

A shard is a file with the keys of its records, and then each record with a CRC. It appears whole
and never changes, so any number of jobs may share a folder of shards without a lock.
"""

import uuid
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .drafts import clear_drafts
from .files import write_bytes

KEY = np.dtype('S16')


class Shards:
    """The files in `folder` with this `suffix`. Their keys are read once, when first needed."""

    def __init__(self, folder: Path, suffix: str, value: Any) -> None:
        self.folder, self.suffix = folder, suffix
        self.record = np.dtype([('value', value), ('crc', '<u4')])

    def find(self, key: bytes) -> Iterator[Any]:
        """Every undamaged value that was written under `key`."""
        paths, starts, order, keys = self._index
        for place in order[keys.searchsorted(key) : keys.searchsorted(key, 'right')]:
            file = starts.searchsorted(place, 'right') - 1
            count, row = starts[file + 1] - starts[file], place - starts[file]
            offset = count * KEY.itemsize + row * self.record.itemsize
            for record in _read(paths[file], self.record, 1, offset):
                if zlib.crc32(key + record['value'].tobytes()) == record['crc']:
                    yield record['value']

    def write(self, entries: Sequence[tuple[bytes, Any]]) -> None:
        records = np.array([(value, 0) for _, value in entries], self.record)
        keys = [key for key, _ in entries]
        pairs = zip(keys, records['value'], strict=True)
        records['crc'] = [zlib.crc32(key + value.tobytes()) for key, value in pairs]
        path = self.folder / f'{uuid.uuid4().hex}{self.suffix}'
        write_bytes(path, b''.join(keys) + records.tobytes())

    @cached_property
    def _index(self) -> tuple[list[Path], np.ndarray, np.ndarray, np.ndarray]:
        """The files, the number of keys before each file, the sort order, and the sorted keys."""
        clear_drafts(self.folder)
        paths = sorted(self.folder.glob(f'*{self.suffix}'))
        keys = list(map(self._keys, paths))
        joined = np.concatenate([np.empty(0, KEY), *keys])
        order = joined.argsort()
        return paths, np.cumsum([0, *map(len, keys)]), order, joined[order]

    def _keys(self, path: Path) -> np.ndarray:
        try:
            return _read(path, KEY, path.stat().st_size // (KEY.itemsize + self.record.itemsize))
        except OSError:
            return np.empty(0, KEY)


def _read(path: Path, dtype: np.dtype, count: int, offset: int = 0) -> np.ndarray:
    try:
        return np.fromfile(path, dtype, count, offset=offset)
    except OSError:  # The cache was cleared meanwhile, or the shard is another user's.
        return np.empty(0, dtype)
