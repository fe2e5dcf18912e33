"""One file for each stream, from which a run resumes. A finished stream's is its result."""

from pathlib import Path

import numpy as np
import torch

from ..errors import UserError
from ..files import read_tensors, write_tensors
from ..settings import Settings, differences
from .streams import Stream

KIND, FORMAT = 'snapshot', 1


class Snapshots:
    def __init__(self, work_dir: Path, settings: Settings) -> None:
        self.folder = work_dir / 'snapshots'
        self.settings = settings

    def clear(self) -> None:
        for path in [*self.folder.glob('stream-*.pth'), *self.folder.glob('.*.part')]:
            path.unlink()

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
        )
        write_tensors(self._path(stream), snapshot)

    def exists(self, stream: Stream) -> bool:
        return self._path(stream).exists()

    def load(self, stream: Stream) -> None:
        path = self._path(stream)
        try:
            snapshot = read_tensors(path, KIND, FORMAT)
        except UserError as error:
            raise UserError(
                f'Cannot use the snapshot {path}: it is missing, damaged or of a later release. '
                'Remove it and pass --resume to repeat that stream. All ranks must share the folder.'
            ) from error
        for key, (then, now) in differences(snapshot['settings'], self.settings).items():
            raise UserError(
                f'Cannot resume: {path} was made with {key}={then!r:.80}, not {now!r:.80}. '
                'Put that back, or choose another --work-dir.'
            )
        for key in ('position', 'state', 'peak_memory', 'stored_images'):
            setattr(stream, key, snapshot[key])
        for name, done in snapshot['columns'].items():
            room = [(0, stream.images_left)] + [(0, 0)] * (done.ndim - 1)
            stream.columns[name] = np.pad(done.numpy(), room)

    def _path(self, stream: Stream) -> Path:
        return self.folder / f'stream-{stream.number:03d}.pth'
