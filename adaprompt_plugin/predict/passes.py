"""Taking a method through the images: once as it adapts, and on request once more."""

import signal
import tempfile
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import IO

import numpy as np
import torch

from ..datasets.base import WHOLE, Domain
from ..datasets.images import Source
from ..datasets.loader import Batch, BatchLoader
from ..engine.feeding import images_per_batch, make_loader
from ..engine.progress import Pace
from ..engine.stopping import Stopped, StopRequest
from ..errors import UserError
from ..methods import Method
from .predictions import Predictions


def load_images(
    model: Method, images: Sequence[Source], order: np.ndarray, batch_size: int, seed: int
) -> BatchLoader:
    """Batches as `adaprompt test` makes them. `samples[:, 1]` are their places in `images`."""
    domain = Domain(WHOLE, images, np.zeros(len(images), int), upright=True)
    samples = np.c_[np.zeros_like(order), order]
    size = images_per_batch(model, batch_size)
    batches = [samples[start : start + size] for start in range(0, len(samples), size)]
    return make_loader(model, [domain], batches, seed)


class Passes:
    """Fills `predictions`. A signal raises `Stopped` between two batches."""

    def __init__(
        self,
        model: Method,
        loader: BatchLoader,
        predictions: Predictions,
        tell: Callable[[str], None],
    ) -> None:
        self.model, self.loader, self.predictions, self.tell = model, loader, predictions, tell
        self._errors: set[str] = set()

    def once(self, adapt: bool) -> None:
        self._play(self.loader.__iter__(), adapt)

    def twice(self) -> None:
        if self.model.tunes_image_tower:  # Its features change as it adapts.
            self.once(adapt=True)
            self.once(adapt=False)
            return
        with tempfile.TemporaryFile(buffering=0) as spool:
            self._play(_spooling(self.loader, spool), adapt=True)
            self._play(_unspooling(spool), adapt=False)

    def _play(self, batches: Generator[Batch, None, None], adapt: bool) -> None:
        pace = Pace(len(self.predictions.paths))
        waited = self.loader.seconds['data']
        with StopRequest().listening() as stop, closing(batches):
            for batch in batches:
                self._report(batch['errors'].values())
                if len(rows := batch['samples'][:, 1]):
                    self.predictions.record(rows, self.model.test_step(batch, adapt))
                if stop.signal:
                    raise Stopped(stop.signal, f'Stopped by {signal.Signals(stop.signal).name}.')
                if pace.advance(len(rows) + len(batch['errors'])):
                    self.tell(pace.line(self.loader.seconds['data'] - waited))

    def _report(self, errors: Iterable[str]) -> None:
        for message in errors:
            if message not in self._errors:
                self._errors.add(message)
                self.tell(message)


def _spooling(loader: BatchLoader, spool: IO[bytes]) -> Generator[Batch, None, None]:
    with closing(loader.__iter__()) as batches:
        for batch in batches:
            if len(batch['samples']):
                _spool(spool, batch['samples'], batch['features'].cpu().numpy())
            yield batch


def _spool(spool: IO[bytes], *arrays: np.ndarray) -> None:
    try:
        for array in arrays:
            np.save(spool, array)
    except OSError as error:
        raise UserError(
            f'Cannot keep the features for the second pass in {tempfile.gettempdir()}. '
            'Make room there, or set TMPDIR to another place.'
        ) from error


def _unspooling(spool: IO[bytes]) -> Generator[Batch, None, None]:
    end = spool.tell()
    spool.seek(0)
    while spool.tell() < end:
        yield dict(samples=np.load(spool), features=torch.from_numpy(np.load(spool)), errors={})
