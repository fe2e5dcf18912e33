"""open_clip's transformer blocks, less the work that no feature depends on."""

from collections.abc import Iterable
from typing import Any

import torch.nn.functional as F
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from torch import Tensor, nn

QUICK_GELU_SLOPE = 1.702


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """A hook expects open_clip's own tensors, so our shortcuts must be left out where one is."""
    return any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        for m in modules
    )


def norm_parameters(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    kinds = (nn.LayerNorm, nn.BatchNorm2d, nn.GroupNorm, nn.RMSNorm)
    layers = [layer for layer in modules if isinstance(layer, kinds)]
    return [parameter for layer in layers for parameter in layer.parameters(recurse=False)]


def outputs_at(
    places: Tensor | slice, blocks: Any, x: Tensor, mask: Tensor | None = None
) -> Tensor:
    """The output of `blocks` at some `places` of the flattened tokens: (places, width)."""
    if {type(block) for block in blocks} != {ResidualAttentionBlock}:
        for block in blocks:
            x = block(x, attn_mask=mask)
        return x.flatten(0, 1)[places]
    rows = x.shape[:2]
    x = x.flatten(0, 1)
    for block in blocks:
        attended = block.attention(block.ln_1(x).unflatten(0, rows), attn_mask=mask)
        x = x + block.ls_1(attended.flatten(0, 1))
        if block is blocks[-1]:  # From here on, no token sees another.
            x = x[places]
        x = x + block.ls_2(feed_forward(block.mlp, block.ln_2(x)))
    return x


def first_outputs(blocks: Any, x: Tensor) -> Tensor:
    """The output of `blocks` at each row's first token, which alone asks in the last attention."""
    if not len(blocks) or type(last := blocks[-1]) is not ResidualAttentionBlock:
        return outputs_at(slice(None, None, x.shape[1]), blocks, x)
    x = outputs_at(slice(None), blocks[:-1], x).view(x.shape)
    normed = last.ln_1(x)
    x = x[:, 0] + last.ls_1(last.attention(normed[:, :1], normed, normed)[:, 0])
    return x + last.ls_2(feed_forward(last.mlp, last.ln_2(x)))


def feed_forward(mlp: Any, x: Tensor) -> Tensor:
    if type(mlp.gelu) is not QuickGELU:
        return mlp.c_proj(mlp.gelu(mlp.c_fc(x)))
    # x sigmoid(ax) is silu(ax) / a. Written so, it makes no copy of the widest activations.
    hidden = mlp.c_fc(x).mul_(QUICK_GELU_SLOPE)
    return mlp.c_proj(F.silu(hidden, inplace=not hidden.requires_grad).div_(QUICK_GELU_SLOPE))


def projected(vit: Any, pooled: Tensor) -> Tensor:
    return pooled if vit.proj is None else pooled @ vit.proj
