"""An image tower that is cut into a frozen front and a tunable tail."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from mmengine.utils import to_2tuple
from torch import Tensor, nn

from ..utils.errors import UserError, require_count
from .blocks import Encoder, unit_features

if TYPE_CHECKING:
    from .base import Backbone


@dataclass(eq=False, repr=False)
class Split:
    """An image tower as a frozen front and a tail to tune.

    This is not a Module, so that a method which holds it does not list the weights twice. The
    encoders must not be closures, which a deep copy would share with the original.
    """

    backbone: 'Backbone'
    encode_front: Encoder
    encode_tail: Encoder
    tail_parameters: Sequence[nn.Parameter]

    @torch.no_grad()
    def front(self, pixels: Tensor) -> Tensor:
        """The float32 activations that enter the tail, of `pixels` (batch, 3, height, width)."""
        return self.backbone._in_chunks(
            lambda part: self.encode_front(self.backbone.normalize(part)), pixels, pixels.shape[-2:]
        )

    def tail(self, activations: Tensor) -> Tensor:
        """Unit features, with gradients for whichever of `parameters` are unfrozen."""
        size = to_2tuple(self.backbone.preprocess_cfg['size'])
        activations = activations.to(self.backbone.device)
        return unit_features(self.backbone._in_chunks(self.encode_tail, activations, size))

    def parameters(self) -> list[nn.Parameter]:
        return list(self.tail_parameters)

    def norm_parameters(self) -> list[nn.Parameter]:
        in_tail = set(self.tail_parameters)
        return [parameter for parameter in self.backbone.norm_parameters() if parameter in in_tail]


def cut(layers: Iterable[nn.Module], blocks: int) -> tuple[nn.Sequential, nn.Sequential]:
    """Split `layers` into the front and the last `blocks` layers."""
    layers = list(layers)
    require_count('blocks', blocks, least=0)
    if (boundary := len(layers) - blocks) < 0:
        raise UserError(f'The image tower has {len(layers)} blocks, not {blocks}. Tune fewer.')
    return nn.Sequential(*layers[:boundary]), nn.Sequential(*layers[boundary:])
