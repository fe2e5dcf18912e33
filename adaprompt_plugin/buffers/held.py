"""The samples that a method keeps, so that the purity of their labels can be measured."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Held(NamedTuple):
    """Samples and their pseudo-labels. The samples are unchanged, so they can be identified."""

    samples: Tensor | Sequence[Tensor]
    labels: Tensor | Sequence[int]

    @classmethod
    def by_class(cls, cache: Tensor) -> 'Held':
        """The samples in a tensor (classes, slots, dim), in which free slots are zero."""
        classes, slots = cache.shape[:2]
        return cls(cache.flatten(0, 1), torch.arange(classes).repeat_interleave(slots))
