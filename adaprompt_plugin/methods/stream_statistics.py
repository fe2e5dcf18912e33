"""What `AdaPromptPlus` estimates from unlabelled images. Rows are images, in order of arrival."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .functional import entropy

TINY = 1e-6


def relative_spread(features: Tensor, text: Tensor) -> Tensor:
    """The log of the features' deviation along each class's text, less its mean over classes."""
    along = features @ F.normalize(text - text.mean(dim=0), dim=-1).T
    spread = along.var(dim=0, correction=0).clamp(min=TINY**2).log() / 2
    return spread - spread.mean()


def constant_share(logits: Tensor) -> Tensor:
    """How much of what the predictions say is the same for every image, from 0 to 1."""
    most = math.log(logits.shape[-1])
    constant = most - entropy(logits.log_softmax(dim=-1).logsumexp(dim=0))
    return (constant + TINY) / (most - entropy(logits).mean() + TINY).clamp(min=TINY)


def whitener(centred: Tensor, shrinkage: float) -> Tensor:
    """The matrix A for which `centred @ A.T` has unit covariance, but for the shrinkage."""
    covariance = centred.T @ centred / len(centred)
    identity = torch.eye(len(covariance), device=centred.device)
    ridge = shrinkage * covariance.diagonal().mean() + TINY / len(covariance)
    factor = torch.linalg.cholesky_ex(covariance + ridge * identity).L  # _ex: no wait on a GPU.
    return torch.linalg.solve_triangular(factor, identity, upper=False)


def class_directions(white: Tensor, membership: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's direction, and each image's scores on directions found without that image.

    A direction is that of the class's mean. It is shorter than 1 as far as unrelated images would
    give as long a mean, so a class of one image has none.
    """
    sums = membership.T @ white
    energy = sums.square().sum(dim=-1) + TINY
    own = membership * white.square().sum(dim=-1, keepdim=True)
    own_energy = membership * own
    length = (1 - (own_energy.sum(dim=0) + TINY) / energy).clamp(min=0).sqrt()

    others = white @ sums.T - own
    others_energy = (energy - 2 * membership * others - own_energy).clamp(min=TINY)
    return sums * (length * energy.rsqrt())[:, None], length * others * others_energy.rsqrt()


def matching_scale(logits: Tensor, reference: Tensor, steps: int = 5) -> Tensor:
    """The factor that makes `logits` as confident as `reference`, on average."""

    def log_odds_over_chance(logits: Tensor) -> Tensor:
        confidence = logits.softmax(dim=-1).amax(dim=-1).mean()
        return (confidence.logit(TINY) + math.log(logits.shape[-1] - 1)).clamp(min=TINY)

    target, scale = log_odds_over_chance(reference), logits.new_ones(())
    for _ in range(steps):  # The log odds are nearly proportional to the scale.
        scale = scale * target / log_odds_over_chance(scale * logits)
    return scale


def autocorrelation(probabilities: Tensor) -> Tensor:
    """Between each prediction and the next. It is near 0 on a shuffled stream."""
    deviations = probabilities - probabilities.mean(dim=0)
    return (deviations[1:] * deviations[:-1]).sum() / (deviations.square().sum() + TINY)
