"""Warnings that many images would cause, given once."""

import mmap
import zlib

from .log import warn

# One flag for each topic, in memory that the loader's forked workers share.
_given = mmap.mmap(-1, 2**16)


def warn_once(topic: str, message: str) -> None:
    flag = zlib.crc32(topic.encode()) % len(_given)
    if not _given[flag]:
        _given[flag] = 1
        warn(f'{message} This is said once, and holds for other such images too.')


def forget_warnings() -> None:
    _given[:] = bytes(len(_given))
