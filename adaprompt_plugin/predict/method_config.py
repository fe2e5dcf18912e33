"""Finds the config of a method: by its name, in a file, or in the state that it saved."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from ..config.defaults import flatten
from ..config.loading import read_config, shipped
from ..registry import MODELS, parameters
from ..upgrades.old_files import guess_method
from ..utils.errors import UserError, unknown
from ..utils.files import PathLike

METHODS = '_base_/methods'


def method_names() -> list[str]:
    return [*shipped(METHODS), *shipped()]


def read_method(name: PathLike) -> Config:
    """Read a shipped method, a shipped config, a config file or a registered type."""
    name = os.fspath(name)
    if name in shipped(METHODS):
        return read_config(shipped(METHODS)[name])
    if os.path.isfile(name) or name.removesuffix('.py') in shipped():
        return read_config(name)
    if name in MODELS.module_dict:
        return Config(dict(model=dict(type=name)))
    raise unknown('method or config', name, method_names())


def method_of(state: PathLike, saved: dict[str, Any]) -> Config:
    """Return the config that a state was adapted with, or a shipped one if it names none."""
    configs = (read_config(path).model for path in shipped(METHODS).values())
    settings = saved['settings'] or guess_method(saved, configs)
    if 'prompt_source' in saved and 'prompts' in settings:  # The settings have only a checksum.
        settings['prompts']['source'] = saved['prompt_source']
    parts = [settings, *(settings.get('stages') or ())]
    for key, kind in (item for part in parts for item in flatten(part).items()):
        # A registry would import a dotted name, and a file must not be able to run code.
        if key.rpartition('.')[2] == 'type' and not str(kind).isidentifier():
            raise UserError(f'{state} names the type {kind!r}. Give its method or config yourself.')
    if MODELS.get(settings['type']) is None:
        raise UserError(
            f'{state} was adapted with {settings["type"]}, which is not one of the shipped '
            'methods. Give the config that imports it, as with --method.'
        )
    # Unset options are left out, since a subclass may pass its own value for one to its base.
    defaults = parameters(MODELS.module_dict.get(settings['type'], object))
    unset = {key for key in defaults if defaults[key] is None and settings.get(key) is None}
    return Config(dict(model={key: settings[key] for key in settings if key not in unset}))


def require_method(state: PathLike, saved: dict[str, Any], method: type) -> None:
    """Refuse the state of another method, and say how to get either of the two."""
    if saved['method'] == method.__name__:
        return
    names = (n for n, path in shipped(METHODS).items() if _type_in(path) == method.__name__)
    flag = f'--method {next(names, method.__name__)}'
    raise UserError(
        f'{state} was adapted with another method, {saved["method"]}. To use that one, give the '
        f'state and name no method. To use {method.__name__}, make the state with {flag}.'
    )


def _type_in(config: PathLike) -> str:
    return read_config(config).model.type


def model_section(cfg: Config) -> Config:
    """Copy the `model` of a config, with its prompts and preprocessor filled in."""
    if not isinstance(cfg.get('model'), Mapping):
        raise UserError(f'{cfg.filename or "The config"} has no model=dict(type=..., ...).')
    model = copy.deepcopy(cfg.model)
    if source := cfg.get('prompt_source'):
        model.prompts = dict(model.get('prompts') or {}, source=source)
    if preprocessor := cfg.get('data_preprocessor'):
        model.setdefault('data_preprocessor', preprocessor)
    return Config(dict(model=model))
