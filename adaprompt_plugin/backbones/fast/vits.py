"""open_clip's ViT and timm's on quick layers, with or without token merging."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from timm.layers import AttentionPoolLatent
from torch import Tensor

from ...utils.errors import UserError
from ...utils.files import digest, features_dir, read_tensors, write_tensors
from ..blocks import Block, attend, first_outputs, is_standard, projected
from ..onednn import mkl_is_slow, quick_linears
from ..timm_vit import as_open_clip
from .calibration import calibrate
from .merging import (
    WITH_CLASS_TOKEN,
    WITH_POOLING,
    Merge,
    merge_by_class_token,
    merge_by_registers,
)
from .quick_blocks import (
    Smoothings,
    in_bfloat16,
    in_int8,
    linear_layers,
    quantise_block,
    quick_types,
)
from .towers import LEAST_COSINE, REVISION, FastTower

LEAST_MERGED_COSINE = 0.985  # Stricter, since the same tower without merging comes next.
NAMES = {torch.bfloat16: 'AMX bfloat16', torch.int8: 'int8'}
KIND, FORMAT = 'fast tower', 2

Merges = Mapping[int, Merge]  # By the index of the block.


def open_clip_towers(vit: Any, may_merge: bool) -> Iterator[FastTower]:
    modules, tokens = vit.transformer.resblocks, len(vit.positional_embedding)
    for dtype in quick_types(modules) if all(map(is_standard, modules)) else ():
        blocks = _quick_blocks(modules[:-1], dtype, [{}] * (len(modules) - 1), class_token=True)
        counts = WITH_CLASS_TOKEN.counts(tokens, len(modules)) if may_merge else {}
        merges = {
            index: partial(merge_by_class_token, count=count)
            for index, count in counts.items()
            if index < len(blocks)
        }
        encode = partial(_encode_open_clip, vit, blocks)
        yield from _towers(encode, dtype, merges, LEAST_MERGED_COSINE)


def timm_towers(tower: Any, may_merge: bool) -> Iterator[FastTower]:
    vit = tower.trunk
    modules, tokens = list(map(as_open_clip, vit.blocks)), vit.patch_embed.num_patches
    if not (dtypes := quick_types(modules)):
        return
    facts = [str(vit), _checksums(vit.parameters())]
    calibration = _cached(facts, partial(calibrate, vit))
    registers, pool = calibration['registers'], vit.attn_pool
    weighs_tokens = type(pool) is AttentionPoolLatent and pool.pos_embed is None
    can_merge = may_merge and weighs_tokens and not vit.num_prefix_tokens
    merge = partial(merge_by_registers, registers=len(registers))
    merges = {
        index: partial(merge, count=count, norm=modules[index].ln_2)
        for index, count in WITH_POOLING.counts(tokens, len(modules)).items()
        if can_merge and count > len(registers)
    }
    order = registers + [token for token in range(tokens) if token not in registers]
    for dtype in dtypes:
        blocks = _quick_blocks(modules, dtype, calibration['smoothings'], vit.has_class_token)
        # Attention pooling reads every token, so merging moves the features further than CLIP's.
        yield from _towers(partial(_encode_timm, tower, blocks, order), dtype, merges, LEAST_COSINE)


def _towers(
    encode: Callable[[Merges, Tensor], Tensor],
    dtype: torch.dtype,
    merges: Merges,
    least_merged_cosine: float,
) -> Iterator[FastTower]:
    if merges:
        name = f'{NAMES[dtype]}, tokens merged'
        yield FastTower(name, partial(encode, merges), dtype, least_merged_cosine)
    yield FastTower(NAMES[dtype], partial(encode, {}), dtype)


def _quick_blocks(
    modules: Sequence[Any], dtype: torch.dtype, smoothings: list[Smoothings], class_token: bool
) -> list[Block]:
    if dtype is torch.bfloat16:
        return list(map(in_bfloat16, modules))
    weights = [weight for module in modules for weight, _ in linear_layers(module).values()]
    gains = [gain for layers in smoothings for _, gain in layers.values()]
    quantised = _cached(
        _checksums(weights + gains), lambda: list(map(quantise_block, modules, smoothings))
    )
    return list(map(partial(in_int8, class_token=class_token), modules, quantised, smoothings))


def _checksums(tensors: Iterable[Tensor]) -> list[int]:
    # We cannot reuse the backbone's checksum, since the weights may have changed after it.
    return [zlib.crc32(tensor.detach().contiguous().numpy().data) for tensor in tensors]


def _cached(facts: list[Any], make: Callable[[], Any]) -> Any:
    """The result of `make`, which depends only on `facts`, through the feature cache's folder."""
    path = features_dir() / f'v{FORMAT}-{digest([REVISION, facts])}.tower'
    with suppress(UserError):  # It is missing or damaged.
        return read_tensors(path, KIND, FORMAT)['made']
    made = make()
    with suppress(UserError):  # A cache that cannot be written costs only time.
        write_tensors(path, dict(kind=KIND, format=FORMAT, made=made))
    return made


def _through(
    blocks: list[Block], merges: Merges, x: Tensor, attention: Callable[..., Tensor] = attend
) -> tuple[Tensor, Tensor]:
    """The tokens after the blocks, and how many patches each stands for."""
    tokens, sizes = x.shape[1], torch.ones(x.shape[:2])
    for index, block in enumerate(blocks):
        query, key, value = block.heads(block.project(x))
        bias = sizes.log()[:, None, None] if x.shape[1] < tokens else None
        x = block.add_attended(x, attention(query, key, value, bias))
        if index in merges:
            x, sizes = merges[index](x.float(), sizes, query, key)
        x = block.add_mlp(x)
    return x, sizes


def _attend_in_bfloat16(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """torch's fused attention multiplies through MKL. These products go to oneDNN instead."""
    attended = value.new_empty(value.transpose(1, 2).shape)
    for row in range(len(query)):  # One image's scores stay in the processor's cache.
        q, k, v = (
            x[row].to(torch.bfloat16, memory_format=torch.contiguous_format)
            for x in (query, key, value)
        )
        scores = ((q * q.shape[-1] ** -0.5) @ k.mT).float()
        if bias is not None:
            scores += bias[row]
        attended[row] = (scores.softmax(dim=-1).bfloat16() @ v).transpose(0, 1)
    return attended.flatten(2)


def _encode_open_clip(vit: Any, blocks: list[Block], merges: Merges, images: Tensor) -> Tensor:
    x, sizes = _through(blocks, merges, vit._embeds(images))
    pooled = first_outputs(vit.transformer.resblocks[-1:], x, sizes.log()[:, None])
    return projected(vit, vit.ln_post(pooled))


def _encode_timm(
    tower: Any, blocks: list[Block], order: list[int], merges: Merges, images: Tensor
) -> Tensor:
    """`order` lists the patches with the registers first, where merging expects them."""
    vit = tower.trunk
    x = vit.norm_pre(vit._pos_embed(vit.patch_embed(images)))
    # OpenAI's towers do without this, since its rounding can move prompt tuning by two points.
    attention = _attend_in_bfloat16 if mkl_is_slow() else attend
    if merges:
        x, sizes = _through(blocks, merges, x[:, order], attention)
        with quick_linears():
            pooled = vit.attn_pool(vit.norm(x), attn_mask=sizes.log()[:, None, None])
        features = vit.head(vit.fc_norm(pooled))
    else:
        features = vit.forward_head(vit.norm(_through(blocks, merges, x, attention)[0]))
    return tower.head(features) if hasattr(tower, 'head') else features
