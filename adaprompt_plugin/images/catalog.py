"""Fingerprints of images. We identify a picture by its content, and not by its path.

A file's fingerprint is the SHA-256 of its bytes. The cache keeps it beside the file's size and
times, so a file is read again only when those change. A member of an archive has the same
fingerprint as its file would, and a frame's comes from its video's bytes and its time.
"""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple, overload

import numpy as np
from more_itertools import chunked
from PIL import Image

from ..ops.identity import PIXELS
from ..utils.errors import UserError
from ..utils.files import features_dir, file_digest
from ..utils.image_names import is_archive, is_url, is_video, real
from ..utils.log import info
from ..utils.shards import Shards
from . import opening
from .decoding import DECODING, needed_range, pillow_settings, read_image, unreadable
from .depth import Ranges
from .sources import Source, clip_of, container_of

THREADS, REQUESTS, RUN, CHUNK, REPORT_SECONDS = 4, 16, 8, 2048, 10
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
            # Even the stamp of a URL may take a request, so that is left to the threads.
            new = [path for path in paths if is_url(path) or not self._recall(path)]
            threads = REQUESTS if any(map(is_url, new)) else THREADS
            with pillow_settings(), ThreadPoolExecutor(threads) as pool:
                list(pool.map(self._examine_all, _runs(new)))
                needs = [needed_range(source) for source in chunk if not isinstance(source, str)]
            deep = (content for content in map(self._content, paths) if content.kind)
            self.ranges = self.ranges.widened(*needs, *({c.kind: c.ends} for c in deep))
            self.save()
            opening.prepare(paths, save_indexes=self.cached)

    def has_changed(self, source: Source) -> bool:
        """Whether a local file is no longer the one that this run has fingerprinted."""
        if not isinstance(source, str) or is_url(source):
            return False
        known = self._contents.get(source)
        return bool(known and known.stamp and known.stamp != opening.stamp(source)[0])

    def read(self, source: Source, upright: bool = True, side: int | None = None) -> Image.Image:
        """Call `read_image` with the run's ranges. Refuse a file that changed during the run."""
        if isinstance(source, str) and is_url(source):
            return read_image(self.read_bytes(source), upright, side, self.ranges, source)
        image = read_image(source, upright, side, self.ranges)
        if self.has_changed(source):
            raise _changed(source)
        return image

    @overload
    def read_bytes(self, path: str) -> bytes: ...

    @overload
    def read_bytes(self, path: str, most: int) -> bytes | None: ...

    def read_bytes(self, path: str, most: int | None = None) -> bytes | None:
        """The image's encoded bytes. Refuse a file that changed during the run.

        With `most`, a frame or a file of more bytes is not read, and gives None.
        """
        try:
            if most is not None and (clip_of(path) or opening.blob_of(path).size > most):
                return None
            data = opening.read_bytes(path)
        except (OSError, ValueError) as error:
            raise unreadable(path, error) from error
        # For a URL, a hash costs less than asking for its version again.
        known = self._contents.get(path) if is_url(path) and not clip_of(path) else None
        differs = known and known.fingerprint not in ('', self.fingerprint(data))
        if differs or self.has_changed(path):
            raise _changed(path)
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
            self._examine(path)
        return self._contents[path]

    def _examine_all(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path not in self._contents and not (is_url(path) and self._recall(path)):
                self._examine(path)

    def _examine(self, path: str) -> None:
        self._contents[path] = content = _examine(path)
        if content.fingerprint:
            self.unsaved.append((self._key(path), content))

    def _recall(self, path: str) -> bool:
        if self._shards and path not in self._contents and (stamp := opening.stamp(path)[0]):
            for version in (v for v in self._versions(path) if v.stamp == stamp):
                self._contents[path] = version
        return path in self._contents

    def _versions(self, path: str, occasion: str = '') -> Iterable[Content]:
        records = self._shards.find(self._key(path, occasion)) if self._shards else ()
        return map(_from_record, records)

    def _key(self, path: str, occasion: str = '') -> bytes:
        folder, name = os.path.split(path)
        if folder not in self._folders:
            self._folders[folder] = real(folder)
        key = os.fsencode(os.path.join(self._folders[folder], name) + '\0' + occasion)
        return hashlib.sha256(key).digest()[:16]


def _from_record(record: Any) -> Content:
    fingerprint, stamp, since, kind, ends = record.item()
    # The members of an archive share one stamp, and most images need no range.
    content = Content(fingerprint.decode(), sys.intern(stamp.decode()), since)
    return content._replace(kind=kind.decode(), ends=tuple(ends.tolist())) if kind else content


def _runs(paths: Sequence[str]) -> Iterator[list[str]]:
    """The threads' tasks. One thread reads the members of an archive, so it reads them in a row."""
    for container, group in groupby(paths, container_of):
        run = list(group)
        yield from chunked(run, None if container else 1 if is_url(run[0]) else RUN)


def _changed(source: Source) -> UserError:
    return UserError(f'Cannot read {source!s}: it was changed during the run.')


def _examine(path: str) -> Content:
    stamp, since = opening.stamp(path)
    # A second write within one tick of the file system's clock would leave the stamp as it is.
    tick, age = 0.02 if since % 10**9 else 2, time.time() - since / 1e9
    if 0 <= age < tick:
        time.sleep(tick - age)
    with suppress(OSError):
        if stamp and not (is_archive(path) or is_video(path)):
            fingerprint, ranges = _identify(path)
            kind, ends = next(iter(ranges.items()), ('', (0, 0)))
            return Content(fingerprint, sys.intern(stamp), since, kind, ends)
    return Content()


def _identify(path: str) -> tuple[str, Ranges]:
    if opening.is_plain_file(path):
        return file_digest(path), needed_range(path)
    if fingerprint := opening.frame_fingerprint(path):
        return fingerprint, Ranges()
    data = opening.read_bytes(path)
    return hashlib.sha256(data).hexdigest(), needed_range(data)
