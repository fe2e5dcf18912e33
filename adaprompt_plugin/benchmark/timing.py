"""Timing the real test loop, in a process of its own so that its peak memory is its own."""

import logging
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..evaluation.record import FILE_NAME, Record, read_record
from ..registry import MODELS, RUNNERS, build
from ..sweeps.experiment import Experiment
from ..sweeps.sweep import Sweep
from .bare import bare_seconds, best_chunk, now
from .workload import BATCH, Workload, fill_memory

Result = TypeVar('Result')
Chunks = Mapping[torch.dtype | None, int]  # The best for bare encoding, by precision.
GPU_LEAD_IN = 32  # Batches, enough to use up what was read ahead during a pause.


@dataclass
class Timing:
    """Seconds for each image, one value a round."""

    ours: list[float] = field(default_factory=list)
    bare: dict[torch.dtype | None, list[float]] = field(default_factory=dict)
    shares: list[float] = field(default_factory=list)  # Of our time: data, and encoding.
    peak_memory: int = 0


class Stopwatch(Hook):
    """Times rounds of `batches`, and pauses the loop after each to time bare encoding."""

    def __init__(self, batches: int, lead_in: int, chunks: Chunks, bare_images: int) -> None:
        self.batches, self.lead_in = batches, lead_in
        self.chunks, self.bare_images = chunks, bare_images
        self.timing = Timing(bare={dtype: [] for dtype in chunks})
        self.spent, self.started = np.zeros(3), np.zeros(3)  # In all, on data, and on encoding.

    def after_test_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        """Batch 0 is a warm-up."""
        backbone, period = runner.model.backbone, self.lead_in + self.batches
        counters = runner.test_loop.dataloader.loader.seconds

        def clocks() -> np.ndarray:
            return np.array([now(backbone.device), counters['data'], counters['encode']])

        if not batch_idx:
            fill_memory(runner.model)
        elif batch_idx % period == 0:
            seconds = clocks() - self.started
            self.spent += seconds
            self.timing.ours.append(seconds[0] / (self.batches * BATCH))
            for dtype, chunk in self.chunks.items():
                bare = bare_seconds(backbone, dtype, chunk, self.bare_images)
                self.timing.bare[dtype].append(bare)
        if batch_idx % period == self.lead_in:
            self.started = clocks()


def in_new_process(function: Callable[..., Result], *args: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as process:
        return process.submit(_quietly, function, *args).result()


def _quietly(function: Callable[..., Result], *args: Any) -> Result:
    logging.disable(logging.WARNING)  # Random weights are fine for timing.
    multiprocessing.set_start_method(None, force=True)  # Else mmengine warns as it sets its own.
    return function(*args)


def find_chunks(backbone_cfg: Mapping[str, Any], amp: bool) -> Chunks:
    """For float32, and for mixed precision if it is asked for and the device has it."""
    backbone = build(MODELS, backbone_cfg).to(get_device())
    backbone.set_amp(amp)
    precisions = dict.fromkeys([None, backbone.amp_dtype])
    return {dtype: best_chunk(backbone, dtype) for dtype in precisions}


def time_rounds(workload: Workload, chunks: Chunks, rounds: int, batches: int) -> Timing:
    lead_in = GPU_LEAD_IN if torch.cuda.is_available() else 0
    # Stored features go by so fast that a round needs more of them.
    own = max(batches, 50) if workload.stored else batches
    stopwatch = Stopwatch(own, lead_in, chunks, batches * BATCH)
    with tempfile.TemporaryDirectory() as folder:
        os.environ['ADAPROMPT_CACHE'] = folder
        if workload.stored:
            RUNNERS.build(workload.config(1, f'{folder}/fill')).test()
        record = run_once(workload, 1 + rounds * (lead_in + own), stopwatch)
    if workload.stored and record['stored_images'] < BATCH * rounds * own:
        raise RuntimeError('The store did not serve the images, so this would time something else.')
    timing, spent = stopwatch.timing, stopwatch.spent
    timing.shares = list(spent[1:] / spent[0])
    timing.peak_memory = record['peak_memory']
    return timing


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


def time_sweep(workload: Workload, batches: int, workers: list[int]) -> list[float]:
    """Seconds for a sweep of four streams, with each number of one-thread CPU workers in turn."""
    os.environ.update(OMP_NUM_THREADS='1', CUDA_VISIBLE_DEVICES='')
    with open(os.devnull, 'w') as nowhere:  # The workers' accuracy, and their warnings about it.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere.fileno(), stream.fileno())
    seconds = []
    for count in workers:
        with tempfile.TemporaryDirectory() as folder:
            workload.config(batches, folder).dump(path := f'{folder}/workload.py')
            started = time.perf_counter()
            sweep = Sweep(Experiment.read(path, range(4), {}), Path(folder), None, fetch=False)
            sweep.run(count)
            seconds.append(time.perf_counter() - started)
            if sweep.left:
                raise RuntimeError(sweep.left[0].error)
    return seconds
