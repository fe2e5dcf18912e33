"""Fingerprints of images. We identify a picture by its content, and not by its path.

A file's fingerprint is the SHA-256 of its bytes. The cache keeps it beside the file's size and
times, so a file is read again only when those change.
"""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from more_itertools import chunked
from PIL import Image

from ..ops.identity import PIXELS
from ..utils.errors import UserError
from ..utils.files import features_dir, file_digest
from ..utils.log import info
from ..utils.shards import Shards
from .decoding import DECODING, needed_range, pillow_settings, read_image
from .depth import Ranges
from .sources import Source

THREADS, CHUNK, REPORT_SECONDS = 4, 2048, 10
RECORD = [
    ('fingerprint', 'S64'),
    ('stamp', 'S32'),
    ('since', '<i8'),
    ('kind', 'S8'),
    ('ends', '<f8', 2),
]


class Content(NamedTuple):
    fingerprint: str = ''  # Empty for a file that cannot be read.
    stamp: str = ''  # A hash of the file's size and times.
    since: int = 0  # When the file was last changed, in nanoseconds.
    kind: str = ''  # The type of its values, if they have more than 8 bits.
    ends: tuple[float, float] = (0, 0)  # The values that stand for black and white.


class Catalog:
    """The fingerprint and value range of each image, as the run first saw them."""

    def __init__(self, cached: bool = False) -> None:
        folder = features_dir() / f'fingerprints-{DECODING}'
        self.cached = cached
        self._shards = Shards(folder, '.files', RECORD) if cached else None
        self._contents: dict[str, Content] = {}
        self._folders: dict[str, str] = {}
        self.unsaved: list[tuple[bytes, Content]] = []
        self.ranges = Ranges()  # All surveyed images share these ranges.

    def fingerprint(self, source: Source) -> str:
        if isinstance(source, bytes):
            return hashlib.sha256(source).hexdigest()
        if isinstance(source, Image.Image):
            with suppress(UserError):
                return self.fingerprint(np.asarray(read_image(source, ranges=self.ranges)))
            return ''
        if isinstance(source, np.ndarray):
            layout = repr((source.shape, source.dtype)).encode()
            return PIXELS + hashlib.sha256(layout + source.tobytes()).hexdigest()
        return self._content(os.fspath(source)).fingerprint

    def scaling(self, source: Source) -> object:
        """The part of `ranges` that decides how this image is read."""
        if isinstance(source, str):
            return self.ranges.get(self._content(source).kind)
        return sorted(self.ranges.items())

    def survey(self, sources: Sequence[Source], tell: Callable[[str], None] = info) -> None:
        """Fingerprint the files, and widen `ranges` to hold all the images."""
        told = time.monotonic()
        for number, chunk in enumerate(chunked(sources, CHUNK)):
            if time.monotonic() - told > REPORT_SECONDS:
                tell(f'Looking at the files: {number * CHUNK:,} of {len(sources):,}.')
                told = time.monotonic()
            paths = [source for source in chunk if isinstance(source, str)]
            new = [path for path in paths if not self._recall(path)]
            with pillow_settings(), ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(self._content, new))
                needs = [needed_range(source) for source in chunk if not isinstance(source, str)]
            deep = (content for content in map(self._content, paths) if content.kind)
            self.ranges = self.ranges.widened(*needs, *({c.kind: c.ends} for c in deep))
            self.save()

    def has_changed(self, source: Source) -> bool:
        """Whether a file is no longer the one that this run has fingerprinted."""
        known = self._contents.get(source) if isinstance(source, str) else None
        return bool(known and known.stamp and known.stamp != _stamp(str(source))[0])

    def read(self, source: Source, upright: bool = True, side: int | None = None) -> Image.Image:
        """Call `read_image` with the run's ranges. Refuse a file that changed during the run."""
        image = read_image(source, upright, side, self.ranges)
        if self.has_changed(source):
            raise UserError(f'Cannot read {source!s}: it was changed during the run.')
        return image

    def read_bytes(self, path: str) -> bytes:
        """The image's encoded bytes. Refuse a file that changed during the run."""
        try:
            with open(path, 'rb') as file:
                data = file.read()
        except OSError as error:
            raise UserError(f'Cannot read {path}: {error.strerror}.') from error
        if self.has_changed(path):
            raise UserError(f'Cannot read {path}: it was changed during the run.')
        return data

    def as_of(self, path: str, moment: int) -> str:
        """The likely fingerprint of `path` at `moment`, judging by the versions in the cache."""
        earlier, now = [v for v in self._versions(path) if v.since <= moment], self._content(path)
        if earlier and (not now.fingerprint or now.since > moment):
            return max(earlier, key=lambda version: version.since).fingerprint
        return now.fingerprint

    def note(self, path: str, occasion: str, fingerprint: str) -> None:
        """Record for later runs that `path` had this fingerprint on the named occasion."""
        if fingerprint not in self.noted(path, occasion):
            self.unsaved.append((self._key(path, occasion), Content(fingerprint)))

    def noted(self, path: str, occasion: str) -> list[str]:
        return [version.fingerprint for version in self._versions(path, occasion)]

    def save(self) -> None:
        entries, self.unsaved = self.unsaved, []
        if self._shards and entries:
            with suppress(UserError):  # The feature cache will fail too, and will warn.
                self._shards.write([(key, tuple(content)) for key, content in entries])

    def _content(self, path: str) -> Content:
        if not self._recall(path):
            self._contents[path] = content = _examine(path)
            if content.fingerprint:
                self.unsaved.append((self._key(path), content))
        return self._contents[path]

    def _recall(self, path: str) -> bool:
        if path not in self._contents and (stamp := _stamp(path)[0]):
            for version in (v for v in self._versions(path) if v.stamp == stamp):
                self._contents[path] = version
        return path in self._contents

    def _versions(self, path: str, occasion: str = '') -> Iterable[Content]:
        records = self._shards.find(self._key(path, occasion)) if self._shards else ()
        return map(_from_record, records)

    def _key(self, path: str, occasion: str = '') -> bytes:
        folder, name = os.path.split(path)
        if folder not in self._folders:
            self._folders[folder] = os.path.realpath(folder)
        key = os.fsencode(os.path.join(self._folders[folder], name) + '\0' + occasion)
        return hashlib.sha256(key).digest()[:16]


def _from_record(record: Any) -> Content:
    fingerprint, stamp, since, kind, ends = record.item()
    return Content(fingerprint.decode(), stamp.decode(), since, kind.decode(), tuple(ends.tolist()))


def _stamp(path: str) -> tuple[str, int]:
    """A hash of a file's size and times, and when it last changed. Both are empty for no file."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG((facts := os.stat(path)).st_mode):
            # The ctime changes even when a program puts the mtime back.
            times = facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns
            since = max(facts.st_ctime_ns, os.lstat(path).st_ctime_ns)
            return hashlib.sha256(repr(times).encode()).hexdigest()[:32], since
    return '', 0


def _examine(path: str) -> Content:
    stamp, since = _stamp(path)
    # A second write within one tick of the file system's clock would leave the stamp as it is.
    tick, age = 0.02 if since % 10**9 else 2, time.time() - since / 1e9
    if 0 <= age < tick:
        time.sleep(tick - age)
    with suppress(OSError):
        if stamp:
            kind, ends = next(iter(needed_range(path).items()), ('', (0, 0)))
            return Content(file_digest(path), stamp, since, kind, ends)
    return Content()
