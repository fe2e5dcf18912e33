"""What a method tells of the samples that it keeps, so that others can score their labels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Held(NamedTuple):
    """Samples exactly as the method got them, by which they are known again, and their labels."""

    samples: Tensor | Sequence[Tensor]
    labels: Tensor | Sequence[int]

    @classmethod
    def by_class(cls, cache: Tensor) -> 'Held':
        """Of a tensor (classes, slots, dim), in which free slots are zero."""
        classes, slots = cache.shape[:2]
        return cls(cache.flatten(0, 1), torch.arange(classes).repeat_interleave(slots))
