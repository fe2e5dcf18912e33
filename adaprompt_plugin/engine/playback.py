"""Plays streams to a method: fresh starts, resets, the record of predictions, and snapshots."""

import signal
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from mmpretrain.structures import DataSample

from ..datasets.loader import Batch, BatchLoader
from ..errors import UserError
from ..log import info
from ..methods import Method
from .progress import Pace, peak_memory
from .ranks import RankDied, Ranks
from .snapshots import Snapshots
from .stopping import Stopped, StopRequest
from .streams import Stream

SCALAR_INTERVAL = 10  # In batches.


@dataclass
class Playback:
    """Stands in the test loop as its data loader. `record` must follow each batch."""

    model: Method
    streams: Sequence[Stream]
    last_stream: Stream  # Of the whole run: the one whose final state is kept.
    loader: BatchLoader
    snapshots: Snapshots
    ranks: Ranks
    snapshot_seconds: float
    log_seconds: float
    add_scalars: Callable[[dict[str, float], int], None]
    keep_scores: bool

    @property
    def dataset(self) -> object:
        return self.loader.dataset

    def __len__(self) -> int:
        return len(self.loader)

    def __post_init__(self) -> None:
        self._batches = self._play_all()

    def __iter__(self) -> Iterator[Batch]:
        return self._batches

    def close(self) -> None:
        """After an error in the loop: end the loader's workers, and give the signals back."""
        self._batches.close()

    def _play_all(self) -> Generator[Batch, None, None]:
        self._pace = Pace(sum(stream.images_left for stream in self.streams), self.log_seconds)
        with StopRequest().listening() as stop:
            with closing(self.loader.__iter__()) as batches:
                for stream in self.streams:
                    if not stop.signal:
                        yield from self._play(stream, batches, stop)
            self._wait_for_others(stop)
        if stop.signal:
            name = signal.Signals(stop.signal).name
            message = f'Stopped by {name}, with the work saved. Go on with --resume.'
            raise Stopped(stop.signal, message)

    def _wait_for_others(self, stop: StopRequest) -> None:
        """Also when stopping: a launcher kills all ranks, saved or not, once the first exits."""
        if self.ranks.size > 1 and not stop.signal:
            info('Rank 0 has finished its streams, and waits for the others.')
        try:
            self.ranks.wait(stop)
        except RankDied:
            if not stop.signal:
                raise

    def _play(self, stream: Stream, batches: Iterator[Batch], stop: StopRequest) -> Iterator[Batch]:
        self.model.restart()
        if stream.state:
            self.model.set_state(stream.state)
        self._stream = stream
        self._clock = self._saved_at = time.perf_counter()
        while not stream.finished:
            batch = next(batches)
            for message in batch['errors'].values():
                if stream.position:
                    self._save(stream)
                raise UserError(f'{message} Mend or remove it, and run again.')
            if stream.position in stream.resets:
                self.model.reset()
            self._updates = self.model.updates
            stream.stored_images += batch['stored_images']
            yield batch
            if self._save_if_due(stream, stop):
                return

    def record(self, samples: np.ndarray, outputs: Sequence[DataSample]) -> None:
        stream = self._stream
        scores = torch.stack([output.pred_score for output in outputs]).numpy()
        # A batch's updates count once for each domain in it.
        updates = np.zeros(len(samples), dtype=np.int32)
        updates[np.unique(samples[:, 0], return_index=True)[1]] = self.model.updates - self._updates
        started, self._clock = self._clock, time.perf_counter()
        stream.record(
            predicted=scores.argmax(axis=1).astype(np.int32),
            confidence=scores.max(axis=1),
            before=torch.cat([output.pred_label_before for output in outputs]).int().numpy(),
            updates=updates,
            seconds=np.full(len(samples), (self._clock - started) / len(samples), np.float32),
            **(dict(scores=scores) if self.keep_scores else {}),
        )
        self._report(stream, len(samples))

    def _report(self, stream: Stream, images: int) -> None:
        domain = stream.samples[stream.images_done - 1, 0]
        ends = stream.finished or stream.position in stream.resets
        due = self._pace.advance(images) or ends
        if not due and stream.position % SCALAR_INTERVAL:
            return
        done = stream.samples[: stream.images_done]
        right = stream.columns['predicted'][: len(done)] == done[:, 2]
        accuracy = 100 * float(right[done[:, 0] == domain].mean())
        name = self.loader.reader.domains[domain].name
        scalars = {f'{name}/running_accuracy': accuracy, 'images_per_second': self._pace.rate}
        self.add_scalars({**scalars, 'updates': self.model.updates}, self._pace.done)
        if due:
            info(f'{name} at {accuracy:.1f}%: {self._pace.line(self.loader.seconds["data"])}')

    def _save_if_due(self, stream: Stream, stop: StopRequest) -> bool:
        """Whether to stop here."""
        try:
            self.ranks.check(stop)
        except RankDied:
            self._save(stream)
            raise
        stopping = bool(stop.signal)  # Read once: it may come while the snapshot is written.
        overdue = time.perf_counter() - self._saved_at >= self.snapshot_seconds
        if stopping or overdue or stream.finished:
            self._save(stream)
        return stopping

    def _save(self, stream: Stream) -> None:
        needed = not stream.finished or stream is self.last_stream
        stream.state = self.model.get_state() if needed else None
        stream.peak_memory = max(stream.peak_memory, peak_memory(self.model.backbone.device))
        self.snapshots.save(stream)
        self._saved_at = time.perf_counter()
