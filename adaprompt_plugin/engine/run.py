"""A run under way: its work directory, its predictions so far, their snapshots, and its end."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.runner import Runner
from mmpretrain.structures import DataSample

from ..cluster.ranks import Ranks
from ..config.defaults import differences
from ..config.description import RunDescription
from ..datasets.base import UNKNOWN
from ..evaluation.record import FILE_NAME, make_record, score_domains
from ..evaluation.table import results_table
from ..methods.core.state import State
from ..streams.loader import Batch
from ..streams.plan import Stream, assign_to_ranks, join
from ..utils.devices import device_notice, hardware, peak_memory
from ..utils.errors import UserError
from ..utils.log import info, warn
from . import purity, results, workdir
from .snapshots import Snapshots, describe_change

SCALAR_INTERVAL = 10  # In batches.


class Run:
    def __init__(self, runner: Runner, checkpoint: str | None) -> None:
        self.runner, self.model, self.loader = runner, runner.model, runner.test_dataloader
        self.work_dir, self.checkpoint = Path(runner.work_dir), checkpoint
        self.ranks = getattr(runner, 'ranks', None) or Ranks()
        self.names = [domain.name for domain in self.loader.samples.domains]
        self.settings = RunDescription.of(runner.cfg).loaded_settings(self.loader, checkpoint)
        self.keep_scores = bool(runner.test_evaluator.metrics)
        if self.loader.protocol.unknown and runner.cfg.get('test_evaluator'):
            raise UserError('Leave test_evaluator out: in an open set, some images have no label.')
        self.snapshots = Snapshots(self.work_dir, self.model, self.settings, self.keep_scores)
        self.held = ExitStack()
        self.stream: Stream | None = None
        self._images, self._unsaved = 0, False

    def begin(self, resume: bool) -> None:
        """Lock the work directory, and assign the unfinished streams to the ranks."""
        loader, ranks = self.loader, self.ranks
        info(device_notice(self.model.backbone.device))
        if changed := differences(ranks.share(self.settings), self.settings):
            raise UserError(
                f'The ranks disagree: rank 0 has {describe_change(changed)}. '
                'Give all the same seed, data and weights.'
            )
        ranks.wait()
        if ranks.rank == 0:
            self.held.enter_context(workdir.lock(self.work_dir))
            self.snapshots.remove_drafts()
            if not (resume and self.snapshots.paths()):
                workdir.set_aside(self.work_dir, self.checkpoint, self.runner.cfg.filename)
        ranks.wait()
        workdir.require_shared(self.work_dir)
        loader.plan()
        if resume:
            self.snapshots.resume(loader.streams)
            info(f'Resuming with {sum(s.images_done for s in loader.streams):,} images done.')
        ranks.wait()  # No rank may write a snapshot before all have read the same ones.
        self.sees_all = ranks.size == 1 and not any(stream.position for stream in loader.streams)
        if self.keep_scores and not self.sees_all and not hasattr(self.runner.test_loop, 'replays'):
            raise UserError('With --resume or ranks, only StreamLoop can feed test_evaluator.')
        if ranks.rank == 0:
            workdir.save_config(self.work_dir, self.runner.cfg, self.runner.timestamp)

        assigned = assign_to_ranks(loader.streams, ranks.size)
        loader.playing, self._busy_ranks = assigned[ranks.rank], sum(map(bool, assigned))
        if ranks.rank == 0 and 0 < self._busy_ranks < ranks.size:
            warn(
                f'There are fewer streams ({self._busy_ranks}) than ranks ({ranks.size}). The '
                'other ranks stay idle, since splitting a stream would change its result.'
            )
        self._clock, self._saved_at = self._method_time(), time.monotonic()

    def begin_batch(self, stream: Stream) -> None:
        self.stream, self._updates = stream, self.model.updates
        if stream.loading_seconds is not None:
            stream.loading_seconds += self._method_time() - self._clock

    def record(self, batch: Batch, outputs: Sequence[DataSample]) -> None:
        stream, images = self._stream(), len(outputs)
        scores = torch.stack([output.pred_score for output in outputs]).numpy()
        # A batch's updates count once for each domain in it.
        updates = np.zeros(images, dtype=np.int32)
        firsts = np.unique(batch['samples'][:, 0], return_index=True)[1]
        updates[firsts] = self.model.updates - self._updates
        seconds = self._method_time() - self._clock
        stream.record(
            predicted=scores.argmax(axis=1).astype(np.int32),
            confidence=scores.max(axis=1),
            before=torch.cat([output.pred_label_before for output in outputs]).int().numpy(),
            updates=updates,
            seconds=np.full(images, seconds / images, np.float32),
            **(dict(scores=scores) if self.keep_scores else {}),
        )
        purity.note_purity(stream, self.model, batch)
        self._clock = self._method_time()  # Tracking purity does not count as the method's time.
        stream.stored_images += batch['stored_images']
        self._images, self._unsaved = self._images + images, True
        self.domain_ends = stream.finished or stream.position in stream.resets
        if self.domain_ends or stream.position % SCALAR_INTERVAL == 0:
            name, accuracy = self._running_accuracy()
            scalars = {f'{name}/running_accuracy': accuracy, 'images_per_second': images / seconds}
            self.runner.visualizer.add_scalars(
                dict(scalars, updates=self.model.updates), self._images
            )
        if stream.finished:
            self.save()

    def status(self) -> str:
        return '{} at {:.1f}%'.format(*self._running_accuracy())

    def save(self, unless_within: float = 0) -> None:
        """Write the present stream's snapshot, unless one was written within those seconds."""
        if self._unsaved and time.monotonic() - self._saved_at >= unless_within:
            stream = self._stream()
            needed = not stream.finished or stream is self.loader.streams[-1]
            stream.state = State(self.model).get() if needed else None
            stream.peak_memory = max(stream.peak_memory, peak_memory(self.model.backbone.device))
            self.snapshots.save(stream)
            self._unsaved, self._saved_at = False, time.monotonic()

    def finished_streams(self) -> list[Stream]:
        """Return all streams of the run, including those that other ranks predicted."""
        for stream in self.loader.streams:
            if not stream.finished:
                self.snapshots.load(stream)
            if not stream.finished:
                raise UserError(f'{self.snapshots.folder} is not up to date. Go on with --resume.')
        return self.loader.streams

    def conclude(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Write and show the results, with the evaluator's `metrics`. Returns our scores."""
        self.ranks.wait()
        return self.ranks.share(self._conclude(metrics) if self.ranks.rank == 0 else {})

    def _conclude(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        streams, model = self.finished_streams(), self.model
        assert streams[-1].state
        State(model).set(streams[-1].state)  # One uninterrupted process would end in this state.
        if any('held' in stream.columns for stream in streams):
            for stream in streams:  # Some snapshots may lack these columns.
                purity.add_columns(stream)
        columns = join(streams)
        record = make_record(
            score_domains(columns, self.names),
            settings=self.settings,
            published_data=getattr(self.loader.dataset, 'published', False),
            hardware=hardware(model.backbone.device),
            peak_memory=max(stream.peak_memory for stream in streams),
            stored_images=sum(stream.stored_images for stream in streams),
            config=self.runner.cfg.pretty_text,
        )
        loading = [s.loading_seconds for s in streams if s.loading_seconds is not None]
        if self.loader.uses_cache() and len(loading) == len(streams):
            record['loading_seconds'] = sum(loading)
        # A finished run that is resumed keeps its record, which names the machine that did it.
        if self._busy_ranks or not results.has_results(self.work_dir):
            results.write_results(self.work_dir, record, columns, self.names, model)
        scalars = results.scalars(record)
        self.runner.visualizer.add_scalars(scalars, record['images'])
        info(f'{results_table(record)}\nSaved {self.work_dir / FILE_NAME}')
        if metrics:
            info(', '.join(f'{key}: {value}' for key, value in metrics.items()))
        results.warn_of_doubts(record, columns, self.names, model)
        return scalars

    def _stream(self) -> Stream:
        assert self.stream
        return self.stream

    def _running_accuracy(self) -> tuple[str, float]:
        done = self._stream().samples[: self._stream().images_done]
        right = self._stream().columns['predicted'][: len(done)] == done[:, 2]
        scored = (done[:, 0] == done[-1, 0]) & (done[:, 2] != UNKNOWN)
        return self.names[done[-1, 0]], 100 * float(right[scored].sum() / max(1, scored.sum()))

    def _method_time(self) -> float:
        return time.perf_counter() - self.model.untouched_seconds
