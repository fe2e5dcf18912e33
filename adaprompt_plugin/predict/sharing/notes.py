"""What the tasks of a run tell each other, in small files inside the feature cache.

A task that cannot find these files would also write its features where the fit cannot find them.
"""

import json
import shutil
import socket
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...images.depth import Ranges
from ...utils.drafts import locked
from ...utils.errors import UserError
from ...utils.files import cache_dir, features_dir, require_writable, write_json


@dataclass(frozen=True)
class Notes:
    """Every process finds the folder through its own ADAPROMPT_CACHE."""

    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    def start(self) -> None:
        try:
            require_writable(self._lock)
        except UserError as error:
            raise UserError(
                f'Tasks cannot share their features, since the cache in {cache_dir()} cannot be '
                'written. Make room, or set ADAPROMPT_CACHE to another folder.'
            ) from error
        self._folder.chmod(0o700)
        self._lock.touch()

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def require_shared(self) -> None:
        if not self._lock.exists():
            raise UserError(
                f'The cache in {cache_dir()} on {socket.gethostname()} is not the one that the run '
                'began with. Set ADAPROMPT_CACHE to a folder that all nodes share, and start again.'
            )

    def agree_on(self, encoder: str, description: str) -> None:
        """The first task decides the encoder's cache key, and any other key is refused."""
        path = self._folder / 'encoder.json'
        with locked(self._lock):
            with suppress(FileExistsError), path.open('x') as file:
                json.dump([encoder, description], file)
            first, described = json.loads(path.read_bytes())
        if first != encoder:
            raise UserError(
                f'The features from {socket.gethostname()} ({description}) would not match those '
                f'of the first task ({described}). Keep to one kind of hardware, as with '
                '--partition or SBATCH_CONSTRAINT, or leave out --fast and --amp.'
            )

    def note_surveyed(self, share: int, ranges: Ranges) -> None:
        write_json(self._folder / f'{share}.surveyed', ranges)

    def ranges(self) -> Ranges:
        """The value ranges that hold every share that has been surveyed so far."""
        return Ranges().widened(*self._read('surveyed'))

    def note_encoded(self, share: int, ranges: Ranges) -> None:
        write_json(self._folder / f'{share}.encoded', ranges)

    def encoded(self) -> list[Ranges]:
        """For each finished share, the ranges with which its images were read."""
        return [Ranges().widened(ranges) for ranges in self._read('encoded')]

    def _read(self, step: str) -> list[Any]:
        return [json.loads(path.read_bytes()) for path in self._folder.glob(f'*.{step}')]

    @property
    def _folder(self) -> Path:
        return features_dir() / f'notes-{self.name}'

    @property
    def _lock(self) -> Path:
        return self._folder / 'lock'
