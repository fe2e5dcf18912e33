"""mmpretrain's registries, ours for buffers and stages, and building from them under any scope."""

import inspect
from collections.abc import Mapping
from typing import Any

# mmpretrain's own test.py looks for `runner_type` in mmengine's registry, not in mmpretrain's.
from mmengine.registry import RUNNERS, Registry
from mmpretrain.registry import DATASETS, HOOKS, MODELS, OPTIMIZERS
from mmpretrain.utils import dependency

from .utils.errors import UserError, unknown

__all__ = ['BUFFERS', 'DATASETS', 'HOOKS', 'MODELS', 'OPTIMIZERS', 'RUNNERS', 'STAGES']

BUFFERS = Registry('buffer', scope='adaprompt_plugin', locations=['adaprompt_plugin.buffers'])
STAGES = Registry('stage', scope='adaprompt_plugin', locations=['adaprompt_plugin.stages'])

# With pycocotools and a recent transformers installed, mmpretrain's BLIP breaks every model import.
if dependency.WITH_MULTIMODAL:
    from transformers import modeling_utils

    dependency.WITH_MULTIMODAL = hasattr(modeling_utils, 'apply_chunking_to_forward')


def find_class(registry: Registry, cfg: Mapping[str, Any]) -> Any:
    if not isinstance(cfg, Mapping) or 'type' not in cfg:
        raise UserError(f'A {registry.name} is written dict(type=..., ...), not {cfg!r}.')
    kind = cfg['type']
    found = registry.get(kind) if isinstance(kind, str) else kind
    if not inspect.isclass(found):
        inherited = registry.parent.module_dict if registry.parent else {}
        raise unknown(f'{registry.name} type', kind, [*registry.module_dict, *inherited])
    return found


def parameters(cls: type) -> dict[str, Any]:
    """The arguments of `cls` and their defaults, following `**kwargs` up to its bases."""
    found: dict[str, Any] = {}
    for base in cls.__mro__[:-1]:
        if '__init__' not in vars(base):
            continue
        own = list(inspect.signature(vars(base)['__init__']).parameters.values())[1:]
        for parameter in own:
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                found.setdefault(parameter.name, parameter.default)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
            break
    return found


def arguments(cls: type, given: Mapping[str, Any], kind: str = '') -> dict[str, Any]:
    """`given` as arguments of `cls`, refusing a key that it does not take or still needs."""
    known = parameters(cls)
    options = {key: value for key, value in given.items() if key not in ('type', '_scope_')}
    for key in options.keys() - known.keys():
        raise unknown(kind or f'{cls.__name__} option', key, known)
    for key in known.keys() - options.keys():
        if known[key] is inspect.Parameter.empty:
            raise UserError(f'{cls.__name__} needs the option {key!r}.')
    return options


def build(registry: Registry, cfg: Any, **extra: Any) -> Any:
    """Build `cfg`, or pass on what is built already. `Registry.build` depends on the scope."""
    if not isinstance(cfg, Mapping | str):
        return cfg
    cls = find_class(registry, cfg)  # type: ignore[arg-type]
    return cls(**arguments(cls, {**cfg, **extra}))  # type: ignore[dict-item]
