"""The image towers of `--fast`, and the check that one must pass. See docs/speed.md."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..files import digest, read_tensors, store_root, write_tensors
from ..log import info, warn
from .fast_blocks import fault_of, quantise_block, suits_int8
from .fast_vit import FastViT
from .merging import FEWEST
from .text import Encoder

CHECKED_IMAGES = 4
LEAST_COSINE = 0.97  # To the plain features, in the mean. With OpenAI's weights it is about 0.99.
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


def in_int8(vit: Any, checksum: str) -> Iterator[FastTower]:
    if not suits_int8(vit.transformer):
        return
    # The weights may have been changed since the checksum was taken.
    now = [zlib.crc32(p.detach().contiguous().numpy().data) for p in vit.transformer.parameters()]
    path = store_root() / f'v{FORMAT}-{digest([checksum, now])}.tower'
    try:
        blocks = read_tensors(path, KIND, FORMAT)['blocks']
    except UserError:  # It is missing or damaged.
        blocks = list(map(quantise_block, vit.transformer.resblocks))
        with suppress(UserError):  # A cache that cannot be written costs only time.
            write_tensors(path, dict(kind=KIND, format=FORMAT, blocks=blocks))
    name = 'int8 on oneDNN' + (', merged tokens' if _merges(vit) else '')
    yield FastTower(name, FastViT(vit, blocks), torch.int8)


def half_precision(
    encode: Encoder, device: torch.device, dtype: torch.dtype | None
) -> Iterator[FastTower]:
    if dtype:
        name = str(dtype).removeprefix('torch.')
        if device.type == 'cuda':
            yield FastTower(f'{name}, compiled', torch.compile(encode, dynamic=True), dtype)
        yield FastTower(name, encode, dtype)


def merged(vit: Any) -> Iterator[FastTower]:
    if _merges(vit):
        yield FastTower('float32, merged tokens', FastViT(vit))


def _merges(vit: Any) -> bool:
    return vit.grid_size[0] * vit.grid_size[1] > FEWEST


def first_faithful(towers: Iterable[FastTower], plain: Encoder, images: Tensor) -> FastTower | None:
    """The first of `towers` that runs here and gives nearly the `plain` features of `images`."""
    wanted, reason = plain(images), 'no other would be quicker for this backbone on this processor'
    for tower in towers:
        if not (problem := fault_of(partial(tower, images), wanted, LEAST_COSINE)):
            info(f'Fast image tower: {tower.name}.')
            return tower
        warn(f'--fast does not use the tower "{tower.name}", since {problem}.')
        reason = 'no other is left'
    warn(f'--fast keeps the plain float image tower, since {reason}.')
    return None
