"""The method and the model that a user's own images get, unless the user names others."""

from collections.abc import Collection, Mapping
from typing import Any

from mmengine.config import Config

from ..config.loading import prompt_source, read_config, shipped
from ..methods import AdaPrompt
from ..registry import MODELS, find_class, parameters
from ..utils.errors import UserError

DEFAULT_METHOD = 'auto'
# The other methods' settings were chosen for OpenAI's CLIP.
SUIT_ANY_MODEL = ('Auto', 'ZeroShot')
CHOOSE_A_MODEL = {'model.type', 'model.backbone', 'model.backbone.type'}
CHOOSE_A_MODEL |= {'model.backbone.name', 'model.backbone.pretrained'}


def default_backbone(cfg: Config, named: bool, overrides: Collection[str]) -> Mapping[str, Any]:
    """SigLIP 2, or OpenAI's ViT-B/16 wherever something that the user gave may assume it.

    Args:
        named: Whether an architecture or weights were given. Weights alone are for OpenAI's
            architecture, as in every other command.
    """
    suits_any = find_class(MODELS, cfg.model).__name__ in SUIT_ANY_MODEL
    source = prompt_source(cfg)
    learnt_prompts = isinstance(source, Mapping) and 'coop' in source
    free = suits_any and not (named or learnt_prompts or CHOOSE_A_MODEL.intersection(overrides))
    return read_config(shipped('_base_/backbones')['siglip2_b16' if free else 'vit_b16']).backbone


def refuse_options_of_adaprompt(cfg: Config, overrides: Collection[str]) -> None:
    """For a run that names no method. Such options would otherwise be called unknown."""
    method = find_class(MODELS, cfg.model)
    own = parameters(AdaPrompt).keys() - parameters(method).keys()
    for key in overrides:
        if (option := key.split('.')[1]) in own:
            raise UserError(
                f'model.{option} is an option of adaprompt, and this run uses {method.__name__}. '
                'Add --method adaprompt.'
            )
        if option == 'type':
            raise UserError('Name the method whose type this replaces, as in --method adaprompt.')
