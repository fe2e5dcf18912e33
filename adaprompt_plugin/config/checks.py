"""The checks of a config that need neither data nor weights."""

import inspect
import logging
import os
from collections.abc import Mapping
from typing import Any

from mmengine.dataset import DefaultSampler
from mmengine.registry import LOOPS
from mmengine.runner import ValLoop
from mmpretrain.registry import DATA_SAMPLERS, METRICS, VISBACKENDS
from torch.utils.data import DataLoader

from ..backbones.loading.weights import Weights
from ..methods.core.state import read_state
from ..methods.core.tuning import check_optimizer
from ..registry import BUFFERS, HOOKS, MODELS, STAGES, arguments, build, find_class
from ..streams.sampler import StreamSampler
from ..utils.errors import UserError, blaming, require_choice, require_count, require_flags
from .description import RunDescription

SECTIONS = (
    *('model', 'data_preprocessor', 'test_dataloader', 'test_cfg', 'randomness'),
    *('default_hooks', 'env_cfg', 'visualizer'),
)
#: A test ignores these keys with a warning, so that a stock mmpretrain base still runs.
TRAINING_KEYS = (
    *(f'{phase}_{part}' for phase in ('train', 'val') for part in ('dataloader', 'cfg')),
    *('val_evaluator', 'optim_wrapper', 'param_scheduler', 'auto_scale_lr', 'model_wrapper_cfg'),
)
#: The protocol forms the batches of a stream, so these arguments of a DataLoader have no effect.
REFUSED_LOADER_KEYS = ('batch_sampler', 'generator', 'in_order', 'pin_memory_device')


def check_config(cfg: Any) -> RunDescription:
    for key in SECTIONS:
        if not isinstance(cfg.get(key) or {}, Mapping):
            raise UserError(f'{key} is written dict(...), not {cfg[key]!r}.')
    for key in ('load_from', 'default_scope', 'experiment_name'):
        if not isinstance(cfg.get(key) or '', str | os.PathLike):
            raise UserError(f'{key} is a text, not {cfg[key]!r}.')
    with blaming('test_dataloader'):
        _check_loader(cfg['test_dataloader'])
    with blaming('the config'):
        _check_runtime(cfg)
        description = RunDescription.of(cfg)
    with blaming('model'):
        check_model(description)
    if description.checkpoint:
        read_state(description.checkpoint)
    return description


def check_model(description: RunDescription) -> None:
    """Build the components that need no weights, since each one checks its own options."""
    method, backbone = description.method, description.backbone
    require_count('The batch size', description.batch_size)
    if 'name' in backbone:
        Weights.find(backbone['name'], backbone['pretrained'])
    if method.get('optimizer'):
        check_optimizer(method['optimizer'])
    if method.get('buffer'):
        build(BUFFERS, method['buffer'])
    if method.get('prompts', {}).get('type') == 'PromptEnsemble':
        build(MODELS, dict(method['prompts'], source=None))  # `resolve` checked the source.
    for stage in method.get('stages') or ():
        if stage['type'] in STAGES:
            build(STAGES, stage)


def check_seed(seed: Any) -> None:
    require_count('The seed', seed, least=0)
    if seed >= 2**32:
        raise UserError(f'The seed must be below {2**32}.')


def _check_loader(loader: Mapping[str, Any]) -> None:
    for key in loader:
        require_choice('test_dataloader key', key, inspect.signature(DataLoader).parameters)
        if key in REFUSED_LOADER_KEYS and loader[key] is not None:
            raise UserError(f'test_dataloader.{key} has no effect on a stream. Leave it out.')
    require_count('num_workers', loader.get('num_workers', 0), least=0)
    if sampler := loader.get('sampler'):
        cls = find_class(DATA_SAMPLERS, sampler)
        if sampler.get('round_up') and cls in (StreamSampler, DefaultSampler):
            raise UserError('A stream is never padded. Leave out test_dataloader.sampler.round_up.')
        arguments(cls, dict(sampler, dataset=None, seed=None))
        require_flags(shuffle=sampler.get('shuffle', True))
        if sampler.get('seed') is not None:
            raise UserError('Set the seed with --seed or randomness.seed, not in the sampler.')
    for key in loader.keys() & {'prefetch_factor', 'timeout', 'multiprocessing_context'}:
        if loader[key] and not loader.get('num_workers'):
            raise UserError(f'test_dataloader.{key} needs num_workers above 0. Set that too.')
    if 'shuffle' in loader:
        raise UserError('Set test_dataloader.sampler.shuffle, not test_dataloader.shuffle.')
    if loader.get('drop_last'):
        raise UserError('Every image is predicted. Leave out drop_last, or use --limit.')


def _check_runtime(cfg: Any) -> None:
    randomness, loop = cfg.get('randomness') or {}, cfg.get('test_cfg') or {}
    for key in randomness:
        require_choice('randomness key', key, ('seed', 'diff_rank_seed', 'deterministic'))
    if (seed := randomness.get('seed')) is not None:
        check_seed(seed)
    cls = find_class(LOOPS, {'type': 'StreamLoop', **loop})
    if issubclass(cls, ValLoop):
        raise UserError(f'{cls.__name__} is no test loop. Set test_cfg.type to StreamLoop.')
    arguments(cls, dict(loop, runner=None, dataloader=None, evaluator=None), 'test_cfg key')
    require_flags(fp16=loop.get('fp16', False))
    if not isinstance(level := cfg.get('log_level') or 0, int):
        require_choice('log_level', level, logging.getLevelNamesMapping())
    hooks = cfg.get('default_hooks') or {}
    for name, hook in hooks.items():
        if isinstance(hook, Mapping) and 'type' not in hook:
            require_choice('default_hooks key', name, hooks.keys() - {name})
    if isinstance(hook := hooks.get('adaptation'), Mapping):
        build(HOOKS, {key: value for key, value in hook.items() if key != 'priority'})
    for backend in (cfg.get('visualizer') or {}).get('vis_backends') or ():
        find_class(VISBACKENDS, backend)
    if not isinstance(metrics := cfg.get('test_evaluator') or [], Mapping):
        for metric in metrics if isinstance(metrics, list | tuple) else [metrics]:
            find_class(METRICS, metric)
