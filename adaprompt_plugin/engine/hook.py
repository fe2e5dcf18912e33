"""The hook that applies the protocol."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..config.defaults import protocol_of
from ..datasets.names import worded_classes_of
from ..methods import Method
from ..methods.core.state import State
from ..registry import HOOKS
from ..streams.loading import StreamLoader
from ..utils.errors import UserError, require_flags, require_number
from ..utils.log import info
from .run import Run
from .stock_runner import adopt, start_options


@HOOKS.register_module()
class AdaptationHook(Hook):
    """Binds the class names, resets the method as the `protocol` says, and scores the run.

    Args:
        store_features: Whether to read and fill the feature cache. By default, wherever possible.
        snapshot_seconds: The most work that a killed run loses.
        log_seconds: Between two lines of progress.
        epilogue: Printed after the results.
        fast: Whether to give up a little accuracy for speed. `--fast` sets it.
    """

    priority = 'ABOVE_NORMAL'  # Other hooks then find the model ready and the scores computed.

    def __init__(
        self,
        store_features: bool | None = None,
        snapshot_seconds: float = 120,
        log_seconds: float = 10,
        epilogue: str = '',
        fast: bool = False,
    ) -> None:
        for name, value in dict(snapshot_seconds=snapshot_seconds, log_seconds=log_seconds).items():
            require_number(name, 0 if value == float('inf') else value)
        require_flags(store_features=store_features or False, fast=fast)
        self.store_features, self.epilogue, self.fast = store_features, epilogue, fast
        self.snapshot_seconds, self.log_seconds = snapshot_seconds, log_seconds

    def before_run(self, runner: Runner) -> None:
        adopt(runner, stream_loader)

    def before_test(self, runner: Runner) -> None:
        model, loader = runner.model, runner.test_dataloader
        checkpoint, resume = start_options(runner)
        model.backbone.set_amp(getattr(runner.test_loop, 'fp16', False))
        model.set_fast(self.fast)
        model.set_classes(loader.protocol.known(worded_classes_of(loader.dataset)))
        if checkpoint:
            model.load_state(checkpoint)
        loader.store_features = self.store_features
        loader.uses_cache()  # A refusal must come before earlier results are moved.
        loader.choose_tower()
        self.run = Run(runner, checkpoint)
        self.run.begin(resume)

    def before_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        model, stream = runner.model, runner.test_dataloader.stream
        if stream is not self.run.stream:
            State(model).restart()
            if stream.state:
                State(model).set(stream.state)
        if stream.position in stream.resets:
            model.reset()
        self.run.begin_batch(stream)

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self.run.record(data_batch, outputs)

    def after_test_epoch(self, runner: Runner, metrics: Any = None) -> None:
        metrics.update(self.run.conclude(metrics) | metrics)
        if self.epilogue:
            info(self.epilogue)
        self.release()

    def release(self) -> None:
        """Unlock the work directory, however the run ended."""
        if hasattr(self, 'run'):
            self.run.held.close()


def adaptation_hook(runner: Runner) -> AdaptationHook | None:
    return next((hook for hook in runner.hooks if isinstance(hook, AdaptationHook)), None)


def stream_loader(runner: Runner, source: Any) -> Any:
    """Wrap a data loader, or its config, in a `StreamLoader` if the run has our hook."""
    if isinstance(source, StreamLoader) or not adaptation_hook(runner):
        return source
    if not isinstance(runner.model, Method):
        raise UserError("AdaptationHook needs a Method, and runner_type='StreamRunner'.")
    source = runner.build_dataloader(source, seed=runner.seed)
    given = runner.cfg.get('test_dataloader') or (['num_workers'] if source.num_workers else [])
    return StreamLoader(source, runner.model, protocol_of(runner.cfg), runner.seed, list(given))
