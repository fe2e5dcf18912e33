"""The similarity between a folder's images, which decides how far a label spreads."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .formulas import TINY
from .neighbours import nearest, undirected

NEIGHBOURS = 10
SHRINKAGE = 0.3
LOGITS_WEIGHT = 0.25
SHARPNESS = 3
MOST_CENTRES, JITTER = 1024, 1e-3
LABEL_NOISE = 0.2  # The noise variance of a label. The kernel's own variance is 1.


def half_whitened(features: Tensor) -> Tensor:
    """Centre the features, damp their strongest directions, and normalise them."""
    centred = features - features.mean(dim=0)
    variances, axes = torch.linalg.eigh(centred.T @ centred)
    return F.normalize(centred @ axes * (variances + SHRINKAGE * variances.mean() + TINY) ** -0.25)


class NeighbourGraph:
    """Links each of the unit `points` to its nearest ones. Mutual neighbours count double."""

    def __init__(self, points: Tensor) -> None:
        rows = nearest(points, NEIGHBOURS)[1]
        own = torch.arange(len(rows), device=rows.device)[:, None, None]
        self.links = undirected(torch.where((rows[rows] == own).any(dim=-1), 0.5, 0.25), rows)

    def smoothed(self, values: Tensor, own_share: float, rounds: int = 3) -> Tensor:
        """Mix each row of `values` with its neighbours' rows."""
        total, mixed = self.links @ torch.ones_like(values[:, :1]) + TINY, values
        for _ in range(rounds):
            mixed = (self.links @ mixed).div_(total).lerp_(values, own_share)
        return mixed


class Clusters:
    """In the unit embeddings `points`, the images of one cluster lie close together."""

    def __init__(self, features: Tensor, logits: Tensor) -> None:
        logits = logits - logits.mean(dim=0)
        logits = F.normalize(logits - logits.mean(dim=-1, keepdim=True))
        points = F.normalize(torch.cat([half_whitened(features), LOGITS_WEIGHT * logits], dim=-1))
        self.features, self.graph = features, NeighbourGraph(points)
        self.points = F.normalize(self.graph.smoothed(points, own_share=0.5))


def kernel(some: Tensor, others: Tensor) -> Tensor:
    """The covariance of a Gaussian process over `Clusters.points`: half linear, half local."""
    cosines = some @ others.T
    return (cosines + (SHARPNESS * (cosines - 1)).exp()) / 2


def kernel_basis(centres: Tensor) -> Callable[[Tensor], Tensor]:
    """A map from embeddings to coordinates in which that process has a standard normal prior.

    The squared length of an image's coordinates is the part of its variance that `centres` explain.
    """
    centres = centres[:: math.ceil(len(centres) / MOST_CENTRES)]
    covariance = kernel(centres, centres)
    covariance.diagonal().add_(JITTER)
    factor = torch.linalg.cholesky_ex(covariance).L
    return lambda some: torch.linalg.solve_triangular(factor, kernel(centres, some), upper=False).T
