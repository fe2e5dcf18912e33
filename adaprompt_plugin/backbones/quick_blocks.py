"""open_clip's transformer block on the quickest layers that a processor has."""

from collections.abc import Callable
from functools import partial
from itertools import starmap
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.nn.functional as F
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from torch import Tensor, nn
from torchvision.transforms import Compose

from ..errors import first_line
from .amx import Bfloat16Linear, cpu_has_amx
from .blocks import QUICK_GELU_SLOPE, feed_forward
from .int8 import Int8Linear, cpu_has_int8, quantise

LEAST_GELU = -0.17
LEAST_WIDTH = 256  # In a narrower tower, converting the numbers takes longer than it saves.

Layer = Callable[[Tensor], Tensor]
Quantised = dict[str, tuple[Tensor, Tensor]]  # By the name of the layer.


def quick_types(transformer: Any) -> list[torch.dtype]:
    """Those that its blocks can run in on this processor, the quickest first."""
    plain = all(
        type(block) is ResidualAttentionBlock and type(block.mlp.gelu) in (QuickGELU, nn.GELU)
        for block in transformer.resblocks
    )
    has = {torch.bfloat16: cpu_has_amx(), torch.int8: cpu_has_int8()}
    return [dtype for dtype in has if has[dtype] and plain and transformer.width >= LEAST_WIDTH]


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


class QuickBlock:
    """The norms and the attention of `block`, around other linear layers. It has no gradient."""

    def __init__(self, block: Any, qkv: Layer, out: Layer, mlp: Layer) -> None:
        self.block, self.qkv, self.out, self.mlp = block, qkv, out, mlp

    @classmethod
    def in_int8(cls, block: Any, quantised: Quantised | None = None) -> Self:
        quantised = quantised or quantise_block(block)
        out, c_fc, c_proj, qkv = (
            Int8Linear(weight, bias, *quantised[name], LEAST_GELU if name == 'c_proj' else None)
            for name, (weight, bias) in _linear_layers(block).items()
        )
        mlp = SimpleNamespace(c_fc=c_fc, gelu=block.mlp.gelu, c_proj=c_proj)
        return cls(block, qkv, out, partial(feed_forward, mlp))

    @classmethod
    def in_bfloat16(cls, block: Any) -> Self:
        out, c_fc, c_proj, qkv = starmap(Bfloat16Linear, _linear_layers(block).values())
        c_fc.activation = 'gelu'
        if type(block.mlp.gelu) is QuickGELU:  # x sigmoid(ax) is swish(ax) / a.
            c_fc.activation, c_fc.scale = 'swish', QUICK_GELU_SLOPE
            c_proj.input_scale = 1 / QUICK_GELU_SLOPE
        return cls(block, qkv, out, Compose([c_fc, c_proj]))

    def __call__(
        self, x: Tensor, attn_mask: Tensor | None = None, first_only: bool = False
    ) -> Tensor:
        block = self.block
        heads = self.qkv(block.ln_1(x)).unflatten(-1, (3, block.attn.num_heads, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        if first_only:
            x, q = x[:, :1], q[:, :, :1]
        mask = None if attn_mask is None else attn_mask.unflatten(0, (len(x), -1))
        attended = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        x = x + block.ls_1(self.out(attended))
        return x + block.ls_2(self.mlp(block.ln_2(x)))
