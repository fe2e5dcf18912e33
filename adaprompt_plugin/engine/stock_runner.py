"""Support for mmengine's own Runner, through its private attributes.

`StreamRunner` does the same by overriding public methods.
"""

from collections.abc import Callable
from typing import Any

from mmengine.registry import LOOPS
from mmengine.runner import Runner, TestLoop

from ..config.description import checkpoint_path
from ..streams.loading import StreamLoader


def start_options(runner: Runner) -> tuple[str | None, bool]:
    """Return the checkpoint, and whether to resume."""
    return checkpoint_path(runner._load_from), runner._resume


def adopt(runner: Runner, lay_out: Callable[[Runner, Any], StreamLoader]) -> None:
    """Leave the checkpoint to the hook, and read a `test_cfg` without a type as our loop."""
    if type(runner).load_or_resume is Runner.load_or_resume:
        runner._has_loaded = True
    if not isinstance((loop := runner.test_loop).dataloader, StreamLoader):
        cls = LOOPS.get('StreamLoop') if type(loop) is TestLoop else type(loop)
        options = {k: v for k, v in runner.cfg.get('test_cfg', {}).items() if k != 'type'}
        options['fp16'] = loop.fp16
        runner._test_loop = cls(runner, lay_out(runner, loop.dataloader), loop.evaluator, **options)
