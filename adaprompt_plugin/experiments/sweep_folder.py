"""What a sweep keeps on disk: a folder for each unit, and `sweep.json`, which lists them."""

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

MANIFEST, FORMAT = 'sweep.json', 2  # It is written as format 1 unless it has a grid.
CLAIM, CLAIM_FORMAT = 'code.json', 1  # In the folder of a unit that runs a user's code.
INPUTS, INPUTS_FORMAT = '.adaprompt-inputs.json', 1
UNITS_FOLDER = 'units'
LOG, ERROR = 'output.log', 'error.txt'  # In a unit's folder.
ARCHIVES = ('predictions.npz', 'adapted.pth')
LOCK = '.lock'  # Held while the unit runs. The system frees it however the process ends.
STATES = ('done', 'running', 'failed', 'waiting')
MOST_LISTED = 3  # Of the units that failed for the same reason.

Parts = dict[str, dict[str, Any]]  # Each has the fields of `_Part`.
FileName = Annotated[str, Field(pattern=r'^[^/.\x00]+$')]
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
    """One stream of a sweep. Its folder alone says how far it has come."""

    folder: Path  # Named by a hash of all that decides the result.
    label: str

    @property
    def damage(self) -> str | None:
        """What is wrong with its results, if it has any."""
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

    @property
    def claimed_by(self) -> str | None:
        """The digest of the user's code that this folder is for."""
        if not (self.folder / CLAIM).exists():
            return None
        try:
            return read_checked_json(self.folder / CLAIM, CLAIM_FORMAT)['code']
        except UserError:  # Of a later format.
            raise
        except (ValueError, KeyError):
            return 'unknown'

    def claim(self, code: str) -> None:
        write_checked_json(self.folder / CLAIM, dict(format=CLAIM_FORMAT, code=code))

    def discard(self) -> None:
        """So that it runs again from its start."""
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
    except UserError:  # Of a later format.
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
        has_grid = any('grid' in cell for part in kept.values() for cell in part['cells'])
        write_checked_json(folder / MANIFEST, dict(format=FORMAT if has_grid else 1, parts=kept))


def read_inputs(folder: Path) -> dict[str, str]:
    """By key, a digest of what a unit's key leaves out: most of its images, and its hooks."""
    if not (path := folder / INPUTS).exists():
        return {}
    try:
        stored = read_checked_json(path, INPUTS_FORMAT)['units']
        return TypeAdapter(dict[str, str]).validate_python(stored)
    except UserError:  # Of a later format.
        raise
    except (ValueError, KeyError) as error:
        raise UserError(f'{path} is damaged. Remove it, and run the sweep again.') from error


def add_inputs(folder: Path, inputs: dict[str, str]) -> None:
    """A key keeps the digest that it had first."""
    with FileLock(folder / LOCK):
        merged = inputs | read_inputs(folder)
        write_checked_json(folder / INPUTS, dict(format=INPUTS_FORMAT, units=merged))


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
