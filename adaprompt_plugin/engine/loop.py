"""The test loop. It adds to mmengine's what a long run needs: snapshots, signals and ranks."""

import itertools
from typing import Any

import numpy as np
import torch
from mmengine.registry import LOOPS
from mmengine.runner import Runner, TestLoop

from ..cluster.ranks import RankDied
from ..methods.core.model import with_predictions
from ..streams.driver import Progress, drive
from ..streams.loader import Batch
from ..streams.reader import Unreadable
from ..utils.errors import UserError, blaming
from ..utils.log import info
from ..utils.signals import StopRequest
from .hook import adaptation_hook, stream_loader
from .run import Run


@LOOPS.register_module()
class StreamLoop(TestLoop):
    """Runs this rank's unfinished streams. The evaluator still scores the whole run."""

    replays = True  # It can show the evaluator what other ranks and earlier jobs predicted.
    _sees_all = True

    def __init__(self, runner: Runner, dataloader: Any, evaluator: Any, fp16: bool = False) -> None:
        super().__init__(runner, stream_loader(runner, dataloader), evaluator, fp16)

    def run(self) -> dict[str, Any]:
        runner = self.runner
        if not (hook := adaptation_hook(runner)):
            return super().run()
        try:
            runner.call_hook('before_test')
            runner.call_hook('before_test_epoch')
            runner.model.eval()
            run = hook.run
            self._sees_all = run.sees_all
            self._play(run, hook.snapshot_seconds, hook.log_seconds)
            metrics = self._evaluate(run)
            runner.call_hook('after_test_epoch', metrics=metrics)
            runner.call_hook('after_test')
            return metrics
        finally:
            hook.release()

    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: Batch) -> None:
        self.runner.call_hook('before_test_iter', batch_idx=idx, data_batch=data_batch)
        outputs = self.runner.model.test_step(data_batch)  # The backbone does its own autocast.
        if self.evaluator.metrics and self._sees_all:
            self._show_metrics(outputs, data_batch)
        self.runner.call_hook(
            'after_test_iter', batch_idx=idx, data_batch=data_batch, outputs=outputs
        )

    def _show_metrics(self, outputs: Any, batch: Batch) -> None:
        with blaming('test_evaluator'):
            self.evaluator.process(data_samples=outputs, data_batch=batch)

    def _play(self, run: Run, snapshot_seconds: float, log_seconds: float) -> None:
        numbers, total = itertools.count(), sum(s.images_left for s in self.dataloader.playing)
        progress = Progress(total, lambda line: info(f'{run.status()}: {line}'), log_seconds)

        def predict(batch: Batch) -> bool:
            self.run_iter(next(numbers), batch)
            run.save(unless_within=snapshot_seconds)
            run.ranks.check(stop)
            return run.domain_ends

        with StopRequest().listening() as stop:
            try:
                drive(self.dataloader, predict, progress, stop)
            except Unreadable as error:
                run.save()
                raise UserError(f'{error} Mend or remove it, and run again.') from error
            except RankDied:
                run.save()
                raise
            run.save()
            run.ranks.finish(stop)
        stop.raise_if_asked(', with the work saved. Go on with --resume.')

    def _evaluate(self, run: Run) -> dict[str, Any]:
        """The predictions of other ranks and earlier jobs are read from the snapshots."""
        if not self.evaluator.metrics:
            return {}
        if not self._sees_all and run.ranks.rank == 0:
            for stream in run.finished_streams():
                scores, before = (
                    np.split(stream.columns[name], stream.edges[1:-1])
                    for name in ('scores', 'before')
                )
                for rows, *columns in zip(stream.batches(), scores, before, strict=True):
                    batch = self.dataloader.undecoded(rows)
                    outputs = with_predictions(batch['data_samples'], *map(torch.tensor, columns))
                    self._show_metrics(outputs, batch)
        run.ranks.wait()
        with blaming('test_evaluator'):
            return self.evaluator.evaluate(sum(len(s.samples) for s in self.dataloader.streams))
