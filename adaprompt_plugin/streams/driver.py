"""The one loop over batches, behind the test loop, `adaprompt predict` and the inferencer."""

import time
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from typing import Any

from ..utils.signals import StopRequest
from .loader import Batch


class Progress:
    """Counts images, and reports the speed and the time left every `interval` seconds."""

    def __init__(self, total: int, tell: Callable[[str], None], interval: float = 10) -> None:
        self.total, self.tell, self.interval = total, tell, interval
        self.done = 0
        self._started = self._told = time.perf_counter()

    def advance(self, images: int, data_seconds: float, at_once: bool) -> None:
        self.done += images
        now = time.perf_counter()
        if at_once or now - self._told >= self.interval:
            self._told, elapsed = now, now - self._started
            left = timedelta(seconds=round((self.total - self.done) * elapsed / self.done))
            self.tell(
                f'{self.done:,}/{self.total:,} images, {self.done / elapsed:,.1f} images/s '
                f'(data time {data_seconds / elapsed:.0%}), {left} left'
            )


def drive(
    loader: Any,
    predict: Callable[[Batch], bool | None],
    progress: Progress | None = None,
    stop: StopRequest | None = None,
    enough: Callable[[], bool] | None = None,
) -> None:
    """Call `predict` on each batch, until a signal arrives or `enough()` returns True.

    If `predict` returns True, progress is reported at once. However the loop ends, the loader's
    workers are shut down and its new features are written to the cache.
    """
    waited = loader.seconds['data']
    with closing(iter(loader)) as batches:
        for batch in batches:
            milestone = bool(predict(batch))
            if progress:
                progress.advance(len(batch['samples']), loader.seconds['data'] - waited, milestone)
            if (stop and stop.signal) or (enough and enough()):
                return
