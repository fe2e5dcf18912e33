"""A linear layer in bfloat16 through torch's oneDNN kernels, which use Intel's AMX if they can."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

TYPICAL_ROWS = 1024  # oneDNN packs the weights for this many rows, but any number works.


def cpu_has_amx() -> bool:
    # The last call asks the system for the tiles, which an older kernel refuses.
    usable = torch.backends.mkldnn.is_available() and torch.cpu._is_amx_tile_supported()
    return usable and torch.cpu._init_amx()


@dataclass(eq=False)
class Bfloat16Linear:
    """A linear layer that casts its weights only once, and fuses `activation` with the product."""

    weight: Tensor
    bias: Tensor
    activation: str = 'none'  # Or 'swish' or 'gelu'.
    scale: float = 1  # This scales the output before the activation.
    input_scale: float = 1

    @cached_property
    def _weights(self) -> tuple[Tensor, Tensor]:
        weight = (self.weight * (self.scale * self.input_scale)).bfloat16()
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
        return packed, (self.bias * self.scale).bfloat16()

    def __call__(self, x: Tensor) -> Tensor:
        approximation = 'none' if self.activation == 'gelu' else ''
        return torch.ops.mkldnn._linear_pointwise(
            x.bfloat16(), *self._weights, self.activation, [], approximation
        )

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != '_weights'}
