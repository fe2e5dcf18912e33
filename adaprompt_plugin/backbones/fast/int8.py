"""A linear layer on eight-bit integers, through the oneDNN kernels that come with torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...utils.devices import cpu_has_bfloat16
from .amx import Bfloat16Linear

TINY = 1e-12
# Float products always use this many rows, since rounding depends on the row count. Quantisation
# would magnify the difference, and an image's feature would depend on its batch.
ROWS = 8
ROUNDER = 3 * 2**22  # Adding this to a small float32 leaves its rounded value in the lowest byte.

Smoothing = tuple[Tensor, Tensor]  # The centre and the gain of each input channel.


def cpu_has_int8() -> bool:
    return torch.backends.mkldnn.is_available() and (
        torch.backends.cpu.get_cpu_capability().startswith('AVX')
    )


def smoothing_for(weight: Tensor, inputs: Tensor) -> Smoothing:
    """Even out the channels of typical `inputs`, so that a few large ones do not take all the bits.

    The weights take over half of the unevenness, as in Xiao et al., "SmoothQuant" (ICML 2023).
    """
    spread, centre = torch.std_mean(inputs.flatten(0, -2), dim=0)
    # Other images may vary in a channel that these leave constant, so we limit its gain.
    gain = ((weight.norm(dim=0) + TINY) / (spread + spread.median() / 10 + TINY)).sqrt()
    # Coarse rounding removes the last digits, which differ between processors.
    return centre.bfloat16().float(), gain.bfloat16().float()


def quantise(weight: Tensor, smoothing: Smoothing | None = None) -> tuple[Tensor, Tensor]:
    """Return the int8 weights, and the quantisation step of each output channel.

    Without VNNI, a processor adds the products of two neighbours in 16 bits. So it is their sum
    that must fit a byte.
    """
    weight = weight / smoothing[1] if smoothing else weight
    pairs = weight[:, ::2] + weight[:, 1::2]
    steps = torch.maximum(weight.abs().amax(dim=1), pairs.abs().amax(dim=1)) / 127 + TINY
    return (weight / steps[:, None]).round_().to(torch.int8), steps


@dataclass(eq=False)
class Int8Linear:
    """An int8 linear layer for inputs (batch, tokens, width).

    Each token has its own quantisation step, so no calibration is needed and an outlier token
    affects no other. A class token stays in float, since a ViT's feature is read from it.
    """

    weight: Tensor
    bias: Tensor
    integers: Tensor
    steps: Tensor
    floor: float | None = None  # A lower bound of the inputs, which saves the sign bit.
    scale: float = 1  # This scales the output.
    input_scale: float = 1
    class_token: bool = True  # Whether each row starts with one.
    smoothing: Smoothing | None = None  # The one that `integers` were made with.

    @cached_property
    def _weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        steps = self.scale * self.input_scale * self.steps
        sums = steps * self.integers.sum(dim=1)
        zeros = torch.zeros(len(steps), dtype=torch.long)
        return torch.ops.onednn.qlinear_prepack(self.integers, None), steps, zeros, sums

    @cached_property
    def _centred_bias(self) -> Tensor:
        if not self.smoothing:
            return self.bias
        return self.bias + (self.weight.double() @ self.smoothing[0].double()).float()

    def __call__(self, inputs: Tensor) -> Tensor:
        *weights, sums = self._weights
        x = inputs
        if self.smoothing:
            centre, gain = self.smoothing
            x = torch.addcmul(-centre * gain, inputs, gain)
        top = x.amax(dim=-1, keepdim=True)
        if self.floor is None:
            step = torch.maximum(top, -x.amin(dim=-1, keepdim=True)) / 127 + TINY
            y = _product(_levels(x, step, 128), 128, weights)
        else:
            # Zero must be a level. Most activations of a late block are zero, and they would all
            # round the same way.
            step = (top.clamp(min=0) - self.floor) / 254
            zeros = (-self.floor / step).ceil_()
            y = _product(_levels(x, step, 0).add_(zeros.byte()), 0, weights)
            y.addcmul_(zeros, sums, value=-1)
        torch.addcmul(self.scale * self._centred_bias, y, step, out=y)
        if self.class_token:
            y[:, 0] = self.scale * self._in_float(self.input_scale * inputs[:, 0])
        return y

    @cached_property
    def _float_product(self) -> Callable[[Tensor], Tensor]:
        # For so few rows, the time goes into reading the weights, and bfloat16 halves them.
        if cpu_has_bfloat16():
            return Bfloat16Linear(self.weight, torch.zeros_like(self.bias))
        return lambda rows: (self.weight @ rows.T).T  # The other way round is half as quick.

    def _in_float(self, x: Tensor) -> Tensor:
        parts = F.pad(x, (0, 0, 0, -len(x) % ROWS)).split(ROWS)
        return torch.cat(list(map(self._float_product, parts)))[: len(x)] + self.bias

    def __getstate__(self) -> dict[str, Any]:
        made = '_weights', '_float_product'
        return {key: value for key, value in vars(self).items() if key not in made}


def _levels(x: Tensor, step: Tensor, zero: int) -> Tensor:
    """The bytes of `x / step + zero`, rounded. Negative values wrap around."""
    shift = x.new_full(x.shape[-1:], ROUNDER + zero)
    return torch.addcmul(shift, x, step.reciprocal()).view(torch.int32).to(torch.uint8)


def _product(levels: Tensor, zero: int, weights: list[Tensor]) -> Tensor:
    return torch.ops.onednn.qlinear_pointwise(
        levels, 1.0, zero, *weights, None, 1.0, 0, torch.float32, 'none', [], ''
    )
