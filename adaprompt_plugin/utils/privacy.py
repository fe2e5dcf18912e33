"""File permissions: our outputs are never readable by more users than their inputs are."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from more_itertools import unique_justseen

from .image_names import local_file

OWNER, GROUP, OTHERS = stat.S_IRWXU, stat.S_IRWXG, stat.S_IRWXO


class Access(NamedTuple):
    """Who, besides its owner, may read a file or enter a folder."""

    gid: int
    group: bool
    others: bool


UNKNOWN = Access(-1, False, False)  # We cannot tell who may read a URL, so we assume nobody.


class Privacy:
    """The permissions of some files, and of the folders above them."""

    def __init__(self, sources: Iterable[object] = ()) -> None:
        self._files: set[Access] = set()
        self._seen: set[str] = set()
        self._closed_folders: dict[Path, Access] = {}
        self._allowed: dict[tuple[Path, int | None], int] = {}
        self.add(sources)

    def add(self, sources: Iterable[object]) -> None:
        """Record the permissions of `sources`. Those that are not files are ignored."""
        self._allowed.clear()
        files = (getattr(source, 'filename', source) for source in sources)  # For PIL images.
        names = (os.fspath(file) for file in files if isinstance(file, str | os.PathLike))
        for path in unique_justseen(map(local_file, names)):
            if path is None:
                self._files.add(UNKNOWN)
                continue
            with suppress(OSError, ValueError):
                self._files.add(_access(path, stat.S_IRGRP, stat.S_IROTH))
                real = os.path.realpath(path) if os.path.islink(path) else path
                self._add_folder(os.path.dirname(real))

    def _add_folder(self, name: str) -> None:
        if name not in self._seen:
            self._seen.add(name)
            folder = Path(os.path.realpath(name))
            for above in (folder, *folder.parents):
                access = _access(above, stat.S_IXGRP, stat.S_IXOTH)
                if not (access.group and access.others):
                    self._closed_folders[above] = access

    def allowed(self, folder: Path, gid: int | None = None) -> int:
        """The permission bits that a file in `folder` may have, if its group is `gid`."""
        if (folder, gid) not in self._allowed:
            self._allowed[folder, gid] = self._find_allowed(folder, gid)
        return self._allowed[folder, gid]

    def _find_allowed(self, folder: Path, gid: int | None) -> int:
        # A closed folder that also holds the output protects it as it does the originals.
        closed = self._closed_folders.items()
        gates = [*self._files, *(gate for path, gate in closed if not folder.is_relative_to(path))]
        if all(gate.group and gate.others for gate in gates):
            return OWNER | GROUP | OTHERS
        gid = _group_of_new_files(folder) if gid is None else gid
        shared = all(gate.group and (gate.others or gate.gid == gid) for gate in gates)
        return OWNER | GROUP if shared else OWNER

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Limit the permissions of every file that this thread writes in this context."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Privacy | None] = ContextVar('privacy', default=None)


def allowed_bits(folder: Path, gid: int | None = None) -> int:
    return (_current.get() or Privacy()).allowed(folder, gid)


def _access(path: str | Path, group_bit: int, others_bit: int) -> Access:
    facts = os.stat(path)
    return Access(facts.st_gid, bool(facts.st_mode & group_bit), bool(facts.st_mode & others_bit))


def _group_of_new_files(folder: Path) -> int:
    facts = next(path for path in (folder, *folder.parents) if path.exists()).stat()
    inherited = facts.st_mode & stat.S_ISGID or not hasattr(os, 'getegid')
    return facts.st_gid if inherited else os.getegid()
