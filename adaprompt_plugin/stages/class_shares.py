"""Separates each class's true frequency from the prompts' bias, and corrects for both."""

import torch
from torch import Tensor

from ..ops.formulas import TINY, membership, same_class_pairs
from ..registry import STAGES
from ..utils.errors import require_flags, require_number
from .base import Pool, ShiftStage
from .class_prior import judge_balance

ROUNDS = 4
HALF_STRENGTH = 8  # The pool size at which the correction has half its strength.


@STAGES.register_module()
class ClassShares(ShiftStage):
    """Adds one number to each class's logit. It assumes nothing about the balance of the classes.

    Args:
        debias: The largest fraction to remove of the mean logits that the shares do not explain.
        prior: Whether frequent classes are favoured, by Bayes's rule.
    """

    def __init__(self, debias: float = 0.5, prior: bool = True) -> None:
        require_number('debias', debias, most=1)
        require_flags(prior=prior)
        self.debias, self.prior = debias, prior

    def fit(self, pool: Pool) -> None:
        images, probabilities = len(pool.logits), pool.logits.softmax(dim=-1)
        text = pool.text - pool.text.mean(dim=0)
        centred = pool.logits - pool.logits.mean(dim=-1, keepdim=True)
        offsets = centred.mean(dim=0)
        # An offset counts as bias only if it attracts predictions. On clean photos it hardly does.
        slope = offsets @ log_shares(probabilities) / (offsets @ offsets + TINY)
        bias_share = (2 * slope).clamp(0, 1)
        # Unsure predictions also pile up in a few classes, where a prior would add to the bias.
        power = self.prior * probabilities.amax(dim=-1).mean()

        self.bias = torch.zeros_like(self.bias)
        for _ in range(ROUNDS):
            members = membership(pool.logits + self.bias)
            # An image raises its own class's logit, and those of classes with a similar text.
            shares, own = members.mean(dim=0), (members * centred).sum(dim=-1).mean()
            explained = own / (shares @ text.square().sum(dim=-1) + TINY) * text @ (shares @ text)
            log_prior = power * unevenness(members) * log_shares(members)
            strength = images / (images + HALF_STRENGTH)
            self.bias = strength * (
                log_prior - bias_share.clamp(max=self.debias) * (offsets - explained)
            )
        # Where the classes look balanced, there are no shares to explain any of the offsets.
        evenness = (2 - 4 * unevenness(membership(centred - offsets / 2))).clamp(0, 1)
        pool.balance = evenness * judge_balance(pool)[0]
        self.bias = self.bias.lerp(-pool.trust * bias_share * offsets, pool.balance)
        pool.reference = pool.logits = pool.logits + self.bias


def log_shares(members: Tensor) -> Tensor:
    """The log of each class's share, smoothed so that no class is ruled out."""
    return (members.mean(dim=0) + 1 / (2 * members.shape[1])).log()


def unevenness(members: Tensor) -> Tensor:
    """0 for balanced classes and 1 for a single class, from the rate of same-class pairs."""
    images, classes = members.shape
    chance = (same_class_pairs(members) / max(1, images - 1)).clamp(min=1 / classes)
    return (classes - 1 / chance) / (classes - 1)
