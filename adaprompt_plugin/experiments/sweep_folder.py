"""The files of a sweep.

Each unit has a folder. `sweep.json` says which units make up each table, and the index says which
settings each folder is for.
"""

import shutil
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from filelock import FileLock, Timeout
from more_itertools import map_reduce
from pydantic import BaseModel, Field, TypeAdapter

from ..evaluation.record import FILE_NAME, read_record
from ..utils.errors import UserError
from ..utils.files import read_checked_json, write_bytes, write_checked_json

MANIFEST, FORMAT = 'sweep.json', 2
INDEX, INDEX_FORMAT = '.adaprompt-units.json', 1
UNITS_FOLDER = 'units'
LOG, ERROR = 'output.log', 'error.txt'  # In a unit's folder.
ARCHIVES = ('predictions.npz', 'adapted.pth')
LOCK = '.lock'  # A running unit holds this lock. The system frees it however the process ends.
STATES = ('done', 'running', 'failed', 'waiting')
MOST_LISTED = 3  # The status lists at most so many units that failed for the same reason.

Parts = dict[str, dict[str, Any]]  # Each has the fields of `_Part`.
FileName = Annotated[str, Field(pattern=r'^[^/.\x00]+$')]
Index = dict[FileName, dict[str, Any]]  # The settings of each unit, by key.
Runs = Annotated[list[Annotated[list[FileName], Field(min_length=1)]], Field(min_length=1)]


class _Candidate(BaseModel, extra='forbid'):
    values: dict[str, Any]
    runs: Runs  # On the validation domains.


class _Grid(BaseModel, extra='forbid'):
    validation: list[str]
    candidates: list[_Candidate]
    chosen: int | None


class _Entry(BaseModel, extra='forbid'):
    method: str
    condition: str
    runs: Runs  # For each seed, the keys of its units.
    baseline: Runs | None
    grid: _Grid | None = None


class _Part(BaseModel):
    title: str
    show: list[str]
    cells: list[_Entry] = Field(min_length=1)
    units: dict[FileName, str]  # Labels, by key.


@dataclass(frozen=True)
class Unit:
    """One stream of a sweep. Its progress is read from its folder alone."""

    folder: Path  # Its name is the unit's key.
    label: str

    @property
    def damage(self) -> str | None:
        """What is wrong with the unit's result files, or None."""
        if not (self.folder / FILE_NAME).exists():
            return None
        try:
            read_record(self.folder / FILE_NAME)
        except UserError as error:
            return str(error)
        broken = filter(is_damaged_archive, (self.folder / name for name in ARCHIVES))
        return next((f'{path} is damaged. Run the sweep again.' for path in broken), None)

    @property
    def done(self) -> bool:
        return (self.folder / FILE_NAME).exists() and not self.damage

    @property
    def state(self) -> str:
        if self.done:
            return 'done'
        if (self.folder / LOCK).exists():
            try:
                FileLock(self.folder / LOCK).acquire(blocking=False).lock.release()
            except Timeout:
                return 'running'
        return 'failed' if (self.folder / ERROR).exists() or self.damage else 'waiting'

    @property
    def error(self) -> str:
        return self.damage or (self.folder / ERROR).read_text('utf-8', errors='replace')

    def fail(self, message: str) -> None:
        write_bytes(self.folder / ERROR, message.encode())
        with (self.folder / LOG).open('a', encoding='utf-8') as log:
            print(message, file=log)

    def clear_error(self) -> None:
        (self.folder / ERROR).unlink(missing_ok=True)

    def discard(self) -> None:
        """Remove the unit's results and snapshots, so that it runs again from its start."""
        shutil.rmtree(self.folder / 'snapshots', ignore_errors=True)
        for name in (FILE_NAME, *ARCHIVES, ERROR):
            (self.folder / name).unlink(missing_ok=True)


def is_damaged_archive(path: Path) -> bool:
    """numpy and torch both write zip files, which have a checksum for each member."""
    return path.exists() and not _passes_checksums(path, path.stat().st_ctime_ns)


@cache  # A sweep asks about each of its thousands of units several times.
def _passes_checksums(path: Path, _changed_at: int) -> bool:
    with path.open('rb') as file:
        try:
            return zipfile.ZipFile(file).testzip() is None
        except Exception:  # What zipfile raises depends on where the damage lies.
            return False


def read_manifest(folder: Path) -> Parts:
    path = folder / MANIFEST
    if not path.is_file():
        raise UserError(f"{folder} has no {MANIFEST}. Give a sweep's work directory.")
    try:
        parts = read_checked_json(path, FORMAT)['parts']
        TypeAdapter(dict[FileName, _Part]).validate_python(parts)
    except UserError:  # The file has a later format.
        raise
    except (ValueError, KeyError) as error:
        raise UserError(
            f"{path} is damaged, or another program's. Move it away, and run the sweep again."
        ) from error
    return parts


def update_manifest(folder: Path, parts: Parts, all_names: Collection[str]) -> None:
    """Adds `parts`. Parts of earlier calls stay, unless they are no longer in `all_names`."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK):
        merged = (read_manifest(folder) if (folder / MANIFEST).exists() else {}) | parts
        kept = {name: merged[name] for name in all_names if name in merged}
        write_checked_json(folder / MANIFEST, dict(format=FORMAT, parts=kept))


def read_index(folder: Path) -> Index:
    if not (path := folder / INDEX).exists():
        return {}
    try:
        return TypeAdapter(Index).validate_python(read_checked_json(path, INDEX_FORMAT)['units'])
    except UserError:  # The file has a later format.
        raise
    except (ValueError, KeyError) as error:
        raise UserError(f'{path} is damaged. Remove it, and run the sweep again.') from error


def update_index(folder: Path, units: Index) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK):
        merged = read_index(folder) | units
        write_checked_json(folder / INDEX, dict(format=INDEX_FORMAT, units=merged))


def units_in(folder: Path) -> list[Unit]:
    parts = read_manifest(folder).values()
    labels = {key: label for part in parts for key, label in part['units'].items()}
    return [Unit(folder / UNITS_FOLDER / key, label) for key, label in labels.items()]


def describe_status(units: Sequence[Unit]) -> str:
    by_state = map_reduce(units, lambda unit: unit.state)
    lines = [', '.join(f'{len(by_state.get(state, [])):,} {state}' for state in STATES)]
    lines += [f'Running: {u.label}\n    {u.folder / LOG}' for u in by_state.get('running', [])]
    for error, failed in map_reduce(by_state.get('failed', []), lambda unit: unit.error).items():
        lines.append(f'Failed: {error}')
        lines += [f'  {unit.label}\n    {unit.folder / LOG}' for unit in failed[:MOST_LISTED]]
        if len(failed) > MOST_LISTED:
            lines.append(f'  and {len(failed) - MOST_LISTED:,} more')
    return '\n'.join(lines)
