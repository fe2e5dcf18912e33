"""A folder for each class, with links to its images or copies of them.

A rerun brings the tree up to date in place. It removes a copy only after it has read the same
bytes somewhere else, since the tree may hold the last copy of a picture. No link can lead to a
member, a frame or a URL, so those are always copied.
"""

import hashlib
import os
import re
import shutil
import stat
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from more_itertools import unique_justseen

from ...images.opening import is_plain_file, read_bytes
from ...images.sources import clip_of
from ...utils.drafts import clear_drafts, locked
from ...utils.errors import UserError
from ...utils.files import PathLike, file_digest, replacing, require_writable, write_bytes
from ...utils.image_names import file_name, local_file, real
from ...utils.privacy import allowed_bits
from ..predictions import Predictions
from .manifest import MANIFEST, Entry, own_files, write_manifest

REJECTED = '_rejected'
UNFIT = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$')  # Some file system forbids each of these.
LONGEST_STEM = 200  # In bytes, with room for a number and an extension.


def check_tree(folder: PathLike, inputs: Iterable[str], outputs: Iterable[Any]) -> None:
    root = Path(folder).resolve()
    local = filter(None, unique_justseen(map(local_file, inputs)))
    for path in map(str, chain(local, filter(None, outputs))):
        places = Path(path).resolve(), Path(path).parent.resolve()
        if root.is_relative_to(places[0]) or any(p.is_relative_to(root) for p in places):
            raise UserError(f'--sort-into and {path} overlap. Choose a folder apart.')
    if root.exists() and not root.is_dir():
        raise UserError(f'{folder} is a file. Give --sort-into a folder.')
    own_files(folder)
    require_writable((root if root.exists() else root.parent) / MANIFEST)


def write_tree(folder: PathLike, predictions: Predictions, copy: bool) -> list[str]:
    """Returns the copies that stay although they are none of this run's images."""
    root = Path(folder).resolve()
    root.mkdir(allowed_bits(root), parents=True, exist_ok=True)
    with locked(root):
        for place in (root, *filter(Path.is_dir, root.iterdir())):
            clear_drafts(place)
        tree = Tree(root, own_files(folder))  # The user may have changed it during the run.
        return [os.path.join(folder, name) for name in tree.update(predictions, copy)]


class Tree:
    def __init__(self, root: Path, files: dict[str, Entry]) -> None:
        self.root, self.files = root, files

    def update(self, predictions: Predictions, copy: bool) -> list[str]:
        wanted = self._wanted(predictions)
        reused = self._reused(wanted, copy)
        spare = sorted(self.files.keys() - reused.values())
        for name in self._removable(spare, {self.files[n].sha256: n for n in reused.values()}):
            (self.root / name).unlink()
            del self.files[name]
        kept = {name: self.files[name] for name in spare if name in self.files}

        taken, planned, moves = set(map(_key, self.files)), {}, []
        for row, (name, entry) in wanted.items():
            old = reused.get(row)
            if not (old and _is_named(old, name)):
                name = _free_name(name, taken)
                moves.append((row, old, name))
            else:
                name = old
            linked = self.files[old].link if old else not copy and is_plain_file(entry.original)
            planned[name] = entry._replace(link=linked)
        # Whenever a run is killed from here on, the next one knows every file as ours.
        write_manifest(self.root, self.files | planned)
        for row, old, name in moves:
            self._make_folder((self.root / name).parent)
            if old:
                (self.root / old).rename(self.root / name)
            elif planned[name].link:
                # A hard link would change the original's link count and its ctime.
                (self.root / name).symlink_to(planned[name].original)
            else:
                self._copy(predictions, row, self.root / name)
        for name in (name for name, entry in planned.items() if not entry.link):
            _close_like(self.root / name, planned[name].original)
        write_manifest(self.root, kept | planned)
        for place in {(self.root / name).parent for name in {*spare, *reused.values()}}:
            with suppress(OSError):
                place.rmdir()  # It fails unless the folder is empty.
        return list(kept)

    @staticmethod
    def _wanted(predictions: Predictions) -> dict[int, tuple[str, Entry]]:
        """For each row, the name that it gets unless that is taken, and what it holds."""
        taken, wanted = {REJECTED}, {}
        folders = [_free_name(_fit(name), taken, has_suffix=False) for name in predictions.classes]
        for row in predictions.rows():
            path = predictions.paths[row]
            place = REJECTED if predictions.rejected[row] else folders[predictions.labels[row, 0]]
            stem, suffix = os.path.splitext(file_name(path))
            content = predictions.fingerprints[row]
            if clip_of(path):  # A frame's fingerprint is not that of its copy.
                content = hashlib.sha256(predictions.catalog.read_bytes(path)).hexdigest()
            suffix = suffix[1:] and f'.{_fit(suffix[1:12])}'  # A URL may end in anything.
            wanted[row] = f'{place}/{_fit(stem)}{suffix}', Entry(content, real(path))
        return wanted

    def _reused(self, wanted: dict[int, tuple[str, Entry]], copy: bool) -> dict[int, str]:
        """The file of the tree that serves each row, if one does. A copy stays a copy."""
        copies, links = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        reused: dict[int, str] = {}
        for name, entry in self.files.items():
            (links[entry.original] if entry.link else copies[entry.sha256]).append(name)
        for in_place in (True, False):
            for row, (name, entry) in wanted.items():
                own = copies[entry.sha256] or ([] if copy else links[entry.original])
                fitting = (old for old in own if not in_place or _is_named(old, name))
                if row not in reused and (old := next(fitting, None)):
                    own.remove(reused.setdefault(row, old))
        return reused

    def _removable(self, spare: list[str], staying: dict[str, str]) -> list[str]:
        def is_duplicate(name: str) -> bool:
            entry, content = self.files[name], _digest(self.root / name)
            twin = staying.get(content)
            # An original on a card or a share may be wiped by a user who counts on the copy.
            is_near = _device(local_file(entry.original)) == _device(self.root)
            others = [entry.original] if is_near else []
            others += [str(self.root / twin)] if twin and not self.files[twin].link else []
            outside = (p for p in others if Path(p).resolve() != self.root / name)
            return bool(content) and content in map(_digest, outside)

        return [name for name in spare if self.files[name].link or is_duplicate(name)]

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            folder.mkdir(self.root.stat().st_mode & allowed_bits(folder) | stat.S_IRWXU)

    @staticmethod
    def _copy(predictions: Predictions, row: int, target: Path) -> None:
        source = predictions.paths[row]
        if not is_plain_file(source):
            write_bytes(target, predictions.catalog.read_bytes(source))
            return
        with replacing(target) as file, open(source, 'rb') as original:
            shutil.copyfileobj(original, file)
            if predictions.catalog.has_changed(source):
                raise UserError(f'{source} was changed during the run. Run again to sort it.')
            file.flush()
            with suppress(OSError):  # Some file systems keep no dates.
                facts = os.stat(source)
                os.utime(file.name, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def _close_like(copy: Path, original: str) -> None:
    """Take from a copy the permissions that its original lacks."""
    with suppress(OSError):
        facts = copy.stat()
        allowed = os.stat(local_file(original) or '').st_mode & allowed_bits(
            copy.parent, facts.st_gid
        )
        if (mode := facts.st_mode & (allowed | stat.S_IRUSR)) != stat.S_IMODE(facts.st_mode):
            copy.chmod(mode)


def _device(path: PathLike | None) -> int | None:
    return os.stat(path).st_dev if path and os.path.exists(path) else None


def _digest(path: PathLike) -> str:
    try:
        if not is_plain_file(name := os.fspath(path)):
            return hashlib.sha256(read_bytes(name)).hexdigest()
        return file_digest(path) if os.path.isfile(path) else ''
    except OSError:
        return ''


def _is_named(name: str, wanted: str) -> bool:
    """Whether `name` is `wanted`, or what `_free_name` makes of it."""
    stem, suffix = map(re.escape, os.path.splitext(wanted))
    return name == wanted or bool(re.fullmatch(rf'{stem} \(\d+\){suffix}', name))


def _fit(name: str) -> str:
    return os.fsencode(UNFIT.sub('_', name))[:LONGEST_STEM].decode(errors='ignore') or '_'


def _free_name(name: str, taken: set[str], has_suffix: bool = True) -> str:
    stem, suffix = os.path.splitext(name) if has_suffix else (name, '')
    names = chain([name], (f'{stem} ({number}){suffix}' for number in count(2)))
    taken.add(_key(name := next(name for name in names if _key(name) not in taken)))
    return name


def _key(name: str) -> str:
    """Some file systems treat two names with the same key as one name."""
    return unicodedata.normalize('NFC', name).casefold()
