"""Batches ready for a method: read ahead, moved to the device, and encoded or looked up."""

import multiprocessing
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from more_itertools import chunked
from torch import Tensor
from torch.utils.data import DataLoader

from ..utils.signals import SIGNALS
from .gpu_decoding import GpuDecoder
from .reader import BatchReader, Unreadable

MOST_WORKERS = 12
LARGE_BATCH = 256  # With a `GpuDecoder`, this many images go through the image tower at once.

Group = list[dict[str, Any]]  # Batches from the reader that are encoded together.


class Batch(dict[str, Any]):
    """mmpretrain's `inputs` and `data_samples`, with `samples`: (domain, row, label) of each image.

    If the features came from the cache, or the GPU decoded the files, `inputs` is decoded only
    when it is first accessed.
    """

    reader: BatchReader

    @property
    def rows(self) -> np.ndarray:
        """Each image's position in its domain."""
        return self['samples'][:, 1]

    def __missing__(self, key: str) -> Tensor:
        if key != 'inputs':
            raise KeyError(key)
        reader = replace(self.reader, cache=None, views=1, gpu_decode=False)
        self[key] = reader[self['samples']][key]
        return self[key]

    def __contains__(self, key: object) -> bool:
        return key == 'inputs' or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


@dataclass
class BatchLoader:
    """Yields a `Batch` for each array in `batches`, with the result of `prepare` on its pixels.

    Args:
        prepared: The key under which a batch holds that result.
        options: Arguments of torch's DataLoader. By default there are no workers on a CPU, whose
            cores are busy encoding, and enough to keep a GPU fed.
        on_unreadable: If given, it is called for each unreadable image, which is then skipped.
        decoder: It decodes the files that a reader with `gpu_decode` leaves to the GPU.
    """

    reader: BatchReader
    batches: Sequence[np.ndarray]
    prepare: Callable[[Tensor], Tensor]
    prepared: str
    device: torch.device
    options: dict[str, Any] = field(default_factory=dict)
    on_unreadable: Callable[[Unreadable], None] | None = None
    decoder: GpuDecoder | None = None
    # Host seconds for 'data' and 'encode'. They include GPU work only if `prepare` waits for it.
    seconds: Any = field(default_factory=Counter)

    def __iter__(self) -> Generator[Batch, None, None]:
        try:
            with closing(self._read()) as read:
                on_gpu, groups = self.device.type == 'cuda', chunked(read, self._group_size())
                done = self._overlapped(groups) if on_gpu else map(self._encode, groups)
                for encoded in chain.from_iterable(done):
                    if (batch := self._assemble(encoded))['data_samples']:
                        yield batch
        finally:
            if self.reader.cache:
                self.reader.cache.flush()
                self.reader.catalog.save()

    def _read(self) -> Generator[dict[str, Any], None, None]:
        on_gpu = self.device.type == 'cuda'
        workers = min(default_workers(), len(self.batches) // 2) if on_gpu else 0
        options = {'num_workers': workers, **self.options}
        # A daemon, such as a task queue's worker, cannot have children.
        if multiprocessing.current_process().daemon:
            options = dict(num_workers=0)
        options['pin_memory'] = on_gpu and options.get('pin_memory', True)
        options['worker_init_fn'] = partial(_start_worker, options.get('worker_init_fn'))
        iterator: Any = iter(
            DataLoader(
                self.reader,  # type: ignore[arg-type]
                batch_size=None,
                sampler=self.batches,
                collate_fn=dict,
                generator=torch.Generator(),  # This keeps the global generator unchanged.
                **options,
            )
        )
        try:
            for _ in self.batches:
                start = time.perf_counter()
                batch = next(iterator)
                self.seconds['data'] += time.perf_counter() - start
                yield batch
        finally:
            if options['num_workers']:  # Our workers ignore the SIGTERM that torch sends at exit.
                iterator._shutdown_workers()

    def _group_size(self) -> int:
        """The method keeps its own batch size, since its results depend on that."""
        if not (self.decoder and self.batches):
            return 1
        return max(1, LARGE_BATCH // (len(self.batches[0]) * self.reader.views))

    def _overlapped(self, groups: Iterable[Group]) -> Iterator[Group]:
        """Encode the next group on the GPU while the method processes the current one."""
        main, side = torch.cuda.current_stream(self.device), torch.cuda.Stream(self.device)
        side.wait_stream(main)
        previous: Group = []
        for group in groups:
            main.wait_stream(side)
            with torch.cuda.stream(side):
                self._encode(group)
            for batch in group:
                if self.prepared in batch:
                    batch[self.prepared].record_stream(main)
            yield previous
            previous = group
        main.wait_stream(side)
        yield previous

    def _encode(self, group: Group) -> Group:
        if new := [batch for batch in group if 'addresses' in batch]:
            start = time.perf_counter()
            parts = list(map(self._pixels, new))
            prepared = self.prepare(torch.cat(parts) if len(parts) > 1 else parts[0])
            for batch, own in zip(new, prepared.split(list(map(len, parts))), strict=True):
                batch[self.prepared] = own
            self.seconds['encode'] += time.perf_counter() - start
        return group

    def _pixels(self, batch: dict[str, Any]) -> Tensor:
        """The pixels of the images that are not cached, on the device."""
        if not (self.decoder and 'encoded' in batch):
            return batch['inputs'].to(self.device, non_blocking=True)
        pixels, is_encoded = self.decoder(batch.pop('encoded')), batch.pop('is_encoded')
        if 'inputs' in batch:
            theirs = iter(batch.pop('inputs').to(self.device, non_blocking=True))
            ours = iter(pixels)
            pixels = torch.stack([next(ours if encoded else theirs) for encoded in is_encoded])
        # This is the layout of the reader's pixels. For another, the tower would be compiled again.
        return pixels.contiguous(memory_format=torch.channels_last)

    def _assemble(self, read: dict[str, Any]) -> Batch:
        for error in read.pop('errors'):
            if not (self.on_unreadable and isinstance(error, Unreadable)):
                raise error
            self.on_unreadable(error)
        self.reader.catalog.unsaved += read.pop('examined')
        cached, addresses = read.pop('cached'), read.pop('addresses', None)
        if self.reader.cache and addresses:
            self.reader.cache.add(addresses, read['features'].cpu().numpy())
        if cached:
            hit = np.isin(range(len(read['samples'])), list(cached))
            parts = [read['features']] if addresses else []
            parts.append(torch.from_numpy(np.stack(list(cached.values()))).to(self.device))
            read['features'] = torch.cat(parts)[hit.argsort(kind='stable').argsort()]
        if cached or self.reader.views > 1:
            read.pop('inputs', None)
        batch = Batch(read, stored_images=len(cached))
        batch.reader = self.reader
        return batch


def default_workers() -> int:
    """The processes that feed a GPU, unless the user says how many."""
    return min(MOST_WORKERS, _cores() - 1)


def _cores() -> int:
    """This rank's share of the cores that the process may use."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count()
    return max(1, (usable or 1) // int(os.environ.get('LOCAL_WORLD_SIZE', 1)))


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    """Make a worker ignore stop signals, so that it lives until the run has saved its work."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if then:
        then(worker)
