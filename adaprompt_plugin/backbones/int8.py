"""A linear layer on eight-bit integers, through the oneDNN kernels that come with torch."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TINY = 1e-12
# A product of fewer rows rounds otherwise. The integers would magnify that, and an image's feature
# would depend on its batch.
ROWS = 8


def cpu_has_int8() -> bool:
    return torch.backends.mkldnn.is_available() and (
        torch.backends.cpu.get_cpu_capability().startswith('AVX')
    )


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers, and the step of each output.

    Without VNNI, a processor adds the products of two neighbours in 16 bits. So it is their sum
    that must fit a byte.
    """
    pairs = weight[:, ::2] + weight[:, 1::2]
    steps = torch.maximum(weight.abs().amax(dim=1), pairs.abs().amax(dim=1)) / 127 + TINY
    return (weight / steps[:, None]).round_().to(torch.int8), steps


class Int8Linear:
    """Takes tokens (batch, tokens, width).

    Each token has a step of its own, so no images are needed to calibrate, and a token with
    outlying values spoils no other. The first token stays in float: in a ViT it is the feature.

    Args:
        floor: The least value that an input can have, if there is one. It spares the sign's bit.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor, whole: Tensor, steps: Tensor, floor: float | None
    ) -> None:
        self.weight, self.bias = weight, bias
        self.whole, self.steps, self.floor = whole, steps, floor
        self.offset = bias + floor * steps * whole.float().sum(dim=1) if floor else bias

    @cached_property
    def _weights(self) -> tuple[Tensor, Tensor, Tensor]:
        zeros = torch.zeros(len(self.whole), dtype=torch.long)
        return torch.ops.onednn.qlinear_prepack(self.whole, None), self.steps, zeros

    def __call__(self, x: Tensor) -> Tensor:
        top = x.amax(dim=-1, keepdim=True)
        if self.floor is None:
            step, zero = torch.maximum(top, -x.amin(dim=-1, keepdim=True)) / 127 + TINY, 128
            scaled = x * step.reciprocal()
        else:
            step, zero = (top - self.floor) / 255 + TINY, 0
            scaled = (x * step.reciprocal()).sub_(128 + self.floor / step)
        # torch casts to signed bytes far faster. Flipping their top bit then adds 128.
        levels = scaled.round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)
        y = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, zero, *self._weights, None, 1.0, 0, torch.float32, 'none', [], ''
        )
        y.mul_(step).add_(self.offset)
        first = F.pad(x[:, 0], (0, 0, 0, -len(x) % ROWS))
        y[:, 0] = F.linear(first, self.weight, self.bias)[: len(x)]
        return y

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != '_weights'}
