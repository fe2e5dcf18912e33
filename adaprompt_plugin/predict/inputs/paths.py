"""From files, folders and lists of paths to the images that they name."""

import codecs
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from ...images.finding import SYSTEM_FOLDERS, FolderWalker, is_image_name
from ...utils.errors import UserError, abridge
from ...utils.files import PathLike
from ...utils.notices import forget_warnings
from ...utils.text_files import read_lines

LISTS = ('.txt', '.lst', '.list')

Trail = tuple[str, ...]  # The folders between a given folder and an image.


class Inputs:
    """The images in the order given, each once."""

    def __init__(self, sources: Iterable[PathLike]) -> None:
        self._walker = FolderWalker()
        self.subfolders, self.passed_over = self._walker.subfolders, self._walker.skipped
        self._found: dict[str, tuple[str, str | None, Trail]] = {}  # By absolute path.
        forget_warnings()  # Those that were given for other images.
        given = [os.fspath(source) for source in sources]
        for source in self._without_system_files(given):
            if source == '-' and not os.path.lexists(source):
                self._add_piped()
                continue
            if not os.path.lexists(source):
                raise UserError(f'There is no file or folder {source}. Check the path.')
            if Path(source).suffix.lower() in LISTS and not os.path.isdir(source):
                self._add_list(source)
            else:
                self._add_named(source)
        self.paths = [path for path, _, _ in self._found.values()]
        self.folders = [folder for _, folder, _ in self._found.values()]  # For --class-folders.
        self.trails = [trail for _, _, trail in self._found.values()]
        self._found.clear()
        if not self.paths:
            others = f', only other files ({abridge(self.passed_over)})' if self.passed_over else ''
            raise UserError(f'There are no images in {abridge(given)}{others}.')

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
        paths = [
            os.fsdecode(p) for p in (piped.split(b'\0') if b'\0' in piped else piped.splitlines())
        ]
        if not any(map(os.path.exists, paths := list(filter(str.strip, paths)))):
            example = f', such as {paths[0]!r:.80}' if paths else ''
            raise UserError(f'No path on standard input exists{example}. Pipe in one path a line.')
        for path in self._without_system_files(paths):
            self._add_named(path)

    def _add_list(self, source: str) -> None:
        paths = [_locate(line, source) for line in read_lines(source)]
        if any(map(os.path.exists, paths)):
            for path in self._without_system_files(paths):
                self._add_named(path)
        elif missing := next(filter(is_image_name, map(os.path.basename, paths)), None):
            raise UserError(
                f'None of the files that {source} lists exists, such as {missing}. '
                'Write one path a line, from the current folder or from that of the list.'
            )
        else:  # Not a list of images, but a text that a shell's wildcard matched.
            self._walker.skip(source)

    def _add_named(self, path: str) -> None:
        suffix = Path(path).suffix
        if os.path.isdir(path):
            self._add_folder(path)
        elif not suffix or is_image_name(f'image{suffix}') or not os.path.exists(path):
            self._add(path, Path(os.path.abspath(path)).parent.name)
        else:
            self._walker.skip(path)

    def _add_folder(self, root: str) -> None:
        # By class folder and then by the rest of the path, as mmpretrain's CustomDataset sorts.
        found = sorted(path.split(os.sep, 1) for path in self._walker.images_in(root))
        nested = any(len(parts) > 1 for parts in found)
        own_name = None if nested else Path(os.path.abspath(root)).name
        for parts in found:
            trail = tuple(os.path.join(*parts).split(os.sep)[:-1])
            self._add(os.path.join(root, *parts), trail[0] if trail else own_name, trail)

    def _add(self, path: str, folder: str | None, trail: Trail = ()) -> None:
        self._found.setdefault(os.path.abspath(path), (path, folder, trail))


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
    if not os.path.exists(beside):
        return line
    if os.path.exists(line) and not os.path.samefile(line, beside):
        raise UserError(f'In {source}, {line} could also mean {beside}. List absolute paths.')
    return beside
