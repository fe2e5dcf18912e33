"""open_clip's transformer block with int8 layers."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from torch import Tensor, nn

from ..errors import first_line
from .blocks import feed_forward
from .int8 import Int8Linear, cpu_has_int8, quantise

LEAST_GELU = -0.17
LEAST_INT8_WIDTH = 256  # In a narrower tower, making the integers takes longer than they save.

Quantised = dict[str, tuple[Tensor, Tensor]]  # By the name of the layer.


def suits_int8(transformer: Any) -> bool:
    plain = all(
        type(block) is ResidualAttentionBlock and type(block.mlp.gelu) in (QuickGELU, nn.GELU)
        for block in transformer.resblocks
    )
    return plain and cpu_has_int8() and transformer.width >= LEAST_INT8_WIDTH


def fault_of(encode: Callable[[], Tensor], wanted: Tensor, least_cosine: float) -> str | None:
    """Why `encode` cannot stand in for what gave the `wanted` features, if it cannot."""
    try:
        cosine = float(F.cosine_similarity(encode(), wanted).mean())
    except Exception as error:  # A compiler or a kernel may be missing in many ways.
        return f'it does not run here: {first_line(error)}'
    return None if cosine >= least_cosine else f'its features stray (cosine {cosine:.3f})'


def quantise_block(block: Any) -> Quantised:
    return {name: quantise(weight) for name, (weight, _) in _linear_layers(block).items()}


def _linear_layers(block: Any) -> dict[str, tuple[Tensor, Tensor]]:
    modules = dict(out=block.attn.out_proj, c_fc=block.mlp.c_fc, c_proj=block.mlp.c_proj)
    layers = {name: (module.weight, module.bias) for name, module in modules.items()}
    return dict(layers, qkv=(block.attn.in_proj_weight, block.attn.in_proj_bias))


class Int8Block:
    """With `first_only`, it gives the first token's output alone."""

    def __init__(self, block: Any, quantised: Quantised, first_only: bool = False) -> None:
        self.block, self.gelu, self.first_only = block, block.mlp.gelu, first_only
        self.out, self.c_fc, self.c_proj, self.qkv = (
            Int8Linear(weight, bias, *quantised[name], LEAST_GELU if name == 'c_proj' else None)
            for name, (weight, bias) in _linear_layers(block).items()
        )

    def __call__(self, x: Tensor, attn_mask: Tensor | None = None) -> Tensor:
        block = self.block
        heads = self.qkv(block.ln_1(x)).unflatten(-1, (3, block.attn.num_heads, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        if self.first_only:
            x, q = x[:, :1], q[:, :, :1]
        mask = None if attn_mask is None else attn_mask.unflatten(0, (len(x), -1))
        attended = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        x = x + block.ls_1(self.out(attended))
        return x + block.ls_2(feed_forward(self, block.ln_2(x)))
