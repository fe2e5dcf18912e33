"""What can be refused in a config without fetching or loading data or weights."""

import logging
from collections.abc import Mapping
from typing import Any

from mmpretrain.registry import DATA_SAMPLERS, METRICS, VISBACKENDS

from ..backbones.weights import Weights
from ..config import SECTION_KEYS
from ..errors import UserError, require_choice, require_count, require_flags
from ..methods.state import read_state
from ..prompts import PromptEnsemble
from ..registry import BUFFERS, HOOKS, MODELS, arguments, build, find_class
from ..settings import protocol_of, resolve, resolve_dataset
from .hook import checkpoint_path


def check_config(cfg: Any) -> None:
    _check_model(cfg['model'])
    _check_loader(cfg['test_dataloader'])
    protocol_of(cfg)
    _check_runtime(cfg)
    if checkpoint := checkpoint_path(cfg.get('load_from')):
        read_state(checkpoint)


def _check_model(cfg: Mapping[str, Any]) -> None:
    model = resolve(MODELS, cfg)
    if 'name' in model.get('backbone', {}):
        Weights.find(model['backbone']['name'], model['backbone']['pretrained'])
    if model.get('buffer'):
        build(BUFFERS, model['buffer'])
    if model.get('prompts', {}).get('type') == PromptEnsemble.__name__:
        build(MODELS, model['prompts'])


def _check_loader(loader: Mapping[str, Any]) -> None:
    for key in loader:
        require_choice('test_dataloader key', key, SECTION_KEYS['test_dataloader'])
    resolve_dataset(loader['dataset'])
    require_count('The batch size', loader.get('batch_size', 1))
    require_count('num_workers', loader.get('num_workers', 0), least=0)
    if sampler := loader.get('sampler'):
        arguments(find_class(DATA_SAMPLERS, sampler), dict(sampler, dataset=None))
        require_flags(shuffle=sampler.get('shuffle', True))
    # The protocol lays out the stream, so these would have no effect.
    if 'shuffle' in loader:
        raise UserError('Set test_dataloader.sampler.shuffle, not test_dataloader.shuffle.')
    if sampler and sampler.get('seed') is not None:
        raise UserError('Set the seed with --seed or randomness.seed, not in the sampler.')
    if loader.get('drop_last'):
        raise UserError('Every image is predicted. Leave out drop_last, or use --limit.')


def _check_runtime(cfg: Any) -> None:
    randomness = cfg.get('randomness', {})
    for key in randomness:
        require_choice('randomness key', key, SECTION_KEYS['randomness'])
    if (seed := randomness.get('seed')) is not None:
        require_count('The seed', seed, least=0)
        if seed >= 2**32:
            raise UserError(f'The seed must be below {2**32}.')
    require_flags(fp16=(cfg.get('test_cfg') or {}).get('fp16', False))
    if isinstance(level := cfg.get('log_level'), str):
        require_choice('log_level', level, logging.getLevelNamesMapping())
    if hook := cfg.get('default_hooks', {}).get('adaptation'):
        build(HOOKS, {key: value for key, value in hook.items() if key != 'priority'})
    for backend in (cfg.get('visualizer') or {}).get('vis_backends') or ():
        find_class(VISBACKENDS, backend)
    if isinstance(metrics := cfg.get('test_evaluator'), list):
        for metric in metrics:
            find_class(METRICS, metric)
