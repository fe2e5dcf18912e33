"""A linear layer on eight-bit integers, through the oneDNN kernels that come with torch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TINY = 1e-12
# A float product of any other number of rows rounds otherwise. The integers would magnify that, and
# an image's feature would depend on its batch.
ROWS = 8
ROUNDER = 3 * 2**22  # Added to a small float32, it rounds that into the sum's lowest byte.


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


@dataclass(eq=False)
class Int8Linear:
    """Takes tokens (batch, tokens, width).

    Each token has a step of its own, so no images are needed to calibrate, and a token with
    outlying values spoils no other. The first token stays in float: in a ViT it is the feature.
    """

    weight: Tensor
    bias: Tensor
    whole: Tensor
    steps: Tensor
    floor: float | None = None  # The least that an input can be. It spares the sign's bit.
    scale: float = 1  # Of the output.
    input_scale: float = 1

    @cached_property
    def _weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        steps = self.scale * self.input_scale * self.steps
        offset = self.scale * self.bias + (self.floor or 0) * steps * self.whole.sum(dim=1)
        zeros = torch.zeros(len(steps), dtype=torch.long)
        return torch.ops.onednn.qlinear_prepack(self.whole, None), steps, zeros, offset

    def __call__(self, x: Tensor) -> Tensor:
        *weights, offset = self._weights
        levels, step, zero = self._levels(x)
        y = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, zero, *weights, None, 1.0, 0, torch.float32, 'none', [], ''
        )
        torch.addcmul(offset, y, step, out=y)
        y[:, 0] = self.scale * self._in_float(self.input_scale * x[:, 0])
        return y

    def _in_float(self, x: Tensor) -> Tensor:
        # For so few rows, the product is nearly twice as quick with the weights on the left.
        parts = F.pad(x, (0, 0, 0, -len(x) % ROWS)).split(ROWS)
        return torch.cat([(self.weight @ part.T).T for part in parts])[: len(x)] + self.bias

    def _levels(self, x: Tensor) -> tuple[Tensor, Tensor, int]:
        """Bytes, each token's step, and the byte that stands for zero or for the floor."""
        top = x.amax(dim=-1, keepdim=True)
        if self.floor is None:
            step, zero = torch.maximum(top, -x.amin(dim=-1, keepdim=True)) / 127 + TINY, 128
        else:
            step, zero, x = (top - self.floor) / 255 + TINY, 0, x - self.floor
        shift = x.new_full(x.shape[-1:], ROUNDER + zero)
        rounded = torch.addcmul(shift, x, step.reciprocal(), out=None if zero else x)
        return rounded.view(torch.int32).to(torch.uint8), step, zero

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != '_weights'}
