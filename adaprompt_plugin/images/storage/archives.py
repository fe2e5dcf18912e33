"""The members of tar and zip files, which are read where they lie."""

import bz2
import errno
import hashlib
import lzma
import os
import posixpath
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np

from ...utils.errors import first_line
from .blobs import MAX_BYTES, Blob, check_size
from .indexes import Index, index_of

PLAIN, BROKEN_LINK, SPECIAL, ENCRYPTED = -1, -2, -3, -4  # The other kinds are zip's methods.
OBSTACLES = {
    BROKEN_LINK: 'it is a link to nothing in its archive',
    SPECIAL: 'it is not a regular file',
    ENCRYPTED: 'it is encrypted',
}
COMPRESSED = (b'\x1f\x8b', b'BZh', b'\xfd7zXZ', b'\x28\xb5\x2f\xfd')
UNPACK = 'a compressed tar cannot be read in parts. Decompress it to a .tar, as gunzip does'
ENTRY = [('kind', '<i2'), ('start', '<i8'), ('packed', '<i8'), ('size', '<i8'), ('crc', '<u4')]
ZIP_HEADER = struct.Struct('<4s22x2H')
HEADER_SLACK = 512  # One request then gets a member with its name and extra fields.
MOST_HOPS, LONGEST_LINK = 16, 4096


class Entry(NamedTuple):
    kind: int
    start: int = 0
    packed: int = 0
    size: int = 0
    crc: int = 0


def listing(archive: Blob) -> tuple[list[str], str]:
    """The names in stored order, and what is wrong with the archive. A folder's ends in a slash."""
    index = index_of(archive, _build)
    names = index.arrays['names'].tobytes()
    return os.fsdecode(names).split('\0') if names else [], index.problem


def member_blob(archive: Blob, member: str) -> Blob:
    index = index_of(archive, _build)
    keys, key = index.arrays['keys'], np.uint64(_key(member))
    if (place := keys.searchsorted(key)) == len(keys) or keys[place] != key:
        raise FileNotFoundError(errno.ENOENT, index.problem or 'its archive has no such member')
    entry, name = Entry(*index.arrays['entries'][place].item()), f'{archive.name}/{member}'

    def stored(start: int, length: int) -> bytes:
        first = entry.start if entry.kind == PLAIN else _zip_data(archive, entry)
        return archive.read(first + start, min(length, entry.size - start))

    @cache
    def unpacked() -> bytes:
        return _unpack(archive, entry)

    def read(start: int, length: int) -> bytes:
        if entry.kind == PLAIN or (entry.kind == zipfile.ZIP_STORED and length < entry.size):
            return stored(start, length)
        return unpacked()[start : start + length]

    return Blob(name, entry.size, archive.stamp, archive.since, read)


def _unpack(archive: Blob, entry: Entry) -> bytes:
    """A header may lie, so we also stop inflating at the size that it states."""
    if entry.kind in OBSTACLES:
        raise OSError(OBSTACLES[entry.kind])
    check_size(max(entry.size, entry.packed))
    piece = archive.read(entry.start, entry.packed + HEADER_SLACK)
    start = _header_length(piece)
    if len(data := piece[start : start + entry.packed]) < entry.packed:
        data = archive.read(entry.start + start, entry.packed)
    try:
        if entry.kind == zipfile.ZIP_DEFLATED:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, entry.size + 1)
        elif entry.kind == zipfile.ZIP_BZIP2:
            data = bz2.BZ2Decompressor().decompress(data, entry.size + 1)
        elif entry.kind == zipfile.ZIP_LZMA:  # We give it the header of an .lzma file.
            data = data[4:9] + b'\xff' * 8 + data[9:]
            data = lzma.LZMADecompressor(lzma.FORMAT_ALONE, MAX_BYTES).decompress(data, entry.size)
    except (zlib.error, lzma.LZMAError, OSError) as error:
        raise OSError('it is damaged') from error
    if len(data) != entry.size or zlib.crc32(data) != entry.crc:
        known = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA
        rare = 'it is compressed in a rare way. Unpack its archive'
        raise OSError('it is damaged' if entry.kind in known else rare)
    return data


def _zip_data(archive: Blob, entry: Entry) -> int:
    return entry.start + _header_length(archive.read(entry.start, ZIP_HEADER.size))


def _header_length(piece: bytes) -> int:
    if len(piece) < ZIP_HEADER.size or not piece.startswith(b'PK\3\4'):
        raise OSError('it is damaged')
    return ZIP_HEADER.size + sum(ZIP_HEADER.unpack_from(piece)[1:])


def _key(member: str) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(member), digest_size=8).digest())


class _Members:
    """Gives each member a name of its own, which stays below the archive's."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.problem = ''
        self._latest: dict[str, str] = {}  # For a name that was repeated, its latest bearer.
        self._repeats: Counter[str] = Counter()
        self._links: dict[str, str] = {}

    def add(self, stored_name: str, entry: Entry) -> str:
        name = wanted = _tidy(stored_name)
        while name in self.entries:
            self._repeats[wanted] += 1
            stem, suffix = posixpath.splitext(wanted)
            name = self._latest[wanted] = f'{stem} ({self._repeats[wanted] + 1}){suffix}'
        self.entries[name] = entry
        return name

    def add_folder(self, stored_name: str) -> None:
        if name := _tidy(stored_name):
            self.entries[f'{name}/'] = Entry(SPECIAL)

    def add_hard_link(self, stored_name: str, target: str) -> None:
        target = self._latest.get(target := _tidy(target), target)
        self.add(stored_name, self.entries.get(target, Entry(BROKEN_LINK, size=1)))

    def add_symbolic_link(self, stored_name: str, target: str) -> None:
        """It may lead to another member, but never to a file outside."""
        name = self.add(stored_name, Entry(BROKEN_LINK, size=1))
        self._links[name] = posixpath.normpath(posixpath.join(posixpath.dirname(name), target))

    def index(self) -> Index:
        for name, target in self._links.items():
            for _ in range(MOST_HOPS):
                target = self._links.get(target, target)
            self.entries[name] = self.entries.get(target, self.entries[name])
        keys = np.fromiter(map(_key, self.entries), np.uint64, len(self.entries))
        entries, order = np.array(list(self.entries.values()), ENTRY), keys.argsort()
        names = np.frombuffer(os.fsencode('\0'.join(self.entries)), np.uint8)
        return Index(dict(names=names, keys=keys[order], entries=entries[order]), self.problem)


def _tidy(name: str) -> str:
    parts = re.split(r'[/\\]', name.replace('\0', '_'))
    return '/'.join('__' if part == '..' else part for part in parts if part not in ('', '.'))


def _build(archive: Blob) -> Index:
    members = _Members()
    try:
        with archive.open() as file:
            (_list_zip if archive.name.lower().endswith('.zip') else _list_tar)(
                archive, file, members
            )
    except OSError as error:
        members.problem = error.strerror or first_line(error)
    except Exception:  # Each kind of damage has its own error.
        members.problem = 'it is truncated or damaged'
    if members.problem and members.entries:
        members.problem += ', so some of its members may be missing'
    return members.index()


def _list_tar(archive: Blob, file: IO[bytes], members: _Members) -> None:
    start = file.read(tarfile.BLOCKSIZE)
    if start.startswith(COMPRESSED) and start[257:262] != b'ustar':
        raise OSError(UNPACK)
    file.seek(0)
    for info in _tar_headers(archive, file, members):
        if info.isdir():
            members.add_folder(info.name)
        elif info.islnk():
            members.add_hard_link(info.name, info.linkname)
        elif info.issym():
            members.add_symbolic_link(info.name, info.linkname)
        elif info.isreg() and not info.issparse():
            members.add(info.name, Entry(PLAIN, info.offset_data, size=min(info.size, 2**62)))
        else:
            members.add(info.name, Entry(SPECIAL, size=1))


def _tar_headers(archive: Blob, file: IO[bytes], members: _Members) -> Iterator[tarfile.TarInfo]:
    """With `ignore_zeros`, tarfile goes on past a bad header in silence, so we look for gaps."""

    def has_data(start: int, end: int) -> bool:
        return start < end and any(archive.read(start, min(end - start, 2**16)))

    tar: Any = tarfile.TarFile(fileobj=file, ignore_zeros=True)
    end = 0  # Of the last member.
    while info := tar.next():
        # A global header lies in a gap too, as in git's archives.
        is_global = info.offset > end and archive.read(end + 156, 1) == tarfile.XGLTYPE
        if has_data(end, info.offset) and not is_global:
            members.problem = 'it is damaged'
        if info.size < 0 or tar.offset <= end:
            raise OSError('it is damaged')
        end = tar.offset
        tar.members.clear()  # It would keep every header.
        yield info
    if end >= archive.size or has_data(end, archive.size):  # A whole tar ends in zeros.
        raise OSError('it is truncated or damaged')


def _list_zip(archive: Blob, file: IO[bytes], members: _Members) -> None:
    with zipfile.ZipFile(file) as listed:
        for info in listed.infolist():
            name, kind = _zip_name(info), ENCRYPTED if info.flag_bits & 1 else info.compress_type
            numbers = info.header_offset, info.compress_size, info.file_size
            start, packed, size = (min(max(number, 0), 2**62) for number in numbers)
            entry = Entry(min(kind, 2**14), start, packed, size, info.CRC)
            if name.endswith(('/', '\\')):
                members.add_folder(name)
            elif stat.S_ISLNK(info.external_attr >> 16):
                target = b'/'
                with suppress(OSError):
                    target = _unpack(archive, entry) if size < LONGEST_LINK else target
                members.add_symbolic_link(name, os.fsdecode(target))
            else:
                members.add(name, entry)


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 without setting the flag that says so."""
    if not info.flag_bits & 0x800:
        with suppress(UnicodeError):
            return info.filename.encode('cp437').decode()
    return info.filename
