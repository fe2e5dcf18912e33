"""The runner. Its launchers need no GPU, and it checks the config before it loads anything."""

import copy
import errno
import itertools
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist
from mmengine.device import get_device
from mmengine.logging import MMLogger
from mmengine.runner import BaseLoop, Runner
from torch import nn

from ..cluster.ranks import Ranks, start_process_group
from ..config.checks import TRAINING_KEYS, check_config
from ..datasets.opening import open_dataset
from ..registry import MODELS, RUNNERS, build, find_class
from ..upgrades.old_files import as_it_began, former_form
from ..utils.errors import UserError, blaming
from ..utils.log import warn
from .hook import adaptation_hook, stream_loader
from .snapshots import method_so_far

PREAMBLE = ('\n---', 'Config:', 'Hooks will be executed')
DEFAULTS = dict(test_cfg={}, test_evaluator=[], randomness=dict(seed=None), log_level='INFO')
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@RUNNERS.register_module()
class StreamRunner(Runner):
    """Gives each rank a whole model of its own: streams share nothing, so there is no DDP."""

    _test_dataloader: Any
    _numbers = itertools.count(1)

    def __init__(self, *args: Any, experiment_name: str | None = None, **kwargs: Any) -> None:
        # mmengine would give two runs of the same second one logger and one visualizer.
        if (number := next(self._numbers)) > 1:
            config_file = getattr(kwargs.get('cfg'), 'filename', None) or 'run'
            experiment_name = f'{experiment_name or Path(config_file).stem}_{number}'
        with self._explain_full_disk():
            super().__init__(*args, experiment_name=experiment_name, **kwargs)

    @classmethod
    def from_cfg(cls, cfg: Any) -> Runner:
        check_config(cfg)
        own = copy.deepcopy(cfg)
        for key in TRAINING_KEYS:  # mmengine refuses a part of a training set-up without the rest.
            own.pop(key, None)
        own.update({key: value for key, value in DEFAULTS.items() if own.get(key) is None})
        # Slurm starts a requeued job with the same command line.
        if int(os.environ.get('SLURM_RESTART_COUNT', 0)):
            own['resume'] = True
        resumes = own.get('resume') and isinstance(own['model'], dict)
        if resumes and (then := method_so_far(Path(own['work_dir']))):
            model, kind = own['model'], find_class(MODELS, own['model']).__name__
            model.update(as_it_began(model, then) | former_form(model, kind, [then]))
        runner = super().from_cfg(own)
        if unused := [key for key in TRAINING_KEYS if cfg.get(key) is not None]:
            warn(f'A test of a stream has no use for {", ".join(unused)}. Leave that out.')
        return runner

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        if self.distributed and not dist.is_initialized():
            start_process_group(self.launcher)
        self.ranks = Ranks()
        with warnings.catch_warnings(), blaming('env_cfg'):
            # mmengine prints these on every rank, and the settings come too late to take effect.
            warnings.filterwarnings('ignore', 'Setting (OMP|MKL)_NUM_THREADS')
            super().setup_env(env_cfg)

    def dump_config(self) -> None:
        """Our hook saves the config instead, after it has locked the work directory."""
        if not adaptation_hook(self):
            super().dump_config()

    def load_or_resume(self) -> None:
        """Our hook loads the state instead, since that needs the class names first."""
        if not adaptation_hook(self):
            super().load_or_resume()

    def register_hook(self, hook: Any, priority: Any = None) -> None:
        if isinstance(hook, Mapping) and hook.get('type') == 'VisualizationHook':
            hook = dict(hook, type='StreamVisualizationHook')
        super().register_hook(hook, priority)

    def build_test_loop(self, loop: BaseLoop | dict[str, Any]) -> BaseLoop:
        """Every loop gets a `StreamLoader`. The default type of loop is `StreamLoop`."""
        if isinstance(loop, dict):
            loop = {'type': 'StreamLoop', **loop}
            self._test_dataloader = stream_loader(self, self._test_dataloader)
        return super().build_test_loop(loop)

    def register_hooks(self, *args: Any, **kwargs: Any) -> None:
        with blaming('default_hooks or custom_hooks'):
            super().register_hooks(*args, **kwargs)

    def build_evaluator(self, evaluator: Any) -> Any:
        with blaming('test_evaluator'):
            return super().build_evaluator(evaluator)

    def build_visualizer(self, visualizer: Any = None) -> Any:
        with blaming('visualizer'):
            return super().build_visualizer(visualizer)

    def build_log_processor(self, log_processor: Any) -> Any:
        with blaming('log_processor'):
            return super().build_log_processor(log_processor)

    def set_randomness(self, seed: int | None = None, **options: Any) -> None:
        if options.get('deterministic'):  # cuBLAS repeats its results only with this.
            os.environ.setdefault('CUBLAS_WORKSPACE_CONFIG', ':4096:8')
        super().set_randomness(seed, **options)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        logger.handlers[0].addFilter(_is_news)
        return logger

    def build_model(self, model: nn.Module | dict[str, Any]) -> nn.Module:
        # We open the data first, so that its errors appear before the weights are loaded.
        if isinstance(self._test_dataloader, Mapping):
            self._test_dataloader = self._open_data(self._test_dataloader)
        return self.build_method(model)

    def build_method(self, model: nn.Module | dict[str, Any]) -> nn.Module:
        return build(MODELS, model)

    def _open_data(self, cfg: Mapping[str, Any]) -> Any:
        options = {'sampler': dict(type='StreamSampler'), **cfg}
        if isinstance(options['dataset'], Mapping):
            options['dataset'] = open_dataset(options['dataset'])
        with blaming('test_dataloader'):
            # mmengine copies its argument, and a data set may be large.
            return self.build_dataloader(_Uncopied(options), self.seed)

    def wrap_model(self, model_wrapper_cfg: Any, model: nn.Module) -> nn.Module:
        return model.to(get_device())

    def test(self) -> dict[str, Any]:
        try:
            with self._explain_full_disk():
                return super().test()
        finally:
            if hook := adaptation_hook(self):
                hook.release()
            with suppress(OSError):  # The run's own error reports a full disk.
                self.visualizer.close()
            _close_files(self.logger)

    @contextmanager
    def _explain_full_disk(self) -> Iterator[None]:
        """mmengine's logs may be the first to hit a full disk, and their error names no file."""
        try:
            yield
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            raise UserError(
                f'Cannot write {error.filename or f"in {self.work_dir}"}: {error.strerror}. '
                'Make room or choose another place; what was saved before is intact.'
            ) from error


class _Uncopied(dict[str, Any]):
    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), {id(self['dataset']): self['dataset']})


def _close_files(logger: MMLogger) -> None:
    """A sweep makes hundreds of runners. A later message opens the file again."""
    for handler in logger.handlers:
        if isinstance(handler, logging.FileHandler):
            with suppress(OSError):
                handler.close()


def _is_news(record: logging.LogRecord) -> bool:
    """mmengine's dumps of the environment, the config and the hooks go only to the log file."""
    return record.levelno > logging.INFO or not str(record.msg).startswith(PREAMBLE)
