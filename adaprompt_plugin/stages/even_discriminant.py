"""A discriminant that equalises the classes' shares, to the degree that they look balanced."""

import torch
from torch import Tensor

from ..registry import STAGES
from ..utils.errors import require_number
from .base import LinearStage, Pool
from .class_prior import judge_balance
from .discriminant import class_directions, whitener

ROUNDS, SINKHORN_ROUNDS = 4, 10
FEWEST_PER_CLASS = 10  # With this many images per class or fewer, the stage does nothing.
LEAST_SHARE = 0.01  # This fraction of an even share limits the boost for an absent class.


@STAGES.register_module()
class EvenDiscriminant(LinearStage):
    """Adds each image's whitened similarity to each class, and evens out the classes' shares.

    Args:
        strength: The weight of the similarity, in logits per standard deviation.
    """

    def __init__(self, strength: float = 5.0) -> None:
        require_number('strength', strength)
        self.strength = strength

    def fit(self, pool: Pool) -> None:
        if (plenty := 1 - FEWEST_PER_CLASS * len(pool.text) / len(pool.features)) <= 0:
            self.weight, self.bias = torch.zeros_like(pool.text), torch.zeros_like(pool.text[:, 0])
            return
        balance = judge_balance(pool)[0] if pool.balance is None else pool.balance
        degree = pool.trust * balance * plenty
        # The more confident the predictions are, the less we impose equal shares on them.
        uncertainty = (2 - 2 * pool.reference.softmax(dim=-1).amax(dim=-1).mean()).clamp(max=1)
        mean, anchor = pool.features.mean(dim=0), pool.logits
        whitening = whitener(pool.features - mean)
        white, logits = (pool.features - mean) @ whitening.T, anchor
        for _ in range(ROUNDS):
            directions, scores = class_directions(white, logits.softmax(dim=-1))
            logits = anchor + degree * self.strength * scores
            logits = logits + (shift := degree * uncertainty * sinkhorn_shift(logits))
        self.weight = degree * self.strength * directions @ whitening
        self.bias, pool.logits = shift - self.weight @ mean, logits


def sinkhorn_shift(logits: Tensor) -> Tensor:
    """What to add to each class's logit so that all get the same share: Sinkhorn's iteration."""
    shift = torch.zeros_like(logits[0])
    for _ in range(SINKHORN_ROUNDS):
        shift -= (len(shift) * (logits + shift).softmax(dim=-1).mean(dim=0) + LEAST_SHARE).log()
    return shift
