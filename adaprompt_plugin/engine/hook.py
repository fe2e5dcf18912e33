"""The hook that owns the protocol."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.engine import VisualizationHook

from ..datasets.base import classes_of
from ..datasets.store import store_root
from ..errors import UserError, require_flags
from ..evaluation.record import FILE_NAME, make_record, score_domains
from ..evaluation.table import results_table
from ..log import info, warn
from ..methods import Method
from ..registry import HOOKS
from ..settings import differences, protocol_of
from . import results, workdir
from .description import describe_run
from .feeding import images_per_batch, make_loader, store_obstacle
from .playback import Playback
from .progress import hardware
from .ranks import Ranks
from .snapshots import Snapshots, describe_change
from .streams import Stream, deal, join, plan_streams


def checkpoint_path(load_from: str | None) -> str | None:
    """mmpretrain's scripts demand a checkpoint, so the word 'none' stands for none."""
    return None if str(load_from).lower() in ('none', '') else load_from


@HOOKS.register_module()
class AdaptationHook(Hook):
    """Binds the data set to the method, plays it as the config's `protocol` says, and scores it.

    Args:
        store_features: Whether to read and fill the feature store. By default, wherever possible.
        snapshot_seconds: The most work that a killed run loses.
        log_seconds: Between two lines of progress.
        epilogue: Printed after the results.
    """

    priority = 'ABOVE_NORMAL'  # Other hooks then see the labels on the outputs.

    def __init__(
        self,
        store_features: bool | None = None,
        snapshot_seconds: float = 120,
        log_seconds: float = 10,
        epilogue: str = '',
    ) -> None:
        for name, value in dict(snapshot_seconds=snapshot_seconds, log_seconds=log_seconds).items():
            if not isinstance(value, int | float) or not value >= 0:
                raise UserError(f'{name} must be a number of at least 0, not {value!r}.')
        require_flags(store_features=store_features or False)
        self.store_features, self.epilogue = store_features, epilogue
        self.snapshot_seconds, self.log_seconds = snapshot_seconds, log_seconds
        self.source: Any = None
        self._held = ExitStack()

    def before_run(self, runner: Runner) -> None:
        runner._has_loaded = True  # The checkpoint and `resume` are ours to act on.

    def before_test(self, runner: Runner) -> None:
        loop, model = runner.test_loop, runner.model
        if not isinstance(model, Method):
            raise UserError("AdaptationHook needs a Method, and runner_type='StreamRunner'.")
        if self.source is None:
            self.source, self.metrics = loop.dataloader, loop.evaluator.metrics
        self.ranks = getattr(runner, 'ranks', None) or Ranks()
        self._bind(runner, model)
        store = store_root() if self._uses_store(runner) else None
        self._take_work_dir(runner)
        own = self._deal(resume=runner._resume)

        workers = runner.cfg.get('test_dataloader', {}).get('num_workers')
        loader = make_loader(
            model,
            self.domains,
            [batch for stream in own for batch in stream.remaining_batches()],
            runner.seed,
            store,
            self.source.dataset,
            workers,
        )
        loop.dataloader = self.playback = Playback(
            model,
            own,
            self.streams[-1],
            loader,
            self.snapshots,
            self.ranks,
            self.snapshot_seconds,
            self.log_seconds,
            runner.visualizer.add_scalars,
            keep_scores=bool(self.metrics),
        )
        self._held.callback(self.playback.close)
        # They get the whole run at its end, with what other ranks and earlier jobs predicted.
        loop.evaluator.metrics = []

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self.playback.record(data_batch['samples'], outputs)
        for output, (index, row, label) in zip(
            outputs, data_batch['samples'].tolist(), strict=True
        ):
            output.set_gt_label(label)
            if self._drawing:  # Else pictures go by a count, which a resumed run starts anew.
                output.set_metainfo(dict(img_path=f'{self.domains[index].name}_{row}'))

    def after_test_epoch(self, runner: Runner, metrics: Any = None) -> None:
        loop = runner.test_loop
        loop.dataloader, loop.evaluator.metrics = self.source, self.metrics
        metrics.update(self.ranks.share(self._conclude(runner) if self.ranks.rank == 0 else None))
        self.release()

    def release(self) -> None:
        """Let go of the work directory, the signals and the loader, however the run ended."""
        self._held.close()

    def _bind(self, runner: Runner, model: Method) -> None:
        """Give the method its classes, and lay out the streams."""
        dataset, protocol = self.source.dataset, protocol_of(runner.cfg)
        checkpoint = checkpoint_path(runner._load_from)
        model.backbone.set_amp(getattr(runner.test_loop, 'fp16', False))
        model.set_classes(classes_of(dataset))
        if checkpoint:
            model.load_state(checkpoint)

        shuffle = bool(getattr(self.source.sampler, 'shuffle', False))
        batch_size = protocol.batch_size or self.source.batch_size
        self.domains = protocol.domains(dataset)
        self.streams = plan_streams(
            protocol.segments(self.domains, model.classes, runner.seed, shuffle),
            images_per_batch(model, batch_size),
            protocol.separates_domains,
            reset_is_complete=not model.reset_keeps_parameters,
        )
        order = dict(order='shuffled' if shuffle else 'file', seed=runner.seed)
        self.settings = describe_run(
            runner.cfg, model, dataset, self.domains, protocol, checkpoint, **order,
            batch_size=batch_size,
        )  # fmt: skip
        self.snapshots = Snapshots(Path(runner.work_dir), self.settings, bool(self.metrics))
        self._drawing = any(isinstance(h, VisualizationHook) and h.enable for h in runner.hooks)
        if self._drawing and self.ranks.size > 1:
            warn("Only the images of rank 0's streams are drawn. For all, run one process.")

    def _take_work_dir(self, runner: Runner) -> None:
        work_dir = Path(runner.work_dir)
        if changed := differences(self.ranks.share(self.settings), self.settings):
            raise UserError(
                f'The ranks disagree: rank 0 has {describe_change(changed)}. '
                'Give all the same seed, data and weights.'
            )
        self.ranks.wait()
        if self.ranks.rank == 0:
            self._held.enter_context(workdir.lock(work_dir))
            self.snapshots.remove_drafts()
            if not (runner._resume and self.snapshots.paths()):
                workdir.set_aside(work_dir, checkpoint_path(runner._load_from))
        self.ranks.wait()
        workdir.require_shared(work_dir)

    def _deal(self, resume: bool) -> list[Stream]:
        if resume:
            self.snapshots.resume(self.streams)
            kept = sum(stream.images_done for stream in self.streams)
            info(f'Resuming with {kept:,} images done.')
        self._was_finished = all(stream.finished for stream in self.streams)
        self.ranks.wait()  # No rank may write a snapshot before all have dealt alike.

        hands = deal(self.streams, self.ranks.size)
        busy = sum(map(bool, hands))
        if self.ranks.rank == 0 and 0 < busy < self.ranks.size:
            warn(
                f'There are fewer streams ({busy}) than ranks ({self.ranks.size}). The other ranks '
                'stay idle, since splitting a stream would change its result.'
            )
        return hands[self.ranks.rank]

    def _uses_store(self, runner: Runner) -> bool:
        obstacle = store_obstacle(runner.model, self.source.dataset)
        if self._drawing:
            obstacle = 'pictures are to be drawn'
        if obstacle and self.store_features:
            raise UserError(f'Stored features cannot be used: {obstacle}. Unset store_features.')
        return not obstacle and self.store_features is not False

    def _conclude(self, runner: Runner) -> dict[str, Any]:
        model, work_dir = runner.model, Path(runner.work_dir)
        for stream in self.streams:
            if not stream.finished:  # Here, that is. Another rank has finished it.
                self.snapshots.load(stream)
            if not stream.finished:
                raise UserError(f'{self.snapshots.folder} is not up to date. Go on with --resume.')
        state = self.streams[-1].state or {}
        model.set_state(state)  # As after one process that was never interrupted.
        columns = join(self.streams)
        record = make_record(
            score_domains(columns, [domain.name for domain in self.domains]),
            settings=self.settings,
            published_data=getattr(self.source.dataset, 'published', False),
            hardware=hardware(model.backbone.device),
            peak_memory=max(stream.peak_memory for stream in self.streams),
            stored_images=sum(stream.stored_images for stream in self.streams),
            config=runner.cfg.pretty_text,
        )
        # Else the record would name this machine, and not the one that did the work.
        if not (self._was_finished and workdir.has_results(work_dir)):
            results.write_results(work_dir, record, columns, model, state)
        scalars = results.scalars(record)
        runner.visualizer.add_scalars(scalars, record['images'])

        info(f'{results_table(record)}\nSaved {work_dir / FILE_NAME}')
        if others := results.replay(self.metrics, columns, self.domains):
            info(', '.join(f'{key}: {value}' for key, value in others.items()))
        results.warn_of_doubts(record, model)
        if self.epilogue:
            info(self.epilogue)
        return scalars | others
