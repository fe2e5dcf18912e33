"""Bytes that can be read in any order, wherever they lie."""

import errno
import hashlib
import io
import os
import stat
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

MAX_BYTES = 2**28  # The most that is read into memory at once.


class Blob(NamedTuple):
    """It holds no open file, so threads and forked processes may share it."""

    name: str
    size: int
    stamp: str  # It changes whenever the bytes may have changed.
    since: int  # When they last changed, in nanoseconds, or 0 if that is not known.
    read: Callable[[int, int], bytes]  # Takes a start and a length.

    def whole(self) -> bytes:
        check_size(self.size)
        if len(data := self.read(0, self.size)) < self.size:
            raise OSError('it is truncated')
        return data

    def open(self) -> io.BufferedReader:
        return _Buffered(_Cursor(self))


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise OSError(f'it is past the limit of {MAX_BYTES // 2**20} MiB')


def stamp_of(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def local_blob(path: str) -> Blob:
    if not stat.S_ISREG((facts := os.stat(path)).st_mode):
        raise OSError(errno.EINVAL, 'it is not a regular file')
    # The ctime changes even when a program puts the mtime back.
    stamp = stamp_of(facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
    since = max(facts.st_ctime_ns, os.lstat(path).st_ctime_ns)
    return Blob(path, facts.st_size, stamp, since, partial(_read_local, path))


def _read_local(path: str, start: int, length: int) -> bytes:
    with open(path, 'rb', buffering=0) as file:
        file.seek(start)
        data = file.read(length)
        while len(data) < length and (more := file.read(length - len(data))):
            data += more
        return data


class _Cursor(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob, self._place = blob, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (place := offset + (0, self._place, self._blob.size)[whence]) < 0:
            raise OSError(errno.EINVAL, 'it is damaged')
        self._place = place
        return place

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._blob.size - self._place)
        data = self._blob.read(self._place, length) if length > 0 else b''
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)


class _Buffered(io.BufferedReader):
    def read(self, size: int | None = -1, /) -> bytes:
        """A parser asks for as much as a header states, which may be any number."""
        if size and size > 4 * MAX_BYTES:
            raise OSError('it is damaged')
        return super().read(size)
