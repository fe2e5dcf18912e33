"""The features of a first pass, kept on disk, so that a second pass encodes nothing."""

import tempfile
from collections import Counter
from collections.abc import Generator

import numpy as np
import torch

from ..streams.loader import Batch
from ..utils.errors import UserError


class Spool:
    """Collects batches with `add`. Iterating gives them again, as a loader would."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.seconds: Counter[str] = Counter()

    def add(self, batch: Batch) -> None:
        try:
            np.save(self.file, batch['samples'])
            np.save(self.file, batch['features'].cpu().numpy())
        except OSError as error:
            raise UserError(
                f'Cannot keep the features for the second pass in {tempfile.gettempdir()}. '
                'Make room there, or set TMPDIR to another place.'
            ) from error

    def __iter__(self) -> Generator[Batch, None, None]:
        with self.file as file:
            end = file.tell()
            file.seek(0)
            while file.tell() < end:
                yield Batch(samples=np.load(file), features=torch.from_numpy(np.load(file)))
