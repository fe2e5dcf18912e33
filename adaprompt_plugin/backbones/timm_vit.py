"""Recognising timm's plain ViT, which SigLIP has, and reading its blocks by open_clip's names."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from open_clip.transformer import QuickGELU
from timm import layers
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from torch import nn

from .description import LIBRARIES, package_of

ACTIVATIONS: dict[type, Callable[[], nn.Module]] = {
    layers.GELU: nn.GELU,
    layers.GELUTanh: partial(nn.GELU, 'tanh'),
    layers.QuickGELU: QuickGELU,
}


def is_timm_vit(tower: Any) -> bool:
    """Whether the image tower is timm's ViT with plain blocks, and runs no code of a user's."""
    return (
        type(getattr(tower, 'trunk', None)) is VisionTransformer
        and all(package_of(type(m)) in LIBRARIES for m in tower.modules())
        and not any('forward' in vars(m) for m in tower.modules())
        and all(map(_is_plain, tower.trunk.blocks))
    )


def _is_plain(block: Any) -> bool:
    if (type(block), type(block.attn), type(block.mlp)) != (Block, Attention, layers.Mlp):
        return False
    attn, mlp = block.attn, block.mlp
    linears = attn.qkv, attn.proj, mlp.fc1, mlp.fc2
    # Any further parameter belongs to a norm or a gate, which we would leave out.
    count = len([*attn.parameters(), *mlp.parameters()])
    return count == 2 * len(linears) and all(
        type(layer) is nn.Linear and layer.bias is not None for layer in linears
    )


def as_open_clip(block: Any) -> Any:
    """A plain block's own layers, under the names that open_clip gives them."""
    attn, mlp = block.attn, block.mlp
    activation = ACTIVATIONS.get(type(mlp.act), lambda: mlp.act)()
    return SimpleNamespace(
        ln_1=block.norm1,
        attn=SimpleNamespace(
            num_heads=attn.num_heads,
            in_proj_weight=attn.qkv.weight,
            in_proj_bias=attn.qkv.bias,
            out_proj=attn.proj,
        ),
        ls_1=block.ls1,
        ln_2=block.norm2,
        mlp=nn.Sequential(OrderedDict(c_fc=mlp.fc1, gelu=activation, c_proj=mlp.fc2)),
        ls_2=block.ls2,
    )
