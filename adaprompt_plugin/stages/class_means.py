"""A Gaussian around each class's mean image feature, which captures what the text misses."""

import torch

from ..ops.formulas import membership, same_class_pairs
from ..registry import STAGES
from ..utils.errors import require_number
from .base import LinearStage, Pool
from .discriminant import whitener

ROUNDS = 4
# If an image has fewer others in its class, its nearest images belong to similar classes.
FEWEST_PAIRS = 2


@STAGES.register_module()
class ClassMeans(LinearStage):
    """Adds the log-likelihood under each class's Gaussian, fitted without the image itself.

    Args:
        strength: The likelihood's power. It is below 1 since the means come from pseudo-labels.
    """

    def __init__(self, strength: float = 0.25) -> None:
        require_number('strength', strength)
        self.strength = strength

    def fit(self, pool: Pool) -> None:
        mean, anchor = pool.features.mean(dim=0), pool.logits
        whitening = whitener(pool.features - mean)
        white = (pool.features - mean) @ whitening.T
        lengths = white.square().sum(dim=-1)
        for _ in range(ROUNDS):
            members = membership(pool.logits)
            # Every class has one more image at the centre, so that an empty class scores 0.
            sums, counts = members.T @ white, members.sum(dim=0) + 1
            # Only pairs of different images count. Noise would lengthen a small class's mean.
            pairs = sums.square().sum(dim=-1) - lengths @ members.square()
            scarcity = FEWEST_PAIRS / same_class_pairs(members).clamp(min=FEWEST_PAIRS)
            strength = self.strength * (1 - scarcity)
            # We compute x.m - |m|^2 / 2, where m is the mean without this image. To save passes
            # over the pool, we write it as (along * counts - pairs / 2) / (counts - members)^2.
            along = (white @ sums.T).addcmul_(members, lengths[:, None], value=-1)
            scores = torch.addcmul(-strength * pairs / 2, along, strength * counts, out=along)
            pool.logits = anchor.addcdiv(scores, members.sub_(counts).square_())
        self.weight = strength * (sums / counts[:, None]) @ whitening
        self.bias = -strength * pairs / counts.square() / 2 - self.weight @ mean
