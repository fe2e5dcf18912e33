"""The record of what a run has put into a sorted tree, which tells our files from the user's."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from ...upgrades.old_files import upgrade_tree_record
from ...utils.drafts import PATTERN
from ...utils.errors import UserError
from ...utils.files import PathLike, check_format, file_digest, write_json

MANIFEST, FORMAT = '.adaprompt-tree.json', 2
LITTER = ('.DS_Store', '._*', 'Thumbs.db', 'desktop.ini', MANIFEST, PATTERN.format('*'))


class Entry(NamedTuple):
    sha256: str
    original: str  # Empty if that is not known.
    link: bool = False


def own_files(folder: PathLike) -> dict[str, Entry]:
    """Every file of the tree, by its path there. A file that is not as we left it is refused."""
    root = Path(folder).resolve()
    try:
        manifest = json.loads((root / MANIFEST).read_bytes())
        version, records = manifest['format'], dict(manifest['files'])
    except (OSError, ValueError, KeyError, TypeError):
        version, records = FORMAT, {}
    check_format(root / MANIFEST, version, FORMAT)
    files = {}
    for name in _names(root):
        record = records.get(name)
        if record and version == 1:
            record = upgrade_tree_record(root / name, record)
        entry = record and _own(root / name, record)
        if not entry:
            raise UserError(
                f'{Path(folder, name)} is not as a run left it, and would be lost. '
                'Give --sort-into a new folder.'
            )
        files[name] = entry
    return files


def write_manifest(root: Path, files: Mapping[str, Entry]) -> None:
    """It may list files that are about to be written."""
    records = {name: dict(e._asdict(), stamp=_stamp(root / name)) for name, e in files.items()}
    write_json(root / MANIFEST, dict(format=FORMAT, files=records))


def _own(path: Path, record: dict[str, Any]) -> Entry | None:
    entry = Entry(record['sha256'], record['original'], record['link'])
    if entry.link or path.is_symlink():
        same = entry.link and path.is_symlink() and os.readlink(path) == entry.original
    else:
        same = _stamp(path) == record['stamp'] or file_digest(path) == entry.sha256
    return entry if same else None


def _stamp(path: Path) -> list[int] | None:
    with suppress(FileNotFoundError):
        return [(facts := path.lstat()).st_size, facts.st_mtime_ns]
    return None


def _names(root: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(root):
        links = [name for name in folders if os.path.islink(Path(parent, name))]
        for name in sorted(names + links):
            if not any(fnmatch(name, pattern) for pattern in LITTER):
                yield Path(parent, name).relative_to(root).as_posix()
