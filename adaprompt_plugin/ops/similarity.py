"""How alike a folder's images are: what carries a label from one to the others."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .formulas import TINY
from .neighbours import nearest, undirected

NEIGHBOURS, ROUNDS, OWN_SHARE = 10, 3, 0.3
SHRINKAGE = 0.3
LOGITS_WEIGHT = 0.5
SHARPNESS = 3
LABEL_NOISE = 0.1  # The variance of a label about what its look-alikes have, as the kernel's is 1.


def half_whitened(features: Tensor) -> Tensor:
    """Centred, at unit length, and with the few strongest directions subdued."""
    centred = features - features.mean(dim=0)
    variances, axes = torch.linalg.eigh(centred.T @ centred)
    return F.normalize(centred @ axes * (variances + SHRINKAGE * variances.mean() + TINY) ** -0.25)


def smoothed(values: Tensor, points: Tensor, rounds: int = ROUNDS) -> Tensor:
    """Each row of `values`, mixed with those of its point's neighbours, mutual ones the most."""
    rows = nearest(points, NEIGHBOURS)[1]
    own = torch.arange(len(rows), device=rows.device)[:, None, None]
    graph = undirected(torch.where((rows[rows] == own).any(dim=-1), 0.5, 0.25), rows)
    total, mixed = graph @ torch.ones_like(values[:, :1]) + TINY, values
    for _ in range(rounds):
        mixed = torch.lerp(graph @ mixed / total, values, OWN_SHARE)
    return mixed


def places(features: Tensor, logits: Tensor) -> Tensor:
    """Unit vectors that lie close within a cluster of images."""
    logits = logits - logits.mean(dim=0)
    logits = F.normalize(logits - logits.mean(dim=-1, keepdim=True))
    points = F.normalize(torch.cat([half_whitened(features), LOGITS_WEIGHT * logits], dim=-1))
    return F.normalize(smoothed(points, points))


def kernel(some: Tensor, others: Tensor) -> Tensor:
    """The covariance of a Gaussian process over such places."""
    return (SHARPNESS * (some @ others.T - 1)).exp()
