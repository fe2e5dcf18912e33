"""Removes the prompts' bias towards some classes, unless the stream really is skewed."""

import math

import torch.nn.functional as F
from torch import Tensor

from ..ops.formulas import TINY, entropy
from ..registry import STAGES
from ..utils.errors import require_flags
from .base import Pool, ShiftStage

FULL_SKEW = 0.125  # The predicted classes' relative spread at which a stream counts as skewed.
MOST_BIAS = 0.5  # If this share of the predictions is constant, the stream has a single class.
SPREAD_POWER = 6  # On a skewed stream, a class's prior is its spread to this power.


@STAGES.register_module()
class ClassPrior(ShiftStage):
    """Adds one number to each class's logit.

    Args:
        balanced: Assume balanced classes, and so treat each class's mean logit as bias.
    """

    def __init__(self, balanced: bool = False) -> None:
        require_flags(balanced=balanced)
        self.balanced = balanced

    def fit(self, pool: Pool) -> None:
        known = self.bias.new_ones(()), self.bias.new_zeros(())
        pool.balance, log_prior = known if self.balanced else judge_balance(pool)
        prompts_bias = pool.trust * pool.balance * pool.logits.mean(dim=0)
        self.bias = pool.trust * log_prior - prompts_bias
        pool.reference, pool.logits = pool.reference - prompts_bias, pool.logits + self.bias


def judge_balance(pool: Pool) -> tuple[Tensor, Tensor]:
    """How balanced the classes look, from 0 to 1, and their log prior.

    Bias only shifts a class's logit, while a frequent class also has a larger variance. Tuning on
    pseudo-labels raises the variance too, so we use the untouched prompts.
    """
    logits, spread = pool.features @ pool.text.T, relative_spread(pool.features, pool.text)
    skew = (logits.softmax(dim=-1).mean(dim=0) @ spread / FULL_SKEW).clamp(0, 1) ** 2
    # A stream of one class raises no variance, but it makes all predictions similar.
    sameness = (constant_share(logits) / MOST_BIAS).clamp(0, 1) ** 4
    return (1 - skew) * (1 - sameness), SPREAD_POWER * skew * spread


def relative_spread(features: Tensor, text: Tensor) -> Tensor:
    """The log of the features' deviation along each class's text, less its mean over classes."""
    along = (features - features.mean(dim=0)) @ F.normalize(text - text.mean(dim=0), dim=-1).T
    spread = along.square().mean(dim=0).clamp(min=TINY**2).log() / 2
    return spread - spread.mean()


def constant_share(logits: Tensor) -> Tensor:
    """The share of the predictions' information that is the same for every image."""
    most = math.log(logits.shape[-1])
    constant = most - entropy(logits.log_softmax(dim=-1).logsumexp(dim=0))
    return (constant + TINY) / (most - entropy(logits).mean() + TINY).clamp(min=TINY)
