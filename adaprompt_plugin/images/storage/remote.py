"""Files behind an fsspec URL."""

import errno
import os
import re
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple

import fsspec

from ...utils.errors import UserError, first_line
from .blobs import MAX_BYTES, Blob, check_size, stamp_of
from .credentials import has_credentials, is_web, origin, with_credentials

# File systems have their own names for a file's version, and for when it was written.
VERSIONS = ('ETag', 'etag', 'generation', 'md5Hash', 'sha', 'blob_id', 'Content-MD5', 'Digest')
DATES = ('LastModified', 'Last-Modified', 'last_modified', 'mtime', 'updated', 'modify', 'created')
LEAST_AHEAD, MOST_AHEAD, NEAR = 2**18, 2**23, 2**20
BUFFERS = 16
WILDCARD = re.compile(r'[*?\[]')


class Facts(NamedTuple):
    size: int
    stamp: str
    since: int


_known: dict[str, Facts | None] = {}  # None stands for a folder, or for nothing.


def forget_remote_files() -> None:
    """Ask again for each file's version. Between two calls, it is asked for only once."""
    _known.clear()
    _reader.cache_clear()


def remote_blob(url: str) -> Blob:
    if url not in _known or not (facts := _known.get(url)):
        with _file_system(url) as (system, path):
            system.invalidate_cache(path)
            if (info := system.info(path))['type'] == 'directory':
                raise IsADirectoryError(errno.EISDIR, 'it is a folder')
            if info.get('size') is None:  # A web server need not state it.
                info['size'] = len(_stream(system, path))
        facts = _known[url] = _facts(info)
    return Blob(url, *facts, partial(_read, url, facts))


def is_remote_file(url: str) -> bool:
    if url not in _known:
        try:
            remote_blob(url)
        except (FileNotFoundError, IsADirectoryError):
            _known[url] = None
    return bool(_known.get(url))


def is_remote_folder(url: str) -> bool:
    """On the web any page may have links, so there only a final slash makes a folder."""
    if is_web(url) or url.endswith('/'):
        return url.endswith('/')
    with _file_system(url) as (system, path):
        system.invalidate_cache(path)
        return system.isdir(path)


def files_below(folder: str) -> list[str]:
    """Their paths from `folder`, which ends in a slash."""
    with _file_system(folder) as (system, path):
        system.invalidate_cache()
        found = system.find(path, detail=True)
        system.invalidate_cache()  # Its copy of a long listing is far larger than ours.
    return [name for name, is_folder in _noted(folder, path, found) if not is_folder]


def is_pattern(url: str) -> bool:
    """A file whose own name has a wildcard in it is no pattern."""
    path = url[len(origin(url)) :]
    if is_web(url) and '*' not in path:
        return False
    return bool(WILDCARD.search(path)) and ('*' in path or not is_remote_file(url))


def matching(pattern: str) -> list[str]:
    """The URLs that fit a pattern with wildcards, sorted. A folder's ends in a slash."""
    host = origin(pattern)
    folder = host + WILDCARD.split(pattern[len(host) :])[0].rpartition('/')[0] + '/'
    with _file_system(folder) as (system, path):
        system.invalidate_cache()
        found = system.glob(f'{path.rstrip("/")}/{pattern[len(folder) :]}', detail=True)
    return sorted(
        folder + name + '/' * is_folder for name, is_folder in _noted(folder, path, found)
    )


def require_backend(url: str) -> None:
    schemes = url.partition('://')[0].split('::')
    if '::' in url and re.search(r'::\w+://', url.partition('://')[2]):
        raise UserError("A URL inside a URL is not read. Give the archive's own URL.")
    for scheme in schemes:
        _require_scheme(scheme)


@lru_cache
def _require_scheme(scheme: str) -> None:
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        package = (getattr(error.__cause__, 'name', None) or scheme).partition('.')[0]
        raise UserError(
            f'{scheme}:// needs the package {package}. Install it: pip install {package}'
        ) from error
    except ValueError as error:
        raise UserError(f'fsspec knows no {scheme}://. Check the URL.') from error


def _noted(folder: str, path: str, found: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    """Keep what a listing says of each file, which saves a request for each."""
    start = path.rstrip('/') + '/'
    for place, info in found.items():
        name = place[len(start) :].rstrip('/')
        # A web page may link to any address, and to itself in another order.
        if place.startswith(start) and name and not (is_web(folder) and '?' in name):
            is_folder = info['type'] == 'directory' or place.endswith('/')
            if not is_folder and info.get('size') is not None:
                _known[folder + name] = _facts(info)
            yield name, is_folder


def _facts(info: Mapping[str, Any]) -> Facts:
    # Without a version or a date, a later run cannot trust what this one has read.
    version = next(filter(None, map(info.get, (*VERSIONS, *DATES))), None) or uuid.uuid4()
    date = next(filter(None, map(info.get, DATES)), None)
    seconds = date.timestamp() if isinstance(date, datetime) else date
    since = int(seconds) * 10**9 if isinstance(seconds, int | float) and seconds < 2**33 else 0
    return Facts(info['size'], stamp_of(info['size'], str(version)), since)


def _stream(system: Any, path: str) -> bytes:
    data = bytearray()
    with system.open(path, 'rb', block_size=0) as file:
        while len(data) <= MAX_BYTES and (more := file.read(NEAR)):
            data += more
    check_size(len(data))
    return bytes(data)


def _read(url: str, facts: Facts, start: int, length: int) -> bytes:
    if not start and length >= facts.size:
        return _fetch(url, 0, facts.size)
    return _reader(url, facts).read(start, length)


def _fetch(url: str, start: int, end: int) -> bytes:
    if start >= end:
        return b''
    with _file_system(url) as (system, path):
        return system.cat_file(path, start=start, end=end)


class _ReadAhead:
    """Reads in a row get ever larger requests. A jump gets only what it asks for."""

    def __init__(self, url: str, facts: Facts) -> None:
        self._url, self._size, self._lock = url, facts.size, threading.Lock()
        self._start, self._data, self._ahead = -2 * NEAR, b'', 0

    def read(self, start: int, length: int) -> bytes:
        end = min(start + length, self._size)
        with self._lock:
            if start < self._start or end > self._start + len(self._data):
                self._refill(start, end)
            return self._data[start - self._start : end - self._start]

    def _refill(self, start: int, end: int) -> None:
        if self._start - NEAR <= start < self._start:  # A thread is a little behind the others.
            end = max(end, self._start)
            self._data = self._part(start, end) + self._data[end - self._start : MOST_AHEAD]
            self._start = start
            return
        in_a_row = self._start <= start <= self._start + len(self._data) + NEAR
        self._ahead = min(max(2 * self._ahead, LEAST_AHEAD), MOST_AHEAD) if in_a_row else 0
        self._data, self._start = self._part(start, min(end + self._ahead, self._size)), start

    def _part(self, start: int, end: int) -> bytes:
        if len(data := _fetch(self._url, start, end)) > end - start:
            raise OSError('its server sends only whole files. Download it first')
        if len(data) < end - start:
            raise OSError('it was changed during the run')
        return data


_reader = lru_cache(BUFFERS)(_ReadAhead)
if hasattr(os, 'register_at_fork'):  # Another thread may hold a reader's lock.
    os.register_at_fork(after_in_child=_reader.cache_clear)


@contextmanager
def _file_system(url: str) -> Iterator[tuple[Any, str]]:
    """The file system and the path in it. Its errors become OSErrors without credentials."""
    require_backend(url)
    full = with_credentials(url)
    scheme, _, rest = origin(url).partition('://')
    login = with_credentials(f'{scheme}://{rest}')
    try:
        # fsspec keeps one instance for each host and process.
        system, _ = fsspec.core.url_to_fs(login)
        yield system, system._strip_protocol(full.removeprefix(scheme.rpartition('::')[0] + '::'))
    except Exception as error:  # Each file system has errors of its own.
        raise _plain(error, quotes=not has_credentials(url)) from None


def _plain(error: Exception, quotes: bool) -> OSError:
    """A library's message may hold the URL, so it is quoted only if that has no credentials."""
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
    status = getattr(cause or error, 'status', None)
    if isinstance(error, IsADirectoryError):
        return IsADirectoryError(errno.EISDIR, 'it is a folder')
    if isinstance(status, int) and status != 404:
        return OSError(f'the server answered with status {status}')
    if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
        return OSError('the server cannot be reached')
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    return OSError(first_line(error) if quotes else f'it failed with {type(error).__name__}')
