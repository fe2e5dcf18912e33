"""mmpretrain's pictures of predictions, under names that cannot collide."""

from typing import Any

from mmengine.runner import Runner
from mmpretrain.engine import VisualizationHook

from ..registry import HOOKS
from ..utils.errors import require_count
from ..utils.log import warn


@HOOKS.register_module()
class StreamVisualizationHook(VisualizationHook):
    """Names each picture by domain and row: file names recur in every corruption."""

    def before_test(self, runner: Runner) -> None:
        if self.enable:
            require_count('visualization.interval', self.interval)
        if self.enable and runner.world_size > 1:
            warn("Only the images of rank 0's streams are drawn. For all, run one process.")

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any, outputs: Any
    ) -> None:
        if self.enable and 'samples' in data_batch:
            pairs = zip(outputs, data_batch['samples'][:, 1], strict=True)
            outputs = [s.new(metainfo=dict(img_path=f'{s.domain}_{row}')) for s, row in pairs]
        super().after_test_iter(runner, batch_idx, data_batch, outputs)
