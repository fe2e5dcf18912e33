"""Fixed-size records on disk, looked up by a 16-byte key.

A shard is a file with the keys of its records, and then each record with a CRC. It appears whole
and never changes, so any number of jobs may share a folder of shards without a lock.
"""

import os
import uuid
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .drafts import clear_drafts
from .files import write_bytes

KEY, CRC = np.dtype('S16'), np.dtype('<u4')


class Shards:
    """The files in `folder` with this `suffix`. Their keys are read once, when first needed."""

    def __init__(self, folder: Path, suffix: str, value: Any) -> None:
        self.folder, self.suffix = folder, suffix
        self.record = np.dtype([('value', value), ('crc', CRC)])

    def find(self, key: bytes) -> Iterator[Any]:
        """Every undamaged value that was written under `key`."""
        paths, starts, order, keys = self._index
        for place in order[keys.searchsorted(key) : keys.searchsorted(key, 'right')].tolist():
            file = bisect_right(starts, place) - 1
            count, row = starts[file + 1] - starts[file], place - starts[file]
            size = self.record.itemsize
            data = _read(paths[file], count * KEY.itemsize + row * size, size)
            value, crc = data[: -CRC.itemsize], int.from_bytes(data[-CRC.itemsize :], 'little')
            if len(data) == size and zlib.crc32(key + value) == crc:
                yield np.frombuffer(bytearray(data), self.record)['value'][0]

    def write(self, entries: Sequence[tuple[bytes, Any]]) -> None:
        records = np.array([(value, 0) for _, value in entries], self.record)
        keys = [key for key, _ in entries]
        pairs = zip(keys, records['value'], strict=True)
        records['crc'] = [zlib.crc32(key + value.tobytes()) for key, value in pairs]
        path = self.folder / f'{uuid.uuid4().hex}{self.suffix}'
        write_bytes(path, b''.join(keys) + records.tobytes())

    @cached_property
    def _index(self) -> tuple[list[str], list[int], np.ndarray, np.ndarray]:
        """The files, the number of keys before each file, the sort order, and the sorted keys."""
        clear_drafts(self.folder)
        paths = sorted(map(str, self.folder.glob(f'*{self.suffix}')))
        keys = list(map(self._keys, paths))
        joined = np.concatenate([np.empty(0, KEY), *keys])
        order = joined.argsort()
        return paths, np.cumsum([0, *map(len, keys)]).tolist(), order, joined[order]

    def _keys(self, path: str) -> np.ndarray:
        try:
            count = os.path.getsize(path) // (KEY.itemsize + self.record.itemsize)
            return np.fromfile(path, KEY, count)
        except OSError:
            return np.empty(0, KEY)


def _read(path: str, offset: int, size: int) -> bytes:
    """No file is kept open, since a large cache has more shards than a process may open."""
    try:
        with open(path, 'rb', buffering=0) as file:
            file.seek(offset)
            return file.read(size)
    except OSError:  # The cache was cleared meanwhile, or the shard is another user's.
        return b''
