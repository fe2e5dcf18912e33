"""Each stream has a snapshot file, from which a run resumes and collects its predictions."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config.defaults import Settings, differences
from ..config.description import with_defaults
from ..methods import Method
from ..methods.core.state import FORMAT
from ..streams.plan import Stream
from ..upgrades.old_files import upgrade_snapshot
from ..utils.drafts import clear_drafts
from ..utils.errors import UserError, abridge
from ..utils.files import read_tensors, write_tensors
from .workdir import SNAPSHOT_NAMES, SNAPSHOTS

KIND = 'snapshot'


def describe_change(changed: dict[str, tuple[Any, Any]]) -> str:
    (key, (then, now)), *others = changed.items()
    rest = f' (and other {abridge((name for name, _ in others), 3)})' if others else ''
    return f'{key}={then!r:.80}, not {now!r:.80}{rest}'


def method_so_far(work_dir: Path) -> Settings:
    """The method of a work directory's snapshots. `Snapshots` reports one that is damaged."""
    for path in sorted((work_dir / SNAPSHOTS).glob(SNAPSHOT_NAMES)):
        with suppress(UserError):
            return read_tensors(path, KIND, FORMAT)['settings']['method']
    return {}


class Snapshots:
    def __init__(
        self, work_dir: Path, model: Method, settings: Settings, keep_scores: bool
    ) -> None:
        self.folder, self.model = work_dir / SNAPSHOTS, model
        self.settings, self.keep_scores = settings, keep_scores

    def paths(self) -> list[Path]:
        # We list the folder, since NFS caches for a while that a file did not exist.
        return sorted(self.folder.glob(SNAPSHOT_NAMES))

    def remove_drafts(self) -> None:
        """Remove the partial files of a run that was killed while it wrote."""
        clear_drafts(self.folder)

    def save(self, stream: Stream) -> None:
        done = {name: column[: stream.images_done] for name, column in stream.columns.items()}
        snapshot = dict(
            kind=KIND,
            format=FORMAT,
            settings=self.settings,
            position=stream.position,
            columns={name: torch.from_numpy(column) for name, column in done.items()},
            state=stream.state,
            peak_memory=stream.peak_memory,
            stored_images=stream.stored_images,
            loading_seconds=stream.loading_seconds,
        )
        write_tensors(self._path(stream), snapshot)

    def resume(self, streams: Sequence[Stream]) -> None:
        by_path = {self._path(stream): stream for stream in streams}
        for path in self.paths():
            if path in by_path:
                self.load(by_path[path])
            else:
                self._read(path)  # This refuses the snapshot, whose run had more streams.

    def load(self, stream: Stream) -> None:
        snapshot = self._read(self._path(stream))
        for key in ('position', 'state', 'peak_memory', 'stored_images', 'loading_seconds'):
            setattr(stream, key, snapshot[key])
        for name, done in snapshot['columns'].items():
            if name != 'scores' or self.keep_scores:
                room = [(0, stream.images_left)] + [(0, 0)] * (done.ndim - 1)
                stream.columns[name] = np.pad(done.numpy(), room)

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            snapshot = read_tensors(path, KIND, FORMAT)
        except UserError as error:
            raise UserError(
                f'Cannot use the snapshot {path}: it is missing, damaged or of a later release. '
                'Remove it and pass --resume to repeat that stream.'
            ) from error
        if changed := differences(*map(with_defaults, [snapshot['settings'], self.settings])):
            raise UserError(
                f'Cannot resume: {path} was made with {describe_change(changed)}. '
                'Put that back, or choose another --work-dir.'
            )
        if self.keep_scores and snapshot['position'] and 'scores' not in snapshot['columns']:
            raise UserError(
                f"Cannot resume: {path} lacks the scores that --out's predictions and "
                'test_evaluator need. Leave those out, or run without --resume.'
            )
        return upgrade_snapshot(snapshot, self.model)

    def _path(self, stream: Stream) -> Path:
        return self.folder / f'stream-{stream.number:03d}.pth'
