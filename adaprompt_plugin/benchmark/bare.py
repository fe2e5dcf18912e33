"""The floor: open_clip's `encode_image` on tensors that are ready on the device."""

import time

import torch

from ..backbones import OpenCLIP
from .workload import BATCH

CHUNKS = dict(cpu=(2, 4, 8, 16, 32), cuda=(32, 64, 128, 256))
TURNS = 4  # Of each chunk size, before one is dropped.


def now(device: torch.device) -> float:
    if device.type == 'cuda':
        torch.cuda.synchronize(device)
    return time.perf_counter()


@torch.no_grad()
def bare_seconds(backbone: OpenCLIP, dtype: torch.dtype | None, chunk: int, images: int) -> float:
    """For each image."""
    device, size = backbone.device, backbone.preprocess_cfg['size']
    pixels = torch.randn(chunk, 3, *((size, size) if isinstance(size, int) else size)).to(device)
    calls = -(-images // chunk)
    started = now(device)
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        for _ in range(calls):
            backbone.clip.encode_image(pixels)
    return (now(device) - started) / (calls * chunk)


def best_chunk(backbone: OpenCLIP, dtype: torch.dtype | None) -> int:
    """The sizes take short turns and the slowest drops out, since a machine's speed wanders."""
    on_gpu = backbone.device.type == 'cuda'
    chunks, images = (CHUNKS['cuda'], 16 * BATCH) if on_gpu else (CHUNKS['cpu'], BATCH // 8)
    for chunk in chunks:  # A warm-up.
        bare_seconds(backbone, dtype, chunk, 1)
    totals = dict.fromkeys(chunks, 0.0)
    while len(totals) > 1:
        for chunk in [*totals] * TURNS:
            totals[chunk] += bare_seconds(backbone, dtype, chunk, images)
        del totals[max(totals, key=totals.__getitem__)]
    return next(iter(totals))
