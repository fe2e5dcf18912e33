"""Warnings that are printed only once, however many images cause them."""

import mmap
import zlib

from .log import warn

# One flag for each topic, in memory that the loader's forked workers share.
_given = mmap.mmap(-1, 2**16)


def warn_once(topic: str, message: str) -> None:
    flag = zlib.crc32(topic.encode()) % len(_given)
    if not _given[flag]:
        _given[flag] = 1
        warn(f'{message} This warning is not repeated for other images.')


def forget_warnings() -> None:
    _given[:] = bytes(len(_given))
