"""open_clip's transformer blocks, less the work that no feature depends on."""

from typing import Any

import torch.nn.functional as F
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from torch import Tensor

QUICK_GELU_SLOPE = 1.702


def outputs_at(places: Tensor, transformer: Any, x: Tensor, mask: Tensor | None = None) -> Tensor:
    """`transformer(x, mask)` at some `places` of the flattened tokens: (places, width)."""
    blocks = transformer.resblocks
    if any(type(block) is not ResidualAttentionBlock for block in blocks):
        return transformer(x, attn_mask=mask).flatten(0, 1)[places]
    rows = x.shape[:2]
    x = x.flatten(0, 1)
    for block in blocks:
        attended = block.attention(block.ln_1(x).unflatten(0, rows), attn_mask=mask)
        x = x + block.ls_1(attended.flatten(0, 1))
        if block is blocks[-1]:  # From here on, no token sees another.
            x = x[places]
        x = x + block.ls_2(_feed_forward(block.mlp, block.ln_2(x)))
    return x


def _feed_forward(mlp: Any, x: Tensor) -> Tensor:
    if type(mlp.gelu) is not QuickGELU:
        return mlp(x)
    # x sigmoid(ax) is silu(ax) / a. Written so, it makes no copy of the widest activations.
    hidden = mlp.c_fc(x).mul_(QUICK_GELU_SLOPE)
    return mlp.c_proj(F.silu(hidden, inplace=not hidden.requires_grad).div_(QUICK_GELU_SLOPE))
