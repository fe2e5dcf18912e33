"""Formulas that methods and stages share. Classes are the last dimension throughout."""

import math

import torch.nn.functional as F
from torch import Tensor

TINY = 1e-6


def entropy(logits: Tensor) -> Tensor:
    """The entropy of the softmax of `logits`, in nats."""
    log_p = logits.log_softmax(dim=-1)
    return -(log_p.exp() * log_p).sum(dim=-1)


def membership(logits: Tensor) -> Tensor:
    """Soft pseudo-labels, sharpened so that an absent class gets little from similar ones."""
    return (2 * logits).softmax(dim=-1)


def same_class_pairs(members: Tensor) -> Tensor:
    """The mean number of other images in an image's class, given soft labels `members`."""
    return (members.sum(dim=0).square().sum() - members.norm(dim=-1).square().sum()) / len(members)


def log_mean_softmax(logits: Tensor) -> Tensor:
    """The logarithm of the mean probabilities over the first dimension."""
    return logits.log_softmax(dim=-1).logsumexp(dim=0) - math.log(len(logits))


def rank_views(logits: Tensor, fraction: float) -> tuple[Tensor, Tensor]:
    """Sort views by entropy. Return the indices of the lowest `fraction`, and of the rest."""
    order = entropy(logits).argsort(dim=-1, stable=True)
    kept = max(1, int(fraction * order.shape[-1]))
    return order[..., :kept], order[..., kept:]


def mean_text(text: Tensor) -> Tensor:
    """Average the text features of several prompts into one unit feature per class."""
    return F.normalize(text.mean(dim=0), dim=-1)


def ramp(value: Tensor, start: float, end: float) -> Tensor:
    """0 up to `start`, 1 from `end` on, and a straight line between them."""
    return ((value - start) / (end - start)).clamp(0, 1)


def scale_for_confidence(logits: Tensor, confidence: Tensor) -> Tensor:
    """The factor, from 1/256 to 4, that gives `logits` this mean confidence. It bisects."""
    gaps, exponent = logits - logits.amax(dim=-1, keepdim=True), logits.new_full((), -3.0)
    for halving in range(1, 11):
        reached = (2**exponent * gaps).exp().sum(dim=-1).reciprocal().mean()
        exponent = exponent + (confidence - reached).sign() * 5 / 2**halving
    return 2**exponent
