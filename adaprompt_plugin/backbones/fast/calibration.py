"""What the quick towers need to know about timm's ViT, measured on made-up images.

A user's images would serve a little better, but then a feature would depend on its folder.
"""

from copy import deepcopy
from typing import Any, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from ..blocks import Block, attend
from ..timm_vit import as_open_clip
from .int8 import smoothing_for
from .quick_blocks import Smoothings, linear_layers

IMAGES = 2
REGISTER_ATTENTION = 4  # In some block, a register gets this many times an even share of attention.


class Calibration(TypedDict):
    smoothings: list[Smoothings]  # One for each block.
    # The positions whose tokens gather information from the whole image, whatever it shows. See
    # Darcet et al., "Vision Transformers Need Registers" (ICLR 2024).
    registers: list[int]


def calibrate(vit: Any) -> Calibration:
    """Run the tower in float64, so that every processor and thread count gets the same result."""
    images = _clouds(vit.patch_embed.img_size)
    x = _in_float64(vit.norm_pre)(vit._pos_embed(_in_float64(vit.patch_embed)(images)))
    smoothings, most_attention = [], x.new_zeros(x.shape[1])
    for module in map(as_open_clip, map(_in_float64, vit.blocks)):
        block, inputs = Block.in_float(module), dict(qkv=module.ln_1(x))
        query, key, value = block.heads(block.project(x))
        inputs['out'] = attend(query, key, value)
        x = block.add_attended(x, inputs['out'])
        inputs['c_fc'] = module.ln_2(x)
        x = block.add_mlp(x)

        layers = linear_layers(module)
        smoothings.append({name: smoothing_for(layers[name][0], inputs[name]) for name in inputs})
        attention = (query @ key.mT / query.shape[-1] ** 0.5).softmax(dim=-1).mean(dim=(1, 2))
        most_attention = most_attention.maximum(attention.amin(dim=0))
    is_register = most_attention > REGISTER_ATTENTION / x.shape[1]
    return Calibration(smoothings=smoothings, registers=is_register.nonzero()[:, 0].tolist())


def _in_float64(module: Any) -> Any:
    return deepcopy(module).double()


def _clouds(size: tuple[int, int]) -> Tensor:
    """Normalised images with both smooth and finely textured regions, as photographs have."""
    generator = torch.Generator().manual_seed(0)

    def blotches(cells: int) -> Tensor:
        grey, colour = (
            2 * torch.rand(IMAGES, channels, cells, cells, generator=generator).double() - 1
            for channels in (1, 3)
        )
        return F.interpolate(grey + colour / 2, size, mode='bilinear')

    background, roughness = blotches(4), 2 * blotches(8).abs()
    texture = sum(blotches(cells) * cells**-0.3 for cells in (8, 16, 32, 64, 128))
    return (background + roughness * texture).clamp(-1, 1)
