"""A linear discriminant on the pseudo-labels, which captures what the text misses."""

import torch
from torch import Tensor

from ..ops.formulas import TINY
from ..registry import STAGES
from ..utils.errors import require_number
from .base import LinearStage, Pool
from .class_prior import judge_balance

SHRINKAGE, ROUNDS = 0.3, 3


@STAGES.register_module()
class Discriminant(LinearStage):
    """Adds each image's whitened similarity to each class, if the classes look balanced.

    Args:
        strength: The weight of the similarity, in logits per standard deviation.
    """

    def __init__(self, strength: float = 5.0) -> None:
        require_number('strength', strength)
        self.strength = strength

    def fit(self, pool: Pool) -> None:
        balance = judge_balance(pool)[0] if pool.balance is None else pool.balance
        strength, mean = self.strength * pool.trust * balance, pool.features.mean(dim=0)
        whitening = whitener(pool.features - mean)
        white, anchor = (pool.features - mean) @ whitening.T, pool.logits
        for _ in range(ROUNDS):
            directions, scores = class_directions(white, pool.logits.softmax(dim=-1))
            pool.logits = anchor + strength * scores
        self.weight = strength * directions @ whitening
        self.bias = -self.weight @ mean


def whitener(centred: Tensor) -> Tensor:
    """The matrix A for which `centred @ A.T` has unit covariance, apart from the shrinkage."""
    covariance = centred.T @ centred / len(centred)
    identity = torch.eye(len(covariance), device=centred.device)
    ridge = SHRINKAGE * covariance.diagonal().mean() + TINY / len(covariance)
    factor = torch.linalg.cholesky_ex(covariance + ridge * identity).L  # _ex avoids a GPU sync.
    return torch.linalg.solve_triangular(factor, identity, upper=False)


def class_directions(white: Tensor, membership: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's direction, and each image's scores on directions found without that image.

    A direction points to the class's mean. It is shortened by the length that the mean of as many
    unrelated images would have, so a class of one image has none.
    """
    sums = membership.T @ white
    energy = sums.square().sum(dim=-1) + TINY
    own = membership * white.square().sum(dim=-1, keepdim=True)
    own_energy = membership * own
    length = (1 - (own_energy.sum(dim=0) + TINY) / energy).clamp(min=0).sqrt()

    others = white @ sums.T - own
    others_energy = (energy - 2 * membership * others - own_energy).clamp(min=TINY)
    return sums * (length * energy.rsqrt())[:, None], length * others * others_energy.rsqrt()
