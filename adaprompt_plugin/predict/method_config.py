"""Finds the config of a method: by its name, in a file, or in the state that it saved."""

import copy
import os
from collections.abc import Mapping

from mmengine.config import Config

from ..config.defaults import flatten
from ..config.loading import read_config, shipped
from ..methods.core.state import read_state
from ..registry import MODELS, parameters
from ..upgrades.old_files import guess_method
from ..utils.errors import UserError, unknown
from ..utils.files import PathLike

METHODS = '_base_/methods'
DEFAULT_BACKBONE = 'vit_b16'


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


def method_of(state: PathLike) -> Config:
    """Return the config that a state was adapted with, or a shipped one if it names none."""
    saved = read_state(state)
    configs = (read_config(path).model for path in shipped(METHODS).values())
    settings = saved['settings'] or guess_method(saved, configs)
    if 'prompt_source' in saved and 'prompts' in settings:  # The settings have only a checksum.
        settings['prompts']['source'] = saved['prompt_source']
    parts = [settings, *(settings.get('stages') or ())]
    for key, kind in (item for part in parts for item in flatten(part).items()):
        # A registry would import a dotted name, and a file must not be able to run code.
        if key.rpartition('.')[2] == 'type' and not str(kind).isidentifier():
            raise UserError(f'{state} names the type {kind!r}. Give its method or config yourself.')
    # Unset options are left out, since a subclass may pass its own value for one to its base.
    defaults = parameters(MODELS.module_dict.get(settings['type'], object))
    unset = {key for key in defaults if defaults[key] is None and settings.get(key) is None}
    return Config(dict(model={key: settings[key] for key in settings if key not in unset}))


def model_section(cfg: Config) -> Config:
    """Copy the `model` of a config, with its backbone, prompts and preprocessor filled in."""
    if not isinstance(cfg.get('model'), Mapping):
        raise UserError(f'{cfg.filename or "The config"} has no model=dict(type=..., ...).')
    model = copy.deepcopy(cfg.model)
    if source := cfg.get('prompt_source'):
        model.prompts = dict(model.get('prompts') or {}, source=source)
    if 'backbone' not in model:
        model.backbone = read_config(shipped('_base_/backbones')[DEFAULT_BACKBONE]).backbone
    if preprocessor := cfg.get('data_preprocessor'):
        model.setdefault('data_preprocessor', preprocessor)
    return Config(dict(model=model))
