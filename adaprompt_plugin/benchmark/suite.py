"""The benchmark's parts, each of which gives one table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch

from ..engine.checks import check_config
from ..errors import require_count
from ..evaluation.table import text_table
from .timing import Chunks, Timing, find_chunks, in_new_process, run_once, time_rounds, time_sweep
from .workload import BATCH, Workload, names_of

SHORT_STREAM = 100  # Batches.


@dataclass
class Suite:
    backbone: dict[str, Any]
    methods: Sequence[str]
    class_counts: Sequence[int]
    rounds: int
    batches: int  # In each round.

    def __post_init__(self) -> None:
        require_count('--rounds', self.rounds)
        require_count('--batches', self.batches)
        for method, count in product(self.methods, self.class_counts):
            names_of(count)
            check_config(Workload(self.backbone, method, count).config(1, ''))

    @cached_property
    def chunks(self) -> Chunks:
        return in_new_process(find_chunks, self.backbone, True)

    def classes(self) -> str:
        rows = [
            row
            for count, method in product(self.class_counts, self.methods)
            for row in self._against_bare(Workload(self.backbone, method, count))
        ]
        return self._table('Our loop over bare encoding, in float32', rows)

    def amp(self) -> str:
        if len(self.chunks) == 1:
            return 'This processor has no bfloat16 arithmetic, so --amp was not timed.'
        rows = self._against_bare(Workload(self.backbone, amp=True))
        return self._table('Our loop with --amp over bare encoding', rows)

    def stored(self) -> str:
        workload = Workload(self.backbone)
        encoded, stored = (self._time(replace(workload, stored=on)) for on in (False, True))
        # The two ran one after the other, so each is taken against its own bare encoding.
        ratios = [np.divide(timing.ours, timing.bare[None]) for timing in (encoded, stored)]
        return (
            f'Stored features, 10 classes: {1 / np.median(stored.ours):,.0f} images/s against '
            f'{1 / np.median(encoded.ours):,.1f}, or {_spread(np.divide(*ratios), ".1f")} '
            'times as many.'
        )

    def length(self) -> str:
        """On the demo's model, which is too small to hide what the loop itself costs."""
        workload = Workload(dict(type='DemoCLIP'))
        in_new_process(run_once, workload, 1)  # It may have to be trained first.
        rows = []
        for batches in (SHORT_STREAM, 10 * SHORT_STREAM) * 2:
            record = in_new_process(run_once, workload, batches)
            milliseconds = 1000 * record['seconds'] / record['images']
            memory = record['peak_memory'] / 2**20
            rows.append((f'{batches * BATCH:,}', f'{milliseconds:.3f}', f'{memory:,.0f}'))
        table = text_table(rows, ['images', 'ms an image', 'peak MiB'])
        return f"Ten times the images, on the demo's model\n{table}"

    def workers(self) -> str:
        turns = [2] + [1, 2] * min(self.rounds, 3)  # The first is a warm-up.
        _, *seconds = in_new_process(time_sweep, Workload(self.backbone), 1, turns)
        speedup = _spread(np.divide(seconds[::2], seconds[1::2]), '.2f')
        return f'A sweep on two one-thread CPU workers: {speedup} times as fast as on one.'

    def _time(self, workload: Workload) -> Timing:
        chunks = self.chunks if workload.amp else {None: self.chunks[None]}
        return in_new_process(time_rounds, workload, chunks, self.rounds, self.batches)

    def _against_bare(self, workload: Workload) -> list[tuple[Any, ...]]:
        timing = self._time(workload)
        shares = [*timing.shares, 1 - sum(timing.shares)]
        return [
            (
                workload.method,
                workload.classes,
                f'{str(dtype or torch.float32).removeprefix("torch.")}, {self.chunks[dtype]}',
                _spread(np.divide(timing.ours, bare), '.2f'),
                f'{1 / np.median(timing.ours):,.1f}',
                f'{timing.peak_memory / 2**30:.2f}',
                *(f'{share:.1%}' for share in shares),
            )
            for dtype, bare in timing.bare.items()
        ]

    def _table(self, title: str, rows: list[tuple[Any, ...]]) -> str:
        header = ['method', 'classes', 'bare, chunk', 'ratio (range)', 'images/s', 'peak GiB']
        return f'{title}\n' + text_table(rows, [*header, 'data', 'encoding', 'the rest'])


def _spread(values: np.ndarray, style: str) -> str:
    return f'{np.median(values):{style}} ({values.min():{style}} to {values.max():{style}})'
