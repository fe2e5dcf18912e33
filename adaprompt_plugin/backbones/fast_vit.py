"""open_clip's ViT with merged tokens and, if it is given their weights, int8 layers."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from torch import Tensor, nn

from .blocks import feed_forward
from .int8 import Int8Linear, quantise
from .merging import merge, patches_kept

LEAST_GELU = -0.17

Quantised = list[dict[str, tuple[Tensor, Tensor]]]  # For each block, by the name of the layer.


def has_plain_blocks(tower: Any) -> bool:
    return all(
        type(block) is ResidualAttentionBlock and type(block.mlp.gelu) in (QuickGELU, nn.GELU)
        for block in tower.transformer.resblocks
    )


def quantise_blocks(tower: Any) -> Quantised:
    layers = map(_linear_layers, tower.transformer.resblocks)
    return [{name: quantise(weight) for name, (weight, _) in own.items()} for own in layers]


def _linear_layers(block: Any) -> dict[str, tuple[Tensor, Tensor]]:
    modules = dict(out=block.attn.out_proj, c_fc=block.mlp.c_fc, c_proj=block.mlp.c_proj)
    layers = {name: (module.weight, module.bias) for name, module in modules.items()}
    return dict(layers, qkv=(block.attn.in_proj_weight, block.attn.in_proj_bias))


class FastViT:
    def __init__(self, tower: Any, quantised: Quantised | None = None) -> None:
        self.tower, self.blocks = tower, tower.transformer.resblocks
        self.layers = [SimpleNamespace(gelu=block.mlp.gelu) for block in self.blocks]
        for index, block in enumerate(self.blocks):
            for name, (weight, bias) in _linear_layers(block).items():
                floor = LEAST_GELU if name == 'c_proj' else None
                vars(self.layers[index])[name] = (
                    Int8Linear(weight, bias, *quantised[index][name], floor)
                    if quantised
                    else partial(F.linear, weight=weight, bias=bias)
                )

    def __call__(self, images: Tensor) -> Tensor:
        x = self.tower._embeds(images)
        patches, sizes = x.shape[1] - 1, x.new_ones(x.shape[:2])
        for depth, (block, layers) in enumerate(zip(self.blocks, self.layers, strict=True), 1):
            heads = layers.qkv(block.ln_1(x)).unflatten(-1, (3, block.attn.num_heads, -1))
            q, k, v = heads.permute(2, 0, 3, 1, 4)
            if block is self.blocks[-1]:  # Only the class token is read.
                x, q = x[:, :1], q[:, :, :1]
            # A merged token draws the attention of all the patches that it stands for.
            bias = sizes.log()[:, None, None]
            attended = F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
            x = x + block.ls_1(layers.out(attended))

            if (count := patches_kept(patches, depth / len(self.blocks))) < x.shape[1] - 1:
                scores = q[:, :, :1] @ k.mT / q.shape[-1] ** 0.5 + bias
                heed = scores.softmax(dim=-1).mean(dim=1)[:, 0, 1:]
                rest, rest_sizes = merge(x[:, 1:], sizes[:, 1:], block.ln_2(x[:, 1:]), heed, count)
                x, sizes = torch.cat([x[:, :1], rest], 1), torch.cat([sizes[:, :1], rest_sizes], 1)
            x = x + block.ls_2(feed_forward(layers, block.ln_2(x)))
        pooled = self.tower.ln_post(x[:, 0])
        return pooled if self.tower.proj is None else pooled @ self.tower.proj
