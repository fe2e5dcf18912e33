"""The image towers of `--fast`, and the check that one must pass. See docs/speed.md."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..files import digest, read_tensors, store_root, write_tensors
from ..log import info, warn
from .blocks import projected
from .quick_blocks import Quantised, QuickBlock, fault_of, quantise_block, quick_types
from .text import Encoder

CHECKED_IMAGES = 4
LEAST_COSINE = 0.97  # To the plain features, in the mean. With OpenAI's weights it is over 0.99.
KIND, FORMAT = 'int8 tower', 1


@dataclass(frozen=True)
class FastTower:
    name: str  # It keys stored features, so it must change whenever they would.
    encode: Encoder
    dtype: torch.dtype = torch.float32

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix('torch.')

    def __call__(self, images: Tensor) -> Tensor:
        half = self.dtype in (torch.bfloat16, torch.float16)
        with torch.autocast(images.device.type, self.dtype if half else None, half, False):
            return self.encode(images).float()


def on_quick_layers(vit: Any) -> Iterator[FastTower]:
    for dtype in quick_types(vit.transformer):
        plain = vit.transformer.resblocks
        if dtype is torch.bfloat16:
            name, blocks = 'bfloat16 on AMX', map(QuickBlock.in_bfloat16, plain)
        else:
            name, blocks = 'int8 on oneDNN', map(QuickBlock.in_int8, plain, _quantised(plain))
        yield FastTower(name, partial(_encode, vit, list(blocks)), dtype)


def _quantised(blocks: Any) -> list[Quantised]:
    # Not the backbone's checksum, since the weights may have been changed after it was taken.
    crcs = [zlib.crc32(p.detach().contiguous().numpy().data) for p in blocks.parameters()]
    path = store_root() / f'v{FORMAT}-{digest(crcs)}.tower'
    with suppress(UserError):  # It is missing or damaged.
        return read_tensors(path, KIND, FORMAT)['blocks']
    quantised = list(map(quantise_block, blocks))
    with suppress(UserError):  # A cache that cannot be written costs only time.
        write_tensors(path, dict(kind=KIND, format=FORMAT, blocks=quantised))
    return quantised


def _encode(vit: Any, blocks: list[QuickBlock], images: Tensor) -> Tensor:
    x = vit._embeds(images)
    for block in blocks:
        x = block(x, first_only=block is blocks[-1])
    return projected(vit, vit.ln_post(x[:, 0]))


def half_precision(
    encode: Encoder, device: torch.device, dtype: torch.dtype | None
) -> Iterator[FastTower]:
    if dtype:
        name = str(dtype).removeprefix('torch.')
        if device.type == 'cuda':
            yield FastTower(f'{name}, compiled', torch.compile(encode, dynamic=True), dtype)
        yield FastTower(name, encode, dtype)


def first_faithful(towers: Iterable[FastTower], plain: Encoder, images: Tensor) -> FastTower | None:
    """The first of `towers` that runs here and gives nearly the `plain` features of `images`."""
    wanted = cache(partial(plain, images))
    reason = 'no other would be quicker for this backbone on this processor'
    for tower in towers:
        if not (problem := fault_of(partial(tower, images), wanted(), LEAST_COSINE)):
            info(f'Fast image tower: {tower.name}.')
            return tower
        warn(f'--fast does not use the tower "{tower.name}", since {problem}.')
        reason = 'no other is left'
    warn(f'--fast keeps the plain float image tower, since {reason}.')
    return None
