"""Whether an image is like those that a model was fitted on."""

from typing import NamedTuple

import torch
from torch import Tensor

from .neighbours import MOST_PAIRS, distinct, nearest

MOST_EXAMPLES, FEWEST_EXAMPLES = 1024, 20
USUAL = 0.95  # This share of the examples sets the usual distance to the nearest other one.
LEEWAY = 1.25  # An image is unfamiliar beyond this multiple of the usual distance.


class Familiarity(NamedTuple):
    """A unit feature is unfamiliar if its best cosine with `examples` is below `threshold`."""

    examples: Tensor  # (examples, dim)
    threshold: float

    @classmethod
    def of(cls, features: Tensor) -> 'Familiarity | None':
        """The result is None if there are too few images to tell what is usual."""
        if len(features) < FEWEST_EXAMPLES:
            return None
        examples = distinct(features)[0]
        examples = examples[:: -(-len(examples) // MOST_EXAMPLES)]
        if len(examples) < FEWEST_EXAMPLES:
            return None
        distances = 1 - nearest(examples, 1)[0]
        return cls(examples, 1 - LEEWAY * float(distances.quantile(USUAL)))

    def unfamiliar(self, features: Tensor) -> Tensor:
        parts = features.split(MOST_PAIRS // len(self.examples))
        return torch.cat([(part @ self.examples.T).amax(dim=-1) for part in parts]) < self.threshold
