"""open_clip's transformer block on the quickest layers that a processor has."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import torch
import torch.nn.functional as F
from open_clip.transformer import QuickGELU
from torch import Tensor, nn
from torchvision.transforms import Compose

from ...utils.errors import first_line
from ..blocks import QUICK_GELU_SLOPE, Block
from .amx import Bfloat16Linear, cpu_has_amx
from .int8 import Int8Linear, Smoothing, cpu_has_int8, quantise

LEAST_GELU, LEAST_SILU = -0.17, -0.2785
LEAST_WIDTH = 256  # In a narrower tower, converting the numbers takes longer than it saves.

Quantised = dict[str, tuple[Tensor, Tensor]]  # By the name of the layer.
Smoothings = dict[str, Smoothing]  # Likewise.


def quick_types(blocks: Sequence[Any]) -> list[torch.dtype]:
    """The low-precision types that standard blocks can use on this processor, fastest first."""
    suited = all(
        type(block.mlp.gelu) in (QuickGELU, nn.GELU) and block.mlp.c_fc.in_features >= LEAST_WIDTH
        for block in blocks
    )
    has = {torch.bfloat16: cpu_has_amx(), torch.int8: cpu_has_int8()}
    return [dtype for dtype in has if has[dtype] and suited]


def mismatch(encode: Callable[[], Tensor], wanted: Tensor, least_cosine: float) -> str | None:
    """Why `encode` fails to reproduce the `wanted` features, or None if it succeeds."""
    try:
        cosine = float(F.cosine_similarity(encode(), wanted).mean())
    except Exception as error:  # A compiler or a kernel may be missing in many ways.
        return f'it does not run here: {first_line(error)}'
    return None if cosine >= least_cosine else f'its features differ too much (cosine {cosine:.3f})'


def quantise_block(block: Any, smoothings: Smoothings) -> Quantised:
    layers = linear_layers(block).items()
    return {name: quantise(weight, smoothings.get(name)) for name, (weight, _) in layers}


def in_int8(
    block: Any,
    quantised: Quantised | None = None,
    smoothings: Smoothings | None = None,
    class_token: bool = True,
) -> Block:
    smoothings = smoothings or {}
    quantised = quantised or quantise_block(block, smoothings)
    out, c_fc, c_proj, qkv = (
        Int8Linear(
            *layer, *quantised[name], class_token=class_token, smoothing=smoothings.get(name)
        )
        for name, layer in linear_layers(block).items()
    )
    activation, c_proj.floor = block.mlp.gelu, LEAST_GELU
    if type(activation) is QuickGELU:
        c_fc.scale, c_proj.input_scale = QUICK_GELU_SLOPE, 1 / QUICK_GELU_SLOPE
        activation, c_proj.floor = partial(F.silu, inplace=True), LEAST_SILU
    return Block(block, qkv, out, Compose([c_fc, activation, c_proj]))


def in_bfloat16(block: Any) -> Block:
    out, c_fc, c_proj, qkv = starmap(Bfloat16Linear, linear_layers(block).values())
    c_fc.activation = 'gelu'
    if type(block.mlp.gelu) is QuickGELU:
        c_fc.scale, c_proj.input_scale = QUICK_GELU_SLOPE, 1 / QUICK_GELU_SLOPE
        c_fc.activation = 'swish'
    return Block(block, qkv, out, Compose([c_fc, c_proj]))


def linear_layers(block: Any) -> dict[str, tuple[Tensor, Tensor]]:
    modules = dict(out=block.attn.out_proj, c_fc=block.mlp.c_fc, c_proj=block.mlp.c_proj)
    layers = {name: (module.weight, module.bias) for name, module in modules.items()}
    return dict(layers, qkv=(block.attn.in_proj_weight, block.attn.in_proj_bias))
