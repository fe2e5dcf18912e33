"""Timing the real test loop, in a process of its own so that its peak memory is its own."""

import logging
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...backbones import OpenCLIP
from ...evaluation.record import FILE_NAME, Record, read_record
from ...registry import MODELS, RUNNERS, build
from ..sweeps.experiment import Experiment
from ..sweeps.sweep import Sweep
from ..sweeps.worker import output_to
from .peers import Peer
from .workload import BATCH, Workload, fill_memory

# The fastest chunk size for bare encoding at each precision.
Chunks = Mapping[torch.dtype | None, int]
CHUNK_SIZES = dict(cpu=(2, 4, 8, 16, 32), cuda=(32, 64, 128, 256))
TURNS = 2  # Each chunk size is timed this many times before the slower half is dropped.
PROCESSES = multiprocessing.get_context('spawn')
GPU_LEAD_IN = 32  # Untimed batches, which use up what was read ahead during a pause.


@dataclass(eq=False)
class Stopwatch(Hook):
    """Times rounds of `batches`, and pauses the loop after each to time bare encoding.

    A GPU encodes while the host goes on, so the loader's timer sees only the launch. There the
    shares of time come from one more round, which waits for the GPU after each encoding.
    """

    rounds: int
    batches: int
    lead_in: int
    chunks: Chunks
    bare_images: int
    peer: Peer | None = None
    tower: str | None = None  # The tower that `--fast` chose.
    peak_memory: int = 0  # It is set when the run has ended.

    def __post_init__(self) -> None:
        # Seconds for each image, one value a round.
        self.ours: list[float] = []
        self.peers: list[float] = []
        self.bare: dict[torch.dtype | None, list[float]] = {dtype: [] for dtype in self.chunks}
        self.spent, self.started = np.zeros(3), np.zeros(3)  # In all, on data, and on encoding.

    def before_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if not batch_idx and 'features' in data_batch:
            fill_memory(runner.model, data_batch['features'])

    def after_test_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        backbone, period = runner.model.backbone, self.lead_in + self.batches
        counters = runner.test_loop.dataloader.seconds

        def clocks() -> np.ndarray:
            return np.array([now(backbone.device), counters['data'], counters['encode']])

        ends_round = batch_idx and batch_idx % period == 0  # The first batch is a warm-up.
        if ends_round and len(self.ours) == self.rounds:
            self.spent = clocks() - self.started
        elif ends_round:
            seconds = clocks() - self.started
            self.spent += seconds
            self.ours.append(seconds[0] / (self.batches * BATCH))
            for dtype, chunk in self.chunks.items():
                self.bare[dtype].append(time_bare(backbone, dtype, chunk, self.bare_images))
            if self.peer:
                self.peers.append(self.peer.seconds(self.bare_images))
            if len(self.ours) == self.rounds and backbone.device.type == 'cuda':
                backbone.register_forward_hook(lambda *_: torch.cuda.synchronize(backbone.device))
        if batch_idx % period == self.lead_in:
            self.started = clocks()


def now(device: torch.device) -> float:
    if device.type == 'cuda':
        torch.cuda.synchronize(device)
    return time.perf_counter()


@torch.no_grad()
def time_bare(backbone: OpenCLIP, dtype: torch.dtype | None, chunk: int, images: int) -> float:
    """Seconds for each image in open_clip's `encode_image`, on tensors ready on the device."""
    device, size = backbone.device, backbone.preprocess_cfg['size']
    pixels = torch.randn(chunk, 3, *((size, size) if isinstance(size, int) else size)).to(device)
    calls, started = math.ceil(images / chunk), now(device)
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        for _ in range(calls):
            backbone.clip.encode_image(pixels)
    return (now(device) - started) / (calls * chunk)


def fastest_chunks(backbone_cfg: Mapping[str, Any]) -> Chunks:
    """The fastest chunk size for float32, and for mixed precision if the device has it."""
    backbone = build(MODELS, backbone_cfg).to(get_device())
    backbone.set_amp(True)
    kind, images = ('cuda', 16 * BATCH) if backbone.device.type == 'cuda' else ('cpu', BATCH // 8)
    fastest = {}
    for dtype in dict.fromkeys([None, backbone.amp_dtype]):
        totals = dict.fromkeys(CHUNK_SIZES[kind], 0.0)
        for chunk in totals:  # A warm-up.
            time_bare(backbone, dtype, chunk, 1)
        while len(totals) > 1:  # The sizes take short turns, since a machine's speed wanders.
            for chunk in [*totals] * TURNS:
                totals[chunk] += time_bare(backbone, dtype, chunk, images)
            ranked = sorted(totals, key=totals.__getitem__)
            totals = {chunk: totals[chunk] for chunk in ranked[: math.ceil(len(ranked) / 2)]}
        (fastest[dtype],) = totals
    return fastest


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, PROCESSES, _silence) as process:
        return process.submit(function, *args).result()


def _silence() -> None:
    logging.disable(logging.WARNING)  # Random weights are fine for timing.
    multiprocessing.set_start_method(None, force=True)  # Else mmengine warns as it sets its own.


def time_rounds(
    workload: Workload, chunks: Chunks, rounds: int, batches: int, peer: Peer | None
) -> Stopwatch:
    on_gpu = torch.cuda.is_available()
    lead_in = GPU_LEAD_IN if on_gpu else 0
    # Cached features are so fast that a round needs more batches.
    own = max(batches, 50) if workload.cached else batches
    if workload.fast and {'stages', 'memory'} & set(workload.config(1, '').model):
        own = max(own, 4)  # Stages are fitted on every fourth batch, and each round needs a fit.
    stopwatch = Stopwatch(rounds, own, lead_in, chunks, batches * BATCH, peer)
    with tempfile.TemporaryDirectory() as folder:
        os.environ['ADAPROMPT_CACHE'] = folder
        if workload.cached:
            RUNNERS.build(workload.config(1, f'{folder}/fill')).test()
        record = run_once(workload, 1 + (rounds + on_gpu) * (lead_in + own), stopwatch)
    if workload.cached and record['stored_images'] < BATCH * rounds * own:
        raise RuntimeError('The cache did not serve the images, so this would time something else.')
    stopwatch.peak_memory, stopwatch.tower = record['peak_memory'], record['settings'].get('fast')
    return stopwatch


def run_once(workload: Workload, batches: int, *hooks: Hook) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        runner = RUNNERS.build(cfg := workload.config(batches, folder))
        for hook in hooks:
            runner.register_hook(hook, 'LOWEST')
        runner.test()
        record = read_record(Path(folder, FILE_NAME))
    if 'buffer' in cfg.model and record['updates'] < batches:
        raise RuntimeError('Some batches brought no update, so this would time too little work.')
    return record


def time_sweep(workload: Workload, workers: list[int]) -> list[float]:
    """Seconds for a sweep of four streams, with each number of one-thread CPU workers in turn."""
    os.environ.update(OMP_NUM_THREADS='1', CUDA_VISIBLE_DEVICES='')
    seconds = []
    for count in workers:
        with tempfile.TemporaryDirectory() as folder, output_to(Path(os.devnull)):
            workload.config(1, folder).dump(path := f'{folder}/workload.py')
            started = time.perf_counter()
            sweep = Sweep(Experiment.read(path, range(4), {}), Path(folder), fetch=False)
            sweep.run(count)
            seconds.append(time.perf_counter() - started)
            if sweep.left:
                raise RuntimeError(sweep.left[0].error)
    return seconds


def spread(values: np.ndarray, style: str) -> str:
    """The median and the range."""
    return f'{np.median(values):{style}} ({values.min():{style}} to {values.max():{style}})'
