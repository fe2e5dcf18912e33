"""Image features, for every kind of open_clip image tower."""

from typing import Any

import torch
from open_clip.model import CLIP, CustomTextCLIP
from open_clip.transformer import VisionTransformer
from torch import Tensor

from .blocks import outputs_at


def encode_image(clip: Any, images: Tensor) -> Tensor:
    """`clip.encode_image`, by a shorter way where the feature is read at the class token."""
    tower = clip.visual
    standard = type(clip) in (CLIP, CustomTextCLIP) and type(tower) is VisionTransformer
    if not standard or tower.attn_pool is not None or tower.pool_type != 'tok':
        return clip.encode_image(images)
    x = tower._embeds(images)
    class_tokens = torch.arange(len(x), device=x.device) * x.shape[1]
    pooled = tower.ln_post(outputs_at(class_tokens, tower.transformer, x))
    return pooled if tower.proj is None else pooled @ tower.proj
