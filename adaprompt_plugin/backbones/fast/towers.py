"""The image towers of `--fast`, and the check that one must pass. See docs/methods/fast.md."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from ...utils.log import info, warn
from ..blocks import Encoder
from .quick_blocks import mismatch

CHECKED_IMAGES = 4
LEAST_COSINE = 0.97  # The least mean cosine to the exact features. OpenAI's weights give over 0.99.
# This is a part of the cache key. Raise it if a fast tower's output changes, even by rounding.
REVISION = 7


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
