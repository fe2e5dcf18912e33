"""A linear layer on eight-bit integers, through the oneDNN kernels that come with torch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TINY = 1e-12
# Float products always use this many rows, since rounding depends on the row count. Quantisation
# would magnify the difference, and an image's feature would depend on its batch.
ROWS = 8
ROUNDER = 3 * 2**22  # Adding this to a small float32 leaves its rounded value in the lowest byte.


def cpu_has_int8() -> bool:
    return torch.backends.mkldnn.is_available() and (
        torch.backends.cpu.get_cpu_capability().startswith('AVX')
    )


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int8 weights, and the quantisation step of each output channel.

    Without VNNI, a processor adds the products of two neighbours in 16 bits. So it is their sum
    that must fit a byte.
    """
    pairs = weight[:, ::2] + weight[:, 1::2]
    steps = torch.maximum(weight.abs().amax(dim=1), pairs.abs().amax(dim=1)) / 127 + TINY
    return (weight / steps[:, None]).round_().to(torch.int8), steps


@dataclass(eq=False)
class Int8Linear:
    """An int8 linear layer for inputs (batch, tokens, width).

    Each token has its own quantisation step, so no calibration is needed and an outlier token
    affects no other. The first token stays in float, since a ViT's feature is read from it.
    """

    weight: Tensor
    bias: Tensor
    integers: Tensor
    steps: Tensor
    floor: float | None = None  # A lower bound of the inputs, which saves the sign bit.
    scale: float = 1  # This scales the output.
    input_scale: float = 1

    @cached_property
    def _weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        steps = self.scale * self.input_scale * self.steps
        offset = self.scale * self.bias + (self.floor or 0) * steps * self.integers.sum(dim=1)
        zeros = torch.zeros(len(steps), dtype=torch.long)
        return torch.ops.onednn.qlinear_prepack(self.integers, None), steps, zeros, offset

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
        """Quantise `x`. Return the bytes, each token's step, and the zero point."""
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
