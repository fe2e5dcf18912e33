"""Which model to build, checked as far as that can be done without its weights."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config

from ..backbones.loading.weights import HUB, LOCAL
from ..backbones.text.tokenizer import tokenizing_tower
from ..classes.names import Name
from ..classes.phrases import Classes, Phrases, described, phrases_of, with_saved_words, wordings
from ..config.checks import check_config
from ..config.defaults import flatten
from ..config.description import RunDescription, asks_for_fast
from ..config.loading import (
    choose_backbone,
    override,
    prompt_source,
    read_config,
    read_prompts,
    refuse_idle_templates,
    set_prompt_source,
    shipped,
)
from ..methods import Method
from ..methods.core.state import check_owner, read_state
from ..prompts.distinct_texts import require_distinct, require_fit
from ..prompts.ensemble import check_classes
from ..registry import MODELS, build, find_class
from ..utils.devices import find_device
from ..utils.errors import UserError, blaming, unknown
from ..utils.files import PathLike

METHODS = '_base_/methods'
DEFAULT_METHOD, DEFAULT_BACKBONE = 'adaprompt', 'vit_b16'
BATCH_SIZE = 64
SMALLEST_IMAGENET = 100  # A shorter list with ImageNet's two cranes is the user's own.


@dataclass(frozen=True)
class ModelSpec:
    cfg: Config  # Only what predicting reads.
    description: RunDescription
    classes: Sequence[str]
    worded_classes: Classes  # With their phrases, and the words that a file or a state gave them.
    phrases: Phrases
    device: torch.device
    state: PathLike | None

    @property
    def seed(self) -> int:
        return self.cfg.randomness.seed

    @property
    def method(self) -> type[Method]:
        return find_class(MODELS, self.cfg.model)

    def build(self) -> Method:
        model = build(MODELS, self.cfg.model).to(self.device).eval()
        model.backbone.set_amp(self.description.amp)
        model.set_fast(self.description.fast)
        model.provenance.settings = self.description.method
        model.set_classes(self.worded_classes)
        if self.state:
            model.load_state(self.state)
        return model


def specify_model(
    method: PathLike | Config,
    classes: Classes | None,
    *,
    backbone: str | None = None,
    pretrained: str | None = None,
    templates: Sequence[str] | None = None,
    prompts: PathLike | None = None,
    state: PathLike | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    amp: bool | None = None,
    fast: bool | None = None,
    device: str | torch.device | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> ModelSpec:
    """What is None comes from `state` if that names it, and else from the method's config."""
    with blaming('the config'):
        cfg = _essentials(method if isinstance(method, Config) else _read_method(method))
    saved = read_state(state) if state else None
    _choose_prompts(cfg, prompts, templates, saved or {})
    phrases = {} if classes is None else phrases_of(classes)
    if saved:
        classes = saved['classes'] if classes is None else classes
        phrases = saved.get('phrases', {}) | phrases
        templates = saved['templates'] if templates is None else templates
        if backbone is None:
            backbone = saved['backbone']['name']
            if not backbone.startswith((LOCAL, HUB)):
                pretrained = pretrained or saved['backbone']['pretrained'] or 'none'
    choose_backbone(cfg, backbone, pretrained)
    short_forms = {
        'model.prompts.templates': templates,
        'test_dataloader.batch_size': batch_size,
        'randomness.seed': seed,
        'test_cfg.fp16': amp,
        'default_hooks.adaptation.fast': fast,
    }
    override(cfg, {key: value for key, value in short_forms.items() if value is not None})
    for key in overrides or {}:
        if not key.startswith('model.'):
            raise UserError(f'Here --cfg-options sets only keys that start with model., not {key}.')
    override(cfg, overrides or {})
    refuse_idle_templates(cfg, overrides or {})

    if not issubclass(cls := find_class(MODELS, cfg.model), Method):
        raise UserError(f'{cls.__name__} is not a Method. Choose one, such as adaprompt.')
    description, names = check_config(cfg), class_list(classes)
    worded = described(with_saved_words(names, saved) if saved else names, phrases)
    plain = list(map(str, names))
    spec = ModelSpec(cfg, description, plain, worded, phrases, find_device(device), state)
    _check_names(spec, saved)
    return spec


def _choose_prompts(
    cfg: Config, prompts: PathLike | None, templates: Sequence[str] | None, saved: dict[str, Any]
) -> None:
    """What the caller gives wins over the config, and that over the file that a state names."""
    if prompts is not None and templates is not None:
        raise UserError('Prompts take the place of templates. Give only one of the two.')
    if prompts is not None:
        set_prompt_source(cfg, read_prompts(prompts))
    elif templates is not None and prompt_source(cfg):
        set_prompt_source(cfg, None)
    elif templates is None and 'prompt_source' in saved and not prompt_source(cfg):
        set_prompt_source(cfg, saved['prompt_source'])


def method_of(state: PathLike) -> Config:
    """The config that a state was adapted with. One that does not say gets the shipped one."""
    saved = read_state(state)
    if not (settings := saved.get('settings')):
        configs = (read_config(path).model for path in shipped(METHODS).values())
        alike = [model for model in configs if model.type == saved['method']]
        options = saved['options'].items()
        same = [model for model in alike if all(model.get(k, v) == v for k, v in options)]
        settings = {**next(iter(same + alike), dict(type=saved['method'])), **saved['options']}
    if 'prompt_source' in saved and 'prompts' in settings:  # The settings have only its checksum.
        settings['prompts']['source'] = saved['prompt_source']
    parts = [settings, *(settings.get('stages') or ())]
    for key, kind in (item for part in parts for item in flatten(part).items()):
        # A registry would import a dotted name, and a file must not be able to run code.
        if key.rpartition('.')[2] == 'type' and not str(kind).isidentifier():
            raise UserError(f'{state} names the type {kind!r}. Give its method or config yourself.')
    return Config(dict(model=settings))


def method_names() -> list[str]:
    return [*shipped(METHODS), *shipped()]


def class_list(classes: Classes | None) -> list[str]:
    names = [] if classes is None or isinstance(classes, str) else list(classes)
    check_classes(names)
    # NumPy's strings would make a saved state unreadable.
    return [name if isinstance(name, Name) else str(name) for name in names]


def _read_method(name: PathLike) -> Config:
    name = os.fspath(name)
    if name in shipped(METHODS):
        return read_config(shipped(METHODS)[name])
    if os.path.isfile(name) or name.removesuffix('.py') in shipped():
        return read_config(name)
    if name in MODELS.module_dict:
        return Config(dict(model=dict(type=name)))
    raise unknown('method or config', name, method_names())


def _essentials(cfg: Config) -> Config:
    """The run of `adaprompt test` that predicting equals."""
    if not isinstance(cfg.get('model'), Mapping):
        raise UserError(f'{cfg.filename or "The config"} has no model=dict(type=..., ...).')
    model = copy.deepcopy(cfg.model)
    if source := cfg.get('prompt_source'):
        model.prompts = dict(model.get('prompts') or {}, source=source)
    if 'backbone' not in model:
        model.backbone = read_config(shipped('_base_/backbones')[DEFAULT_BACKBONE]).backbone
    if preprocessor := cfg.get('data_preprocessor'):
        model.setdefault('data_preprocessor', preprocessor)
    loader, randomness, loop = (
        cfg.get(key) or {} for key in ('test_dataloader', 'randomness', 'test_cfg')
    )
    return Config(
        dict(
            model=model,
            test_dataloader=dict(batch_size=loader.get('batch_size', BATCH_SIZE)),
            randomness=dict(seed=randomness.get('seed') or 0),
            test_cfg=dict(fp16=loop.get('fp16', False)),
            default_hooks=dict(adaptation=dict(type='AdaptationHook', fast=asks_for_fast(cfg))),
        )
    )


def _check_names(spec: ModelSpec, saved: dict[str, Any] | None) -> None:
    settings = spec.description.method
    templates = settings['prompts']['templates']
    templates = [templates] if isinstance(templates, str) else templates
    if spec.state and saved:
        source = settings['prompts'].get('source', {})
        ours = dict(method=settings['type'], classes=spec.classes, prompts=source)
        check_owner(spec.state, saved, dict(ours, templates=templates, phrases=spec.phrases))

    backbone = spec.description.backbone
    if 'source' in settings['prompts'] or 'name' not in backbone:
        return  # A file of prompts has texts of its own, and checks them.
    if tower := tokenizing_tower(backbone['name'], backbone.get('pretrained')):
        by_class = wordings(spec.worded_classes)
        require_fit(tower, templates, [word for own in by_class for word in own])
        twins = require_distinct(tower, list(spec.worded_classes), by_class)
        if twins and not saved and len(by_class) < SMALLEST_IMAGENET:
            raise UserError(f'The model cannot tell {twins[0]} apart. Remove or reword one.')
