"""Batches ready for a method: read ahead, moved to the device, and encoded or looked up."""

import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .reader import BatchReader

Batch = dict[str, Any]
MOST_WORKERS = 12


class BatchLoader:
    """Yields one dict for each array in `batches`.

    It has `samples`, the rows that could be read, and `errors` for the others. `features` come
    from the store or from `encode`. `inputs` are the plain views as uint8 RGB, unless some were
    never decoded.

    Args:
        encode: From pixels to features. None leaves that to the method.
        workers: Processes that read ahead. By default none on a CPU, whose cores are busy
            encoding, and enough to keep a GPU fed.
    """

    def __init__(
        self,
        reader: BatchReader,
        batches: Sequence[np.ndarray],
        encode: Callable[[Tensor], Tensor] | None,
        device: torch.device,
        workers: int | None = None,
        dataset: Any = None,
    ) -> None:
        self.reader, self.batches, self.encode, self.device = reader, batches, encode, device
        self.dataset = dataset  # mmengine's loops look for it here.
        self.on_gpu = device.type == 'cuda'
        if workers is None:
            workers = min(MOST_WORKERS, _cores() - 1, len(batches) // 2) if self.on_gpu else 0
        self.workers = workers
        self.seconds: dict[str, float] = Counter()  # type: ignore[assignment]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Generator[Batch, None, None]:
        try:
            with closing(self._read()) as read:
                yield from self._overlapped(read) if self.on_gpu else self._in_turn(read)
        finally:
            if self.reader.store:
                self.reader.store.flush()

    def _read(self) -> Generator[Batch, None, None]:
        loader: DataLoader[Batch] = DataLoader(
            self.reader,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self.batches,
            collate_fn=dict,
            num_workers=self.workers,
            pin_memory=self.on_gpu,
            worker_init_fn=_ignore_signals,
            generator=torch.Generator(),  # Leaves the global generator alone.
        )
        iterator = iter(loader)
        try:
            for samples in self.batches:
                start = time.perf_counter()
                batch = next(iterator)
                self.seconds['data'] += time.perf_counter() - start
                yield dict(batch, samples=samples)
        finally:
            if self.workers:  # They ignore the SIGTERM that would end them at exit.
                iterator._shutdown_workers()  # type: ignore[attr-defined]

    def _in_turn(self, read: Iterator[Batch]) -> Iterator[Batch]:
        return (self._assemble(self._encode(batch)) for batch in read)

    def _overlapped(self, read: Iterator[Batch]) -> Iterator[Batch]:
        """The GPU encodes the next batch while the host takes the method through this one."""
        main, side = torch.cuda.current_stream(self.device), torch.cuda.Stream(self.device)
        side.wait_stream(main)
        previous = None
        for batch in read:
            main.wait_stream(side)
            with torch.cuda.stream(side):
                self._encode(batch)
            if 'fresh' in batch:
                batch['fresh'].record_stream(main)
            if previous:
                yield self._assemble(previous)
            previous = batch
        main.wait_stream(side)
        if previous:
            yield self._assemble(previous)

    def _encode(self, batch: Batch) -> Batch:
        if batch['inputs'] is not None:
            batch['inputs'] = batch['inputs'].movedim(-1, -3)
            if self.encode:
                start = time.perf_counter()
                with torch.no_grad():
                    batch['fresh'] = self.encode(batch['inputs'].to(self.device, non_blocking=True))
                self.seconds['encode'] += time.perf_counter() - start
        return batch

    def _assemble(self, batch: Batch) -> Batch:
        positions = batch['decoded'] + batch['found']
        ready = dict(samples=batch['samples'][sorted(positions)], errors=batch['errors'])
        if batch['decoded'] and not batch['found']:
            ready['inputs'] = batch['inputs'][:, 0] if self.reader.views > 1 else batch['inputs']
        parts = [batch[key].to(self.device) for key in ('fresh', 'stored') if _has(batch, key)]
        if parts:
            ready['features'] = torch.cat(parts)[np.argsort(positions)]
        if self.reader.store and 'fresh' in batch and all(batch['places'].values()):
            self.reader.store.add(list(batch['places'].values()), batch['fresh'].cpu().numpy())
        ready['stored_images'] = len(batch['found'])
        return ready


def _has(batch: Batch, key: str) -> bool:
    return batch.get(key) is not None


def _cores() -> int:
    """This rank's share of the cores that the process may use."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count()
    return max(1, (usable or 1) // int(os.environ.get('LOCAL_WORLD_SIZE', 1)))


def _ignore_signals(_worker: int) -> None:
    """Slurm and Ctrl-C signal every process. The main one must live to save its work."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
