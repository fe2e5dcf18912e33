"""Finding the image files in a folder."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache

import pillow_heif
from PIL import Image

from ..utils.errors import UserError
from ..utils.image_names import is_archive, is_video

pillow_heif.register_heif_opener()

# Folders in which a NAS or an operating system keeps thumbnails, old copies and deleted files.
SYSTEM_FOLDERS = frozenset({
    '@eaDir', '@tmp', '@sharebin', '#recycle', '#snapshot',  # Synology
    '@Recycle', '@Recently-Snapshot', '@__thumb', '@Transcode',  # QNAP
    '$RECYCLE.BIN', '$Recycle.Bin', 'RECYCLER', 'System Volume Information',  # Windows
    '__MACOSX', 'Network Trash Folder', 'Temporary Items', 'lost+found', '~snapshot',
})  # fmt: skip


class FolderWalker:
    """Lists the images below folders, and counts the files that it skips.

    It follows symbolic links, except those that lead back up the tree. It ignores hidden entries.
    With `containers`, it lists archives and videos too.
    """

    def __init__(self, containers: bool = False) -> None:
        self.containers = containers
        self.subfolders: set[str] = set()  # The names of all subfolders, even of empty ones.
        self.skipped: Counter[str] = Counter()  # By extension, or by the name of a system folder.
        self.unreadable: list[str] = []  # The folders that we had no permission to list.

    def images_in(self, root: str | os.PathLike[str]) -> list[str]:
        """The path of each image relative to `root`, in no particular order.

        A folder that cannot be listed is included, so that the attempt to read it reports it.
        """
        return list(self._walk(os.fspath(root), '', frozenset()))

    def images_among(self, paths: Iterable[str]) -> Iterator[str]:
        """The same choice from the listing of an archive or a bucket, in which a folder's path
        ends in a slash."""
        system_folders = set()
        for path in paths:
            *folders, name = parts = path.split('/')
            barred = (
                n for n, part in enumerate(parts) if part[:1] == '.' or part in SYSTEM_FOLDERS
            )
            if (depth := next(barred, None)) is None:
                self.subfolders.update(folders)
                if self._wants(name):
                    yield path
                elif name:
                    self.skip(name)
            elif parts[depth] in SYSTEM_FOLDERS:
                system_folders.add(tuple(parts[: depth + 1]))
        self.skipped.update(parts[-1] for parts in system_folders)

    def skip(self, path: str) -> None:
        self.skipped[_suffix(path) or 'no extension'] += 1

    def _wants(self, name: str) -> bool:
        return is_image_name(name) or (self.containers and (is_archive(name) or is_video(name)))

    def _walk(self, root: str, relative: str, ancestors: frozenset[str]) -> Iterator[str]:
        folder = os.path.realpath(os.path.join(root, relative))
        if folder in ancestors:
            return
        try:
            with os.scandir(folder) as entries:
                visible = [entry for entry in entries if not entry.name.startswith('.')]
        except PermissionError:
            self.unreadable.append(os.path.join(root, relative))
            yield relative
            return
        for entry in visible:
            path = os.path.join(relative, entry.name)
            if entry.name in SYSTEM_FOLDERS:
                self.skipped[entry.name] += 1
            elif os.path.isdir(entry):
                self.subfolders.add(entry.name)
                yield from self._walk(root, path, ancestors | {folder})
            elif self._wants(entry.name) and (entry.is_symlink() or entry.is_file()):
                yield path
            else:
                self.skip(path)


def is_image_name(name: str) -> bool:
    return not name.startswith('.') and _suffix(name) in _extensions()


def _suffix(path: str) -> str:
    """A compressed tar has two."""
    stem, suffix = os.path.splitext(path.lower())
    is_packed = suffix in ('.gz', '.bz2', '.xz', '.zst') and stem.endswith('.tar')
    return '.tar' * is_packed + suffix


def refuse_system_files(images: Iterable[object]) -> None:
    """Refuse thumbnails and backups, which mmpretrain's data sets list as ordinary images."""
    for path in (image for image in images if isinstance(image, str)):
        for folder in SYSTEM_FOLDERS.intersection(path.split(os.sep)):
            raise UserError(
                f'{path} would be scored, but {folder} holds thumbnails or copies. Move it away, '
                'or use --dataset class_folders, which skips it.'
            )


@cache
def _extensions() -> frozenset[str]:
    known = Image.registered_extensions()
    undecodable = {'BUFR', 'GRIB', 'HDF5', 'MPEG', 'EPS', 'WMF'}  # Pillow only recognises these.
    readable = {*Image.OPEN, 'MPO'} - undecodable
    return frozenset(extension for extension, kind in known.items() if kind in readable)
