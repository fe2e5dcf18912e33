"""open_clip's ViT and timm's on quick layers, with or without token merging."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from timm.layers import AttentionPoolLatent
from torch import Tensor

from ...utils.errors import UserError
from ...utils.files import digest, features_dir, read_tensors, write_tensors
from ..blocks import Block, Layer, attend, first_outputs, is_standard, projected
from ..timm_vit import as_open_clip
from .merging import merge_by_class_token, merge_by_keys, token_counts
from .quick_blocks import (
    Quantised,
    in_bfloat16,
    in_int8,
    linear_layers,
    quantise_block,
    quick_types,
)
from .towers import LEAST_COSINE, FastTower

LEAST_MERGED_COSINE = 0.985  # Stricter, since the same tower without merging comes next.
NAMES = {torch.bfloat16: 'AMX bfloat16', torch.int8: 'int8'}
KIND, FORMAT = 'int8 tower', 1


def open_clip_towers(vit: Any, may_merge: bool) -> Iterator[FastTower]:
    modules, tokens = vit.transformer.resblocks, len(vit.positional_embedding)
    for dtype in quick_types(modules) if all(map(is_standard, modules)) else ():
        blocks = _quick_blocks(modules[:-1], dtype, class_token=True)
        counts = token_counts(tokens, len(modules))[:-1] if may_merge else []
        encode = partial(_encode_open_clip, vit, blocks)
        yield from _towers(encode, dtype, tokens, counts, LEAST_MERGED_COSINE)


def timm_towers(tower: Any, may_merge: bool) -> Iterator[FastTower]:
    vit = tower.trunk
    modules, tokens = list(map(as_open_clip, vit.blocks)), vit.patch_embed.num_patches
    pool = vit.attn_pool
    weighs_tokens = type(pool) is AttentionPoolLatent and pool.pos_embed is None
    merges = may_merge and weighs_tokens and not vit.num_prefix_tokens
    for dtype in quick_types(modules):
        blocks = _quick_blocks(modules, dtype, vit.has_class_token)
        if dtype is torch.int8:
            # The patches of a plain background differ only by their positions, which int8 would
            # round away in SigLIP's first attention.
            first = Block.in_float(modules[0])
            blocks[0].qkv, blocks[0].out = (partial(_by_image, f) for f in (first.qkv, first.out))
        counts = token_counts(tokens, len(blocks)) if merges else []
        # Attention pooling reads every token, so merging moves the features further than CLIP's.
        yield from _towers(
            partial(_encode_timm, tower, blocks), dtype, tokens, counts, LEAST_COSINE
        )


def _towers(
    encode: Callable[[list[int], Tensor], Tensor],
    dtype: torch.dtype,
    tokens: int,
    counts: list[int],
    least_merged_cosine: float,
) -> Iterator[FastTower]:
    if min(counts, default=tokens) < tokens:
        name = f'{NAMES[dtype]}, tokens merged'
        yield FastTower(name, partial(encode, counts), dtype, least_merged_cosine)
    yield FastTower(NAMES[dtype], partial(encode, []), dtype)


def _quick_blocks(modules: Sequence[Any], dtype: torch.dtype, class_token: bool) -> list[Block]:
    if dtype is torch.bfloat16:
        return list(map(in_bfloat16, modules))
    return list(map(partial(in_int8, class_token=class_token), modules, _quantised(modules)))


def _quantised(modules: Sequence[Any]) -> list[Quantised]:
    # We cannot reuse the backbone's checksum, since the weights may have changed after it.
    weights = [weight for module in modules for weight, _ in linear_layers(module).values()]
    crcs = [zlib.crc32(weight.detach().contiguous().numpy().data) for weight in weights]
    path = features_dir() / f'v{FORMAT}-{digest(crcs)}.tower'
    with suppress(UserError):  # It is missing or damaged.
        return read_tensors(path, KIND, FORMAT)['blocks']
    quantised = list(map(quantise_block, modules))
    with suppress(UserError):  # A cache that cannot be written costs only time.
        write_tensors(path, dict(kind=KIND, format=FORMAT, blocks=quantised))
    return quantised


def _by_image(layer: Layer, x: Tensor) -> Tensor:
    """A float product's rounding depends on its number of rows, and int8 would magnify that."""
    return torch.stack([layer(image) for image in x])


def _through(
    blocks: list[Block], counts: list[int], merge: Callable[..., Any], x: Tensor
) -> tuple[Tensor, Tensor]:
    """The tokens after the blocks, and how many patches each stands for.

    Each block merges the tokens down to its count. Without `counts`, every token stays.
    """
    tokens, sizes = x.shape[1], torch.ones(x.shape[:2])
    for block, count in zip(blocks, counts or [tokens] * len(blocks), strict=True):
        query, key, value = block.heads(block.project(x))
        bias = sizes.log()[:, None, None] if x.shape[1] < tokens else None
        x = block.add_attended(x, attend(query, key, value, bias))
        if count < x.shape[1]:
            x, sizes = merge(x.float(), sizes, query, key, count)
        x = block.add_mlp(x)
    return x, sizes


def _encode_open_clip(vit: Any, blocks: list[Block], counts: list[int], images: Tensor) -> Tensor:
    x, sizes = _through(blocks, counts, merge_by_class_token, vit._embeds(images))
    pooled = first_outputs(vit.transformer.resblocks[-1:], x, sizes.log()[:, None])
    return projected(vit, vit.ln_post(pooled))


def _encode_timm(tower: Any, blocks: list[Block], counts: list[int], images: Tensor) -> Tensor:
    vit = tower.trunk
    x = vit.norm_pre(vit._pos_embed(vit.patch_embed(images)))
    x, sizes = _through(blocks, counts, merge_by_keys, x)
    if counts:
        pooled = vit.attn_pool(vit.norm(x), attn_mask=sizes.log()[:, None, None])
        features = vit.head(vit.fc_norm(pooled))
    else:
        features = vit.forward_head(vit.norm(x))
    return tower.head(features) if hasattr(tower, 'head') else features
