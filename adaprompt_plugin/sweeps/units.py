"""A unit of work is one stream. Its folder alone says how far it has come."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..evaluation.record import FILE_NAME
from ..files import write_bytes

STATES = ('done', 'running', 'failed', 'waiting')
MOST_GROUPS = 1000  # Slurm's default limit on the size of an array.


@dataclass(frozen=True)
class Unit:
    folder: Path  # Named after the resolved settings.
    label: str

    @property
    def results(self) -> Path:
        return self.folder / FILE_NAME

    @property
    def log(self) -> Path:
        return self.folder / 'output.log'

    @property
    def error_file(self) -> Path:
        return self.folder / 'error.txt'

    @property
    def lock_file(self) -> Path:
        """Held while the unit runs. The system frees it however the process ends."""
        return self.folder / '.lock'

    @property
    def state(self) -> str:
        if self.results.exists():
            return 'done'
        if self.lock_file.exists():
            try:
                FileLock(self.lock_file).acquire(blocking=False).lock.release()
            except Timeout:
                return 'running'
        return 'failed' if self.error_file.exists() else 'waiting'

    @property
    def error(self) -> str:
        return self.error_file.read_text('utf-8')

    def fail(self, message: str) -> None:
        write_bytes(self.error_file, message.encode())
        with self.log.open('a', encoding='utf-8') as log:
            print(message, file=log)


@dataclass(frozen=True)
class PlannedUnit(Unit):
    cfg: dict[str, Any]
    features: str | None  # Units with the same value share stored features.
    domains: int
    images: int
    obstacle: str | None  # Why its data cannot be had.


def group(units: Iterable[PlannedUnit]) -> list[list[PlannedUnit]]:
    """What one process runs in a row, so that each image is encoded once."""
    groups: dict[object, list[PlannedUnit]] = {}
    for unit in units:
        groups.setdefault(unit.features or unit.folder, []).append(unit)
    # Streams over several domains come last, and find what the others have stored.
    ordered = sorted(groups.values(), key=lambda members: members[0].domains > 1)
    return [
        [unit for members in ordered[start::MOST_GROUPS] for unit in members]
        for start in range(min(len(ordered), MOST_GROUPS))
    ]
