"""Any open_clip model as a frozen backbone."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from mmengine.utils import to_2tuple
from open_clip.model import CLIP, CustomTextCLIP
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import VisionTransformer
from torch import Tensor, nn

from ..registry import MODELS
from ..utils.errors import UserError
from .base import Backbone
from .blocks import first_outputs, has_hooks, is_standard, outputs, projected
from .fast.towers import FastTower
from .fast.vits import open_clip_towers, timm_towers
from .loading.weights import Weights
from .split import Split, cut
from .timm_vit import is_timm_vit


@MODELS.register_module()
class OpenCLIP(Backbone):
    """A frozen open_clip model, with its preprocessing.

    Args:
        name: Anything that open_clip takes, `hf-hub:` and `local-dir:` included, or a
            folder that transformers' `save_pretrained` wrote.
        pretrained: A tag or a file of weights. With a built-in name, None means random weights.
    """

    def __init__(
        self, name: str, pretrained: str | None = None, chunk_size: int | None = None
    ) -> None:
        super().__init__(chunk_size)
        self.weights = Weights.find(name, pretrained)
        clip, tokenizer = self.weights.load()
        if not all(hasattr(clip, part) for part in ('visual', 'encode_text', 'logit_scale')):
            raise UserError(
                f'{name} ({type(clip).__name__}) does not compare images with texts. '
                'Choose another backbone.'
            )
        name, pretrained = self.weights.name, self.weights.pretrained
        preprocess_cfg = open_clip.get_model_preprocess_cfg(clip)
        config = self.weights.architecture()
        self.freeze(clip, tokenizer, preprocess_cfg, name, pretrained, self.weights.random, config)

    def encode(self, images: Tensor) -> Tensor:
        tower = self.clip.visual
        if (side := images.shape[-1]) in list(self.costs_by_side())[1:]:
            return _encode_smaller(tower, images, side)
        if self._uses_shortcut():
            return _vit_tail(tower, tower.transformer.resblocks, tower._embeds(images))
        return self.clip.encode_image(images)

    def costs_by_side(self) -> dict[int, float]:
        tower, (height, side) = self.clip.visual, to_2tuple(self.preprocess_cfg['size'])
        if type(tower) not in (VisionTransformer, ModifiedResNet) or height != side:
            return super().costs_by_side()
        stride, class_token = _stride(tower), type(tower) is VisionTransformer
        cells = {s: (s // stride) ** 2 + class_token for s in range(side, side // 2 - 1, -stride)}
        return {smaller: count / cells[side] for smaller, count in cells.items()}

    def fast_towers(self) -> Iterator[FastTower]:
        tower = self.clip.visual
        ours = getattr(self.encode, '__func__', None) is OpenCLIP.encode
        plain = ours and type(self.clip) in (CLIP, CustomTextCLIP)
        if plain and self.device.type == 'cpu':
            if reads_class_token(tower):
                yield from open_clip_towers(tower, self.may_merge_tokens)
            elif is_timm_vit(tower):
                yield from timm_towers(tower, self.may_merge_tokens)
        yield from super().fast_towers()

    def split(self, blocks: int) -> Split:
        tower = self.clip.visual
        if type(tower) is VisionTransformer:
            front, tail = cut(tower.transformer.resblocks, blocks)
            # All that lies neither in the blocks nor before them belongs to the head.
            body = ('transformer', 'conv1', 'class_embedding', 'positional_embedding', 'ln_pre')
            head = [p for name, p in tower.named_parameters() if not name.startswith(body)]
            encoders = partial(_vit_front, tower, front), partial(_vit_tail, tower, tail)
            return Split(self, *encoders, [*tail.parameters(), *head])
        if type(tower) is ModifiedResNet:
            front, tail = cut([*tower.layer1, *tower.layer2, *tower.layer3, *tower.layer4], blocks)
            tail.append(tower.attnpool)
            return Split(self, partial(_resnet_front, tower, front), tail, [*tail.parameters()])
        return super().split(blocks)

    def _uses_shortcut(self) -> bool:
        return type(self.clip) in (CLIP, CustomTextCLIP) and _has_shortcut(self.clip.visual)

    def _is_thread_safe(self) -> bool:
        """The tower is thread-safe if it runs no code of a user's."""
        tower = self.clip.visual
        if type(self) is not OpenCLIP or type(self.clip) not in (CLIP, CustomTextCLIP):
            return False
        if _has_shortcut(tower):
            return all(map(is_standard, tower.transformer.resblocks))
        return is_timm_vit(tower) and not has_hooks(tower.modules())


def reads_class_token(tower: Any) -> bool:
    return type(tower) is VisionTransformer and tower.attn_pool is None and tower.pool_type == 'tok'


def _has_shortcut(tower: Any) -> bool:
    return reads_class_token(tower) and not has_hooks(tower.modules())


def _stride(tower: Any) -> int:
    return tower.patch_size[0] if type(tower) is VisionTransformer else 32


def _encode_smaller(tower: Any, images: Tensor, side: int) -> Tensor:
    """Encode smaller images, by resampling the positional embeddings to their grid."""
    name = 'positional_embedding'
    name = name if type(tower) is VisionTransformer else f'attnpool.{name}'
    first, grid = (positions := tower.get_parameter(name))[:1], positions[1:].T
    grid = grid.unflatten(1, (math.isqrt(grid.shape[1]), -1))[None]
    grid = F.interpolate(grid, side // _stride(tower), mode='bicubic')[0].flatten(1)
    positions = torch.cat([first, grid.T])
    if not _has_shortcut(tower):
        return torch.func.functional_call(tower, {name: positions}, images)
    patches = tower.conv1(images).flatten(2).mT
    tokens = torch.cat([tower.class_embedding.expand(len(images), 1, -1), patches], dim=1)
    return _vit_tail(tower, tower.transformer.resblocks, tower.ln_pre(tokens + positions))


def _vit_front(tower: Any, blocks: nn.Module, images: Tensor) -> Tensor:
    x = tower._embeds(images)
    return outputs(blocks, x) if _has_shortcut(tower) else blocks(x)


def _vit_tail(tower: Any, blocks: nn.Module, x: Tensor) -> Tensor:
    if _has_shortcut(tower):
        pooled = tower.ln_post(first_outputs(blocks, x))
    else:
        pooled, _tokens = tower._pool(blocks(x))
    return projected(tower, pooled)


def _resnet_front(tower: Any, blocks: nn.Module, images: Tensor) -> Tensor:
    return blocks(tower.stem(images))
