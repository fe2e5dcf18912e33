"""The options of a run's components with every default filled in, and how to compare them."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from mmengine.registry import Registry

from ..methods.core.base import Method
from ..prompts.sources import describe_prompts
from ..registry import (
    BUFFERS,
    DATASETS,
    MODELS,
    OPTIMIZERS,
    STAGES,
    arguments,
    find_class,
    parameters,
)
from ..streams.protocol import Protocol
from ..upgrades.old_files import OPTIONAL_OPTIONS
from ..utils.errors import UserError

Settings = dict[str, Any]

PARTS = dict(backbone=MODELS, prompts=MODELS, buffer=BUFFERS, optimizer=OPTIMIZERS)
# These options cannot change a result: they say where files are, or trade time for memory.
INCIDENTAL = {'data_root', 'download', 'chunk_size', 'max_tokens'}


def resolve(registry: Registry, cfg: Mapping[str, Any]) -> Settings:
    """A component's options and defaults. Unknown types and options are refused."""
    cls = find_class(registry, cfg)
    defaults = parameters(cls)
    if registry is OPTIMIZERS:  # torch's defaults are many, and change with its version.
        arguments(cls, {**cfg, 'params': ()})
        return plain({**cfg, 'type': cls.__name__})
    options = {**defaults, **arguments(cls, cfg)}
    if issubclass(cls, Method):
        for key in PARTS.keys() & options.keys():
            if key == 'optimizer' and options[key] is defaults[key] is None:
                continue  # The method tunes nothing unless it is given one.
            part = {**_mapping(key, defaults[key]), **_mapping(key, options[key])}
            if key == 'prompts':
                part.setdefault('type', 'PromptEnsemble')
            options[key] = resolve(PARTS[key], part if key == 'prompts' else options[key])
        if 'prompts' in options:
            options['prompts'] = describe_prompts(options['prompts'])
        if not isinstance(stages := options.get('stages') or [], list | tuple):
            raise UserError(f'model.stages is written [dict(type=..., ...), ...], not {stages!r}.')
        if 'stages' in options:
            options['stages'] = [resolve(STAGES, stage) for stage in stages] or None
        _mapping('data_preprocessor', options.get('data_preprocessor'))
    return plain(dict(type=cls.__name__, **{k: options[k] for k in options if k not in INCIDENTAL}))


def fill_defaults(registry: Registry, stored: Settings) -> Settings:
    """A component's options from a file, plus the defaults of any options that it has gained since.

    Unlike `resolve`, this function refuses nothing and imports nothing that the file names.
    """
    known = (*registry.module_dict.values(), *registry.root.module_dict.values())
    cls = next((cls for cls in known if getattr(cls, '__name__', '') == stored.get('type')), None)
    if not inspect.isclass(cls) or registry is OPTIMIZERS:
        return stored
    if registry is DATASETS and not _is_ours(cls):
        return stored
    gained = {
        key: None if key in OPTIONAL_OPTIONS else default
        for key, default in parameters(cls).items()
        if key not in {*stored, *INCIDENTAL, 'backbone'} and default is not inspect.Parameter.empty
    }
    options = stored | plain(gained)
    if issubclass(cls, Method):
        for key in PARTS.keys() & options.keys():
            if isinstance(options[key], dict):
                options[key] = fill_defaults(PARTS[key], options[key])
        if options.get('stages'):
            options['stages'] = [fill_defaults(STAGES, stage) for stage in options['stages']]
    return options


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith('adaprompt_plugin.')


def _mapping(key: str, part: Any) -> Mapping[str, Any]:
    if part is None or part is inspect.Parameter.empty:
        return {}
    if not isinstance(part, Mapping):
        raise UserError(f'model.{key} is written dict(type=..., ...), not {part!r}.')
    return part


def resolve_dataset(cfg: Mapping[str, Any]) -> Settings:
    cls = find_class(DATASETS, cfg)
    if not _is_ours(cls):  # Another library's data set may take any option.
        return plain({key: value for key, value in cfg.items() if key not in INCIDENTAL})
    settings = resolve(DATASETS, cfg)
    if 'corruptions' in settings:
        settings['corruptions'] = cls.choose(settings['corruptions'], settings['severity'])
    return settings


def protocol_of(cfg: Any) -> Protocol:
    if not isinstance(options := cfg.get('protocol') or {}, Mapping):
        raise UserError(f'protocol is written dict(...). For a name, use --protocol {options}.')
    return Protocol(**arguments(Protocol, options))


def plain(value: Any) -> Any:
    """Convert `value` to the types of JSON. A class is replaced by its name."""
    return json.loads(json.dumps(value, default=lambda v: getattr(v, '__name__', None) or str(v)))


def flatten(settings: Mapping[str, Any], prefix: str = '') -> Settings:
    flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f'{prefix}{key}.'))
        else:
            flat[prefix + key] = value
    return flat


def comparable(settings: Mapping[str, Any]) -> Settings:
    """Flatten the settings, and drop the location of the weights: their checksum remains."""
    locations = ('backbone.name', 'backbone.pretrained')
    return {key: value for key, value in flatten(settings).items() if key not in locations}


def differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    one, other = comparable(one), comparable(other)
    pairs = {key: (one.get(key), other.get(key)) for key in {**one, **other}}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
