"""Which model to build, checked as far as that can be done without its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config

from ..backbones.loading.metadata import HUB, LOCAL
from ..backbones.text.tokenizer import tokenizing_tower
from ..classes.names import Name
from ..classes.phrases import Classes, Phrases, described, phrases_of, with_saved_words, wordings
from ..config.checks import check_model, check_seed
from ..config.description import RunDescription, asks_for_fast
from ..config.loading import (
    choose_backbone,
    override,
    prompt_source,
    read_prompts,
    refuse_idle_templates,
    set_prompt_source,
)
from ..methods import Method
from ..methods.core.description import require_same
from ..methods.core.state import read_state
from ..methods.core.teaching import cannot_be_taught
from ..prompts.distinct_texts import require_distinct, require_fit
from ..prompts.ensemble import check_classes
from ..registry import MODELS, STAGES, build, find_class
from ..stages import TaughtLabels
from ..utils.devices import find_device
from ..utils.errors import UserError, blaming, require_flags
from ..utils.files import PathLike
from .defaults import DEFAULT_METHOD, default_backbone, refuse_options_of_adaprompt
from .method_config import method_of, model_section, read_method, require_method

BATCH_SIZE = 64
SMALLEST_IMAGENET = 100  # Longer lists may have two classes of one name, as ImageNet has 'crane'.


@dataclass(frozen=True)
class ModelSpec:
    cfg: Config  # It has only the `model` section.
    description: RunDescription
    classes: Sequence[str]
    worded_classes: Classes  # With their phrases, and the words that a file or a state gave them.
    phrases: Phrases
    device: torch.device
    state: PathLike | None
    seed: int
    gpu_decode: bool = False

    @property
    def method(self) -> type[Method]:
        return find_class(MODELS, self.cfg.model)

    def build(self, store_features: bool = False) -> Method:
        """With `store_features`, a costly text tower keeps its features in the cache."""
        return self.complete(self.build_encoder(), store_features)

    def build_encoder(self) -> Method:
        """The model without its classes and state. It is enough for encoding images."""
        if self.gpu_decode and self.device.type != 'cuda':
            raise UserError(f'--gpu-decode needs a GPU, not {self.device}. Leave it out.')
        model = build(MODELS, self.cfg.model).to(self.device).eval()
        model.backbone.gpu_decode = self.gpu_decode
        model.backbone.set_amp(self.description.amp)
        model.set_fast(self.description.fast)
        return model

    def complete(self, model: Method, store_features: bool) -> Method:
        """Give the classes and the state to a model from `build_encoder`."""
        model.backbone.text.stores_features = store_features
        model.provenance.settings = self.description.method
        model.set_classes(self.worded_classes)
        if self.state:
            model.load_state(self.state)
        return model


def specify_model(
    method: PathLike | Config | None,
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
    gpu_decode: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> ModelSpec:
    """An argument that is None is taken from `state` if possible, and otherwise from the config."""
    saved, overrides = read_state(state) if state else None, overrides or {}
    for key in overrides:
        if not key.startswith('model.'):
            raise UserError(f'Here --cfg-options sets only keys that start with model., not {key}.')
    with blaming('the config'):
        if method is None:
            given = method_of(state, saved) if state and saved else read_method(DEFAULT_METHOD)
            refuse_options_of_adaprompt(given, overrides)
        else:
            given = method if isinstance(method, Config) else read_method(method)
        cfg = model_section(given)
        if batch_size is None:
            batch_size = (given.get('test_dataloader') or {}).get('batch_size', BATCH_SIZE)
        seed = (given.get('randomness') or {}).get('seed') or 0 if seed is None else seed
        amp = (given.get('test_cfg') or {}).get('fp16', False) if amp is None else amp
        fast = asks_for_fast(given) if fast is None else fast
    _choose_prompts(cfg, prompts, templates, saved or {})
    phrases = {} if classes is None else phrases_of(classes)
    if saved:
        classes = saved['classes'] if classes is None else classes
        phrases = saved['phrases'] | phrases
        templates = saved['templates'] if templates is None else templates
        if backbone is None:
            backbone = saved['backbone']['name']
            if not backbone.startswith((LOCAL, HUB)):
                pretrained = pretrained or saved['backbone']['pretrained'] or 'none'
    if 'backbone' not in cfg.model:
        named = backbone is not None or pretrained is not None
        cfg.model.backbone = default_backbone(cfg, named, overrides)
    choose_backbone(cfg, backbone, pretrained)
    if templates is not None:
        override(cfg, {'model.prompts.templates': templates})
    override(cfg, overrides)
    refuse_idle_templates(cfg, overrides)

    if not issubclass(cls := find_class(MODELS, cfg.model), Method):
        raise UserError(f'{cls.__name__} is not a Method. Choose one, such as auto.')
    if state and saved:
        require_method(state, saved, cls)
    check_seed(seed)
    require_flags(amp=amp, fast=fast)
    with blaming('model'):
        description = RunDescription.of_model(cfg.model, batch_size=batch_size, amp=amp, fast=fast)
        check_model(description)
    names = class_list(classes)
    worded = described(with_saved_words(names, saved) if saved else names, phrases)
    plain = list(map(str, names))
    device = find_device(device)
    spec = ModelSpec(cfg, description, plain, worded, phrases, device, state, seed, gpu_decode)
    _check_names(spec, saved)
    return spec


def _choose_prompts(
    cfg: Config, prompts: PathLike | None, templates: Sequence[str] | None, saved: dict[str, Any]
) -> None:
    """The arguments override the config, and the config overrides the prompts of a saved state."""
    if prompts is not None and templates is not None:
        raise UserError('Prompts take the place of templates. Give only one of the two.')
    if prompts is not None:
        set_prompt_source(cfg, read_prompts(prompts))
    elif templates is not None and prompt_source(cfg):
        set_prompt_source(cfg, None)
    elif templates is None and 'prompt_source' in saved and not prompt_source(cfg):
        set_prompt_source(cfg, saved['prompt_source'])


def require_teachable(spec: ModelSpec) -> None:
    stages = [stage['type'] for stage in spec.description.method.get('stages') or ()]
    if not any(issubclass(STAGES.get(stage), TaughtLabels) for stage in stages):
        raise cannot_be_taught(spec.method.__name__)


def class_list(classes: Classes | None) -> list[str]:
    names = [] if classes is None or isinstance(classes, str) else list(classes)
    check_classes(names)
    # NumPy's strings would make a saved state unreadable.
    return [name if isinstance(name, Name) else str(name) for name in names]


def _check_names(spec: ModelSpec, saved: dict[str, Any] | None) -> None:
    settings = spec.description.method
    templates = settings['prompts']['templates']
    templates = [templates] if isinstance(templates, str) else templates
    if spec.state and saved:
        source = settings['prompts'].get('source', {})
        ours = dict(classes=spec.classes, prompts=source)
        require_same(spec.state, saved, dict(ours, templates=templates, phrases=spec.phrases))

    backbone = spec.description.backbone
    if 'source' in settings['prompts'] or 'name' not in backbone:
        return  # A file of prompts has texts of its own, and checks them.
    if tower := tokenizing_tower(backbone['name'], backbone.get('pretrained')):
        by_class = wordings(spec.worded_classes)
        require_fit(tower, templates, [word for own in by_class for word in own])
        twins = require_distinct(tower, list(spec.worded_classes), by_class)
        if twins and not saved and len(by_class) < SMALLEST_IMAGENET:
            raise UserError(f'The model cannot tell {twins[0]} apart. Remove or reword one.')
