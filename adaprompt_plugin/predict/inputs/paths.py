"""From files, folders, archives, videos, URLs and lists of these to the images that they name."""

import codecs
import glob
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from more_itertools import chunked, consume

from ...images.finding import SYSTEM_FOLDERS, FolderWalker, is_image_name
from ...images.listing import AT_ONCE, FPS, images_of, index_together, members_of
from ...images.opening import exists, look_again, require
from ...images.storage import remote
from ...images.storage.archives import UNPACK
from ...images.storage.credentials import has_credentials, public_name
from ...utils.errors import UserError, abridge, first_line
from ...utils.files import PathLike
from ...utils.image_names import (
    COMPRESSED_TARS,
    absolute,
    is_archive,
    is_url,
    is_video,
    local_file,
    split_frame,
)
from ...utils.log import info
from ...utils.notices import forget_warnings
from ...utils.text_files import read_lines

LISTS = ('.txt', '.lst', '.list')
MOST_IMAGES = 5_000_000
REPORT_SECONDS = 10

Trail = tuple[str, ...]  # The folders between a given folder and an image.
Found = tuple[str, str | None, Trail]  # A name, the class folder that it lies in, and its trail.


class Inputs:
    """The images in the order given, each once. Their names hold no credentials.

    Args:
        fps: How many frames a second are taken from a video. If it is given, the videos that lie
            among images in a folder or an archive are read too.
    """

    def __init__(
        self,
        sources: Iterable[PathLike],
        fps: float | None = None,
        tell: Callable[[str], None] = info,
    ) -> None:
        check_fps(fps)
        self._walker, self._fps = FolderWalker(containers=True), fps
        self.subfolders, self.passed_over = self._walker.subfolders, self._walker.skipped
        self._found: dict[str, Found] = {}  # By absolute path. Containers are not opened yet.
        self._left_closed = 0
        forget_warnings()  # Those that were given for other images.
        look_again()
        self.given = given = [name for source in sources for name in names_for(os.fspath(source))]
        for source in self._without_system_files(given):
            self._add_given(source)
        self._refuse_compressed_tars()
        self.has_credentials = any(map(has_credentials, filter(is_url, self._found)))
        self.paths: list[str] = []
        self.folders: list[str | None] = []  # For --class-folders.
        self.trails: list[Trail] = []
        self._open_containers(tell)
        self._found.clear()
        if not self.paths:
            others = f', only other files ({abridge(self.passed_over)})' if self.passed_over else ''
            raise UserError(f'There are no images in {abridge(given)}{others}.')
        if self._left_closed:
            tell(
                f'Archives and videos among the images that are not read: {self._left_closed:,}. '
                'To read them, name them, or give --fps for the videos.'
            )

    def _add_given(self, source: str) -> None:
        if is_url(source):
            self._add_url(source, must_exist=True)
        elif source == '-' and not os.path.lexists(source):
            self._add_piped()
        elif not os.path.lexists(source) and not exists(source):
            raise UserError(f'There is no file or folder {source}. Check the path.')
        elif Path(source).suffix.lower() in LISTS and not os.path.isdir(source):
            self._add_list(source)
        else:
            self._add_named(source)

    def _without_system_files(self, paths: list[str]) -> list[str]:
        """A wildcard or `find` brings them along. If there is nothing else, they were meant."""
        marks = [_system_mark(path) for path in paths]
        if all(marks):
            return paths
        self.passed_over.update(filter(None, marks))
        return [path for path, mark in zip(paths, marks, strict=True) if not mark]

    def _add_piped(self) -> None:
        """One path a line, or ended by NUL as from `find -print0`."""
        if sys.stdin.isatty():
            raise UserError('- reads paths from standard input. Pipe them in, as from find.')
        piped = sys.stdin.buffer.read().removeprefix(codecs.BOM_UTF8)
        lines = map(os.fsdecode, piped.split(b'\0') if b'\0' in piped else piped.splitlines())
        paths = [name for line in filter(str.strip, lines) for name in names_for(line)]
        if not any(is_url(path) or _is_here(path) for path in paths):
            example = f', such as {paths[0]!r:.80}' if paths else ''
            raise UserError(f'No path on standard input exists{example}. Pipe in one path a line.')
        for path in self._without_system_files(paths):
            self._add_named(path)

    def _add_list(self, source: str) -> None:
        paths = [_locate(name, source) for line in read_lines(source) for name in names_for(line)]
        # A text that merely cites a web page is no list.
        has_urls = (paths and all(map(is_url, paths))) or any(map(_is_media, filter(is_url, paths)))
        if has_urls or any(map(_is_here, paths)):
            for path in self._without_system_files(paths):
                self._add_named(path)
        elif missing := next(filter(_is_media, map(os.path.basename, paths)), None):
            raise UserError(
                f'None of the files that {source} lists exists, such as {missing}. '
                'Write one path a line, from the current folder or from that of the list.'
            )
        else:  # Not a list of images, but a text that a shell's wildcard matched.
            self._walker.skip(source)

    def _add_named(self, path: str) -> None:
        if is_url(path):
            self._add_url(path, must_exist=False)
        elif os.path.isdir(path):
            self._add_folder(path, self._walker.images_in(path), os.sep)
        elif not Path(path).suffix or _is_media(path) or not os.path.exists(path):
            self._add_file(path)
        else:
            self._walker.skip(path)

    def _add_url(self, url: str, must_exist: bool) -> None:
        """A listed image costs no request here, and if it is missing it is reported later."""
        remote.require_backend(url)
        try:
            if remote.is_pattern(url):
                found = self._without_system_files(remote.matching(url))
                if not found and must_exist:
                    raise UserError(f'Nothing matches {url}. Check the URL.')
                for match in found:
                    if match.endswith('/') or _is_media(match):
                        self._add_remote(match, must_exist=False)
                    else:
                        self._walker.skip(match)
            else:
                self._add_remote(url, must_exist)
        except OSError as error:
            cause = (error.strerror or first_line(error)).rstrip('.')
            raise UserError(f'Cannot read {url}: {cause}. Check the URL and your access.') from None

    def _add_remote(self, url: str, must_exist: bool) -> None:
        if (must_exist or not _is_media(url)) and remote.is_remote_folder(url):
            folder = url.rstrip('/') + '/'
            self._add_folder(folder, self._walker.images_among(remote.files_below(folder)), '/')
        elif url.lower().endswith((*LISTS, *COMPRESSED_TARS)):
            self._walker.skip(url)
        else:
            if must_exist:
                require(url)
            self._add_file(url)

    def _add_folder(self, root: str, paths: Iterable[str], separator: str) -> None:
        # By class folder and then by the rest of the path, as mmpretrain's CustomDataset sorts.
        found = sorted(path.split(separator, 1) for path in self._chosen(list(paths)))
        nested = any(len(parts) > 1 for parts in found)
        own_name = None if nested else Path(absolute(root)).name
        for path in map(separator.join, found):
            trail = tuple(path.split(separator)[:-1])
            self._add(os.path.join(root, path), trail[0] if trail else own_name, trail)

    def _chosen(self, paths: list[str]) -> list[str]:
        """Among photos, an archive is likely their backup, and a video would swamp them."""
        if not any(is_image_name(os.path.basename(path)) for path in paths):
            return paths
        chosen = []
        for path in paths:
            if is_archive(path) or (is_video(path) and self._fps is None):
                self._walker.skip(path)
                self._left_closed += 1
            else:
                chosen.append(path)
        return chosen

    def _add_file(self, path: str) -> None:
        holder = frame[0] if (frame := split_frame(path)) else path
        self._add(path, _class_of(Path(absolute(holder)).parent.name))

    def _add(self, path: str, folder: str | None, trail: Trail = ()) -> None:
        self._found.setdefault(absolute(path), (path, folder, trail))
        _limit(len(self._found))

    def _refuse_compressed_tars(self) -> None:
        """Beside loose images they are passed over, like any other file."""
        suffix = next(filter(self.passed_over.__contains__, COMPRESSED_TARS), None)
        if suffix and all(map(_is_container, self._found)):
            raise UserError(f'There is a {suffix} among the inputs, and {UNPACK}.')

    def _open_containers(self, tell: Callable[[str], None]) -> None:
        told, seen, trails = time.monotonic(), set[str](), dict[Trail, Trail]()
        for place, (path, folder, trail) in self._opened():
            if place not in seen:
                seen.add(place)
                self.paths.append(path)
                self.folders.append(folder and sys.intern(folder))
                self.trails.append(trails.setdefault(trail, trail))  # Many images share one.
                _limit(len(self.paths))
            if time.monotonic() - told > REPORT_SECONDS:
                tell(f'Listing the images: {len(self.paths):,} so far.')
                told = time.monotonic()

    def _opened(self) -> Iterator[tuple[str, Found]]:
        """Each image, after its absolute name."""
        for chunk in chunked(self._found.items(), 4 * AT_ONCE):
            if far := [place for place, _ in chunk if is_url(place) and _is_container(place)]:
                index_together(far)
            for place, found in chunk:
                path = found[0]
                for name, folder, trail in self._members(*found) if is_archive(path) else [found]:
                    for image in images_of(name, self._fps or FPS):
                        yield place + image[len(path) :], (image, folder, trail)

    def _members(self, archive: str, folder: str | None, trail: Trail) -> Iterator[Found]:
        """An archive counts as a folder, whose own name is a class only if it has no subfolders."""
        members, is_whole = members_of(archive, self._walker)
        members, stem = self._chosen(members), Path(archive).stem
        # Packing a folder puts all members below the name that the archive gets too.
        skipped = all(member.startswith(f'{stem}/') for member in members)
        inner = [tuple(member.split('/')[skipped:-1]) for member in members]
        flat = not any(inner)
        for member, own in zip(members, inner, strict=True):
            whole = (*trail, *((stem,) if flat and trail else own))
            yield f'{archive}/{member}', whole[0] if whole else stem if flat else None, whole
        if not is_whole:  # The attempt to read it reports it.
            yield archive, None, ()


def check_fps(fps: object) -> None:
    is_number = isinstance(fps, int | float) and not isinstance(fps, bool)
    if fps is not None and not (is_number and 0 < fps < math.inf):  # type: ignore[operator]
        raise UserError(f'--fps is a number of frames a second above 0, such as 2, not {fps!r}.')


def require_local(paths: Iterable[tuple[str, Any]]) -> None:
    """Each path is paired with its flag. A URL would be taken for a folder named like `s3:`."""
    for flag, path in paths:
        if isinstance(path, str) and is_url(path):
            raise UserError(f'Only images may lie at a URL. Give {flag} a path on this machine.')


def listed(items: Sequence[Any], fps: float | None) -> list[Any]:
    """A program's list of images, with each archive or video replaced by its images.

    Every other item stays one item, even if it is repeated or missing.
    """
    named = [names_for(item) if isinstance(item, str) else [item] for item in items]
    if urls := [name for name, *_ in named if isinstance(name, str) and is_url(name)]:
        consume(map(remote.require_backend, urls))
        look_again()
    images: list[Any] = []
    for opens, group in groupby(chain.from_iterable(named), _holds_images):
        run = list(group)
        images += Inputs(run, fps).paths if opens else run
    return images


def may_be_folder(source: PathLike) -> bool:
    first = names_for(os.fspath(source))[0]
    is_image = is_image_name(os.path.basename(first)) and not re.search(r'[*?\[]', first)
    return os.path.isdir(first) or (is_url(first) and not is_image)


def _holds_images(item: Any) -> bool:
    name = os.fspath(item) if isinstance(item, str | os.PathLike) else ''
    return _is_container(name) and exists(name)


def names_for(given: str) -> Sequence[str]:
    """A file:// URL stands for local paths. Any other URL loses its credentials."""
    if not (local := re.match('(file|local)://', given)):
        return [public_name(given)]
    path = given[local.end() :]
    return (not os.path.lexists(path) and sorted(glob.glob(path, recursive=True))) or [path]


def _limit(images: int) -> None:
    if images > MOST_IMAGES:
        raise UserError(
            f'A run takes up to {MOST_IMAGES:,} images, and there are more. Give a part of them, '
            'or a lower --fps for videos.'
        )


def _is_container(name: str) -> bool:
    return is_archive(name) or is_video(name)


def _is_media(name: str) -> bool:
    suffix = os.path.splitext(name)[1]
    return is_image_name(f'image{suffix}') or _is_container(name) or bool(split_frame(name))


def _is_here(path: str) -> bool:
    return not is_url(path) and os.path.exists(local_file(path) or '')


def _class_of(folder: str) -> str:
    return os.path.splitext(folder)[0] if is_archive(folder) else folder


def _system_mark(path: str) -> str | None:
    """The part of `path` that shows it to be a system's own, if any."""
    parts = Path(path).parts
    if parts and parts[-1].startswith('._'):  # macOS keeps a file's attributes in such a twin.
        return '._*'
    named = parts[-1:] if os.path.isdir(path) else parts
    return next((part for part in named if part in SYSTEM_FOLDERS), None)


def _locate(line: str, source: str) -> str:
    """A listed path starts from the current folder or from the list's."""
    beside = os.path.join(os.path.dirname(source), line)
    if is_url(line) or not _is_here(beside):
        return line
    if _is_here(line) and not os.path.samefile(local_file(line) or '', local_file(beside) or ''):
        raise UserError(f'In {source}, {line} could also mean {beside}. List absolute paths.')
    return beside
