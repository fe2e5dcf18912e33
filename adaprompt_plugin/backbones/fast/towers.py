"""The image towers of `--fast`, and the check that one must pass. See docs/methods/fast.md."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ...utils.errors import UserError
from ...utils.files import digest, features_dir, read_tensors, write_tensors
from ...utils.log import info, warn
from ..blocks import Block, Encoder, attend, first_outputs, projected
from .merging import class_attention, merge, token_counts
from .quick_blocks import Quantised, in_bfloat16, in_int8, mismatch, quantise_block, quick_types

CHECKED_IMAGES = 4
LEAST_COSINE = 0.97  # The least mean cosine to the exact features. OpenAI's weights give over 0.99.
LEAST_MERGED_COSINE = 0.985  # Stricter, since the same tower without merging comes next.
# This is a part of the cache key. Raise it if a fast tower's output changes, even by rounding.
REVISION = 2
KIND, FORMAT = 'int8 tower', 1


@dataclass(frozen=True)
class FastTower:
    name: str
    encode: Encoder
    dtype: torch.dtype = torch.float32
    least_cosine: float = LEAST_COSINE

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix('torch.')

    def __call__(self, images: Tensor) -> Tensor:
        half = self.dtype in (torch.bfloat16, torch.float16)
        with torch.autocast(images.device.type, self.dtype if half else None, half, False):
            return self.encode(images).float()


def on_quick_layers(vit: Any, may_merge: bool) -> Iterator[FastTower]:
    plain, tokens = vit.transformer.resblocks[:-1], len(vit.positional_embedding)
    for dtype in quick_types(vit.transformer):
        if dtype is torch.bfloat16:
            name, blocks = 'AMX bfloat16', list(map(in_bfloat16, plain))
        else:
            name, blocks = 'int8', list(map(in_int8, plain, _quantised(plain)))
        if may_merge and min(counts := token_counts(tokens, len(blocks)), default=tokens) < tokens:
            merging = partial(_encode, vit, blocks, counts)
            yield FastTower(f'{name}, tokens merged', merging, dtype, LEAST_MERGED_COSINE)
        yield FastTower(name, partial(_encode, vit, blocks, [tokens] * len(blocks)), dtype)


def _quantised(blocks: Any) -> list[Quantised]:
    # We cannot reuse the backbone's checksum, since the weights may have changed after it.
    crcs = [zlib.crc32(p.detach().contiguous().numpy().data) for p in blocks.parameters()]
    path = features_dir() / f'v{FORMAT}-{digest(crcs)}.tower'
    with suppress(UserError):  # It is missing or damaged.
        return read_tensors(path, KIND, FORMAT)['blocks']
    quantised = list(map(quantise_block, blocks))
    with suppress(UserError):  # A cache that cannot be written costs only time.
        write_tensors(path, dict(kind=KIND, format=FORMAT, blocks=quantised))
    return quantised


def _encode(vit: Any, blocks: list[Block], counts: list[int], images: Tensor) -> Tensor:
    x = vit._embeds(images)
    sizes = torch.ones(x.shape[:2])  # How many patches each token stands for.
    for block, count in zip(blocks, counts, strict=True):
        query, key, value = block.heads(block.project(x))
        bias = sizes.log()[:, None, None] if x.shape[1] < len(vit.positional_embedding) else None
        x = block.add_attended(x, attend(query, key, value, bias))
        if count < x.shape[1]:
            x, sizes = merge(x.float(), sizes, class_attention(query, key, sizes), count)
        x = block.add_mlp(x)
    pooled = first_outputs(vit.transformer.resblocks[-1:], x, sizes.log()[:, None])
    return projected(vit, vit.ln_post(pooled))


def half_precision(
    encode: Encoder, device: torch.device, dtype: torch.dtype | None
) -> Iterator[FastTower]:
    if dtype:
        name = str(dtype).removeprefix('torch.')
        if device.type == 'cuda':
            yield FastTower(f'{name}, compiled', torch.compile(encode, dynamic=True), dtype)
        yield FastTower(name, encode, dtype)


def first_accurate(towers: Iterable[FastTower], plain: Encoder, images: Tensor) -> FastTower | None:
    """The first of `towers` that runs here and gives nearly the `plain` features of `images`."""
    wanted = cache(partial(plain, images))
    reason = 'no other would be quicker for this backbone on this processor'
    for tower in towers:
        if not (problem := mismatch(partial(tower, images), wanted(), tower.least_cosine)):
            info(f'Fast image tower: {tower.name}.')
            return tower
        warn(f'--fast does not use the tower "{tower.name}", since {problem}.')
        reason = 'no other is left'
    warn(f'--fast keeps the plain float image tower, since {reason}.')
    return None
