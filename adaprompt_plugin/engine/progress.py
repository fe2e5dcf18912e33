"""Speed, time left and memory."""

import resource
import sys
import time
from datetime import timedelta

import torch


class Pace:
    """Counts images, and says when it is time to tell the user."""

    def __init__(self, total: int, interval: float = 10) -> None:
        self.total, self.interval = total, interval
        self.done = 0
        self._started = self._told = time.perf_counter()

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    @property
    def rate(self) -> float:
        return self.done / self.elapsed

    def advance(self, images: int) -> bool:
        self.done += images
        return time.perf_counter() - self._told >= self.interval

    def line(self, data_seconds: float) -> str:
        self._told = time.perf_counter()
        left = timedelta(seconds=round((self.total - self.done) / self.rate))
        return (
            f'{self.done:,}/{self.total:,} images, {self.rate:,.1f} images/s '
            f'(data time {data_seconds / self.elapsed:.0%}), {left} left'
        )


def peak_memory(device: torch.device) -> int:
    """Bytes: the most that torch has held on a GPU, or that the process has held."""
    if device.type == 'cuda':
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == 'darwin' else 1024 * peak


def hardware(device: torch.device) -> str:
    if device.type == 'cuda':
        return torch.cuda.get_device_name(device)
    return f'CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads'
