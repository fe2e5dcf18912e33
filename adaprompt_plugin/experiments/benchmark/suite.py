"""The benchmark's parts, each of which gives one table."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...config.checks import check_config
from ...evaluation.table import text_table
from ...utils.errors import require_count
from . import fitting, peers, reviewing, shards, sharing, timing
from .gpu import throughput
from .photos import time_commands
from .timing import Chunks, Stopwatch, in_new_process, spread
from .workload import BATCH, Workload, names_of

SHORT_STREAM = 100  # Batches.


@dataclass
class Suite:
    backbone: dict[str, Any]
    methods: Sequence[str]
    class_counts: Sequence[int]
    rounds: int
    batches: int  # In each round.
    photo_count: int
    image_count: int  # In the parts `review` and `fit`.

    def __post_init__(self) -> None:
        require_count('--rounds', self.rounds)
        require_count('--batches', self.batches)
        require_count('--photos', self.photo_count)
        require_count('--images', self.image_count, least=reviewing.CLASSES)
        for method, count in product(self.methods, self.class_counts):
            names_of(count)
            check_config(Workload(self.backbone, method, count).config(1, ''))

    @cached_property
    def chunks(self) -> Chunks:
        return in_new_process(timing.fastest_chunks, self.backbone)

    def classes(self) -> str:
        return f'Our loop over bare encoding, in float32\n{self._against_bare(self._workloads())}'

    def fast(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            peer, remark = None, 'For a peer on a CPU, pip install onnxruntime onnxscript.'
            if peers.installed() and not torch.cuda.is_available():
                peer = in_new_process(peers.fastest_peer, self.backbone, Path(folder))
                remark = 'The peer is the quicker of ONNX Runtime in float32 and in int8.'
            table = self._against_bare(self._workloads(fast=True), peer)
        return f'Our loop with --fast over bare encoding\n{table}\n{remark}'

    def photos(self) -> str:
        theirs, ours = time_commands(self.backbone, self.photo_count, min(self.rounds, 3)).T
        return (
            f'predict --fast on {self.photo_count:,} JPEGs of 12 megapixels: '
            f"{np.median(ours):,.0f} s against a plain script's {np.median(theirs):,.0f}, or "
            f'{spread(theirs / ours, ".2f")} times as fast.'
        )

    def review(self) -> str:
        times = in_new_process(reviewing.time_review, self.backbone, self.image_count)
        return (
            f'A review of {self.image_count:,} encoded images of {reviewing.CLASSES} classes '
            f'has its first question after {times.opening:.1f} s, besides loading the model.\n'
            f'Saving an answer and choosing the next question takes '
            f'{spread(1000 * np.array(times.turns), ",.0f")} ms, while fits of '
            f'{spread(np.array(times.fits[1:]), ".1f")} s run in the background. '
            f'The first fit takes {times.fits[0]:.0f} s.'
        )

    def fit(self) -> str:
        return fitting.report(self.backbone, self.image_count)

    def shards(self) -> str:
        return shards.report(self.backbone, self.rounds)

    def sharing(self) -> str:
        return sharing.report(self.backbone, self.rounds)

    def gpu(self) -> str:
        return throughput.report(self.backbone, self.rounds)

    def amp(self) -> str:
        if len(self.chunks) == 1:
            return 'This processor has no bfloat16 arithmetic, so --amp was not timed.'
        table = self._against_bare([Workload(self.backbone, amp=True)])
        return f'Our loop with --amp over bare encoding\n{table}'

    def stored(self) -> str:
        encoded, cached = (self._time(Workload(self.backbone, cached=on)) for on in (False, True))
        # The two runs were not simultaneous, so we normalise each by its own bare encoding.
        ratios = [np.divide(watch.ours, watch.bare[None]) for watch in (encoded, cached)]
        return (
            f'Cached features, 10 classes: {1 / np.median(cached.ours):,.0f} images/s against '
            f'{1 / np.median(encoded.ours):,.1f}, or {spread(np.divide(*ratios), ".1f")} '
            'times as many.'
        )

    def length(self) -> str:
        """Time long streams on the demo's model, which is too small to hide the loop's cost."""
        workload = Workload(dict(type='DemoCLIP'))
        in_new_process(timing.run_once, workload, 1)  # It may have to be trained first.
        rows = []
        for batches in (SHORT_STREAM, 10 * SHORT_STREAM) * 2:
            record = in_new_process(timing.run_once, workload, batches)
            milliseconds = 1000 * record['seconds'] / record['images']
            memory = record['peak_memory'] / 2**20
            rows.append((f'{batches * BATCH:,}', f'{milliseconds:.3f}', f'{memory:,.0f}'))
        table = text_table(rows, ['images', 'ms an image', 'peak MiB'])
        return f"Ten times the images, on the demo's model\n{table}"

    def workers(self) -> str:
        turns = [2] + [1, 2] * min(self.rounds, 3)  # The first is a warm-up.
        _, *seconds = in_new_process(timing.time_sweep, Workload(self.backbone), turns)
        speedup = spread(np.divide(seconds[::2], seconds[1::2]), '.2f')
        return f'A sweep on two one-thread CPU workers: {speedup} times as fast as on one.'

    def _workloads(self, fast: bool = False) -> list[Workload]:
        pairs = product(self.class_counts, self.methods)
        return [Workload(self.backbone, method, count, fast=fast) for count, method in pairs]

    def _time(self, workload: Workload, peer: peers.Peer | None = None) -> Stopwatch:
        chunks = self.chunks if workload.amp else {None: self.chunks[None]}
        return in_new_process(timing.time_rounds, workload, chunks, self.rounds, self.batches, peer)

    def _against_bare(self, workloads: list[Workload], peer: peers.Peer | None = None) -> str:
        rows, towers = [], set()
        for workload in workloads:
            watch = self._time(workload, peer)
            towers |= {f'Our tower: {watch.tower}.'} if watch.tower else set()
            data, encoding = watch.spent[1:] / watch.spent[0]
            shares = [f'{share:.1%}' for share in (data, encoding, 1 - data - encoding)]
            speed, peak = f'{1 / np.median(watch.ours):,.1f}', f'{watch.peak_memory / 2**30:.2f}'
            rivals = {
                f'{str(dtype or "float32").removeprefix("torch.")}, {self.chunks[dtype]}': bare
                for dtype, bare in watch.bare.items()
            }
            if peer:
                rivals[f'{peer.name}, {peers.CHUNK}'] = watch.peers
            for rival, bare in rivals.items():
                ratio = spread(np.divide(watch.ours, bare), '.2f')
                rows.append([workload.method, workload.classes, rival, ratio, speed, peak, *shares])
        header = ['method', 'classes', 'bare, chunk', 'ratio (range)', 'images/s', 'peak GiB']
        return '\n'.join([text_table(rows, [*header, 'data', 'encoding', 'the rest']), *towers])
