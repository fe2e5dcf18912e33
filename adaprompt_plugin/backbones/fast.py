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
from .int8_blocks import Int8Block, fault_of, quantise_block, suits_int8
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


def in_int8(vit: Any) -> Iterator[FastTower]:
    if not suits_int8(vit.transformer):
        return
    # Not the backbone's checksum, since the weights may have been changed after it was taken.
    crcs = [zlib.crc32(p.detach().contiguous().numpy().data) for p in vit.transformer.parameters()]
    path = store_root() / f'v{FORMAT}-{digest(crcs)}.tower'
    try:
        blocks = read_tensors(path, KIND, FORMAT)['blocks']
    except UserError:  # It is missing or damaged.
        blocks = list(map(quantise_block, vit.transformer.resblocks))
        with suppress(UserError):  # A cache that cannot be written costs only time.
            write_tensors(path, dict(kind=KIND, format=FORMAT, blocks=blocks))
    pairs = zip(vit.transformer.resblocks, blocks, strict=True)
    layers = [Int8Block(block, own, first_only=own is blocks[-1]) for block, own in pairs]
    yield FastTower('int8 on oneDNN', partial(_encode, vit, layers), torch.int8)


def _encode(vit: Any, blocks: list[Int8Block], images: Tensor) -> Tensor:
    x = vit._embeds(images)
    for block in blocks:
        x = block(x)
    pooled = vit.ln_post(x[:, 0])
    return pooled if vit.proj is None else pooled @ vit.proj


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
