"""Lets each image's nearest neighbours vote on its class."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.formulas import TINY
from ..ops.neighbours import nearest, undirected
from ..registry import STAGES
from ..utils.errors import require_count
from .base import LinearStage, Pool, ridge_regression

ROUNDS = 4
OWN_WEIGHT = 0.15  # The weight of an image's own logits, which best reflect its uncertainty.
LOGITS_WEIGHT = 0.5  # The weight of the logits in the embedding, next to the features.
LOGITS_PER_PROBABILITY = 5  # About the inverse slope of a softmax, for an unsure image.


@STAGES.register_module()
class NeighbourVote(LinearStage):
    """Smooths the pool's probabilities over a graph. New images get a linear approximation.

    Args:
        neighbours: The maximum number of neighbours of an image.
    """

    def __init__(self, neighbours: int = 10) -> None:
        require_count('neighbours', neighbours)
        self.neighbours = neighbours

    def fit(self, pool: Pool) -> None:
        centred, own = pool.features - pool.features.mean(dim=0), pool.logits.softmax(dim=-1)
        rows = nearest(_embeddings(centred, pool.method_logits), self.neighbours)[1]
        graph, voted = undirected(link_weights(rows, own), rows), own
        total = 1 + graph @ torch.ones_like(own[:, :1])
        for _ in range(ROUNDS):
            voted = (graph @ voted).add_(own).div_(total)

        change = LOGITS_PER_PROBABILITY * (voted - own)
        self.weight, self.bias = ridge_regression(pool.features, change)
        pool.unseen = self.classify(pool.features, pool.logits)
        pool.logits = torch.lerp(voted.clamp(min=TINY**2).log(), pool.logits, OWN_WEIGHT)


def _embeddings(centred: Tensor, logits: Tensor) -> Tensor:
    logits = logits - logits.mean(dim=0)
    logits = F.normalize(logits - logits.mean(dim=-1, keepdim=True), dim=-1)
    return F.normalize(torch.cat([F.normalize(centred), LOGITS_WEIGHT * logits], dim=-1))


def link_weights(rows: Tensor, probabilities: Tensor) -> Tensor:
    """Weight each neighbour, nearest first, by how likely it is to share the image's class."""
    same_class = (probabilities * (probabilities.sum(dim=0) - probabilities)).sum(dim=-1)
    ranks = torch.arange(1, rows.shape[1] + 1, device=rows.device)
    weights = torch.exp(-2 * ranks / (same_class[:, None].clamp(min=0) + TINY))
    images = torch.arange(len(rows), device=rows.device)
    mutual = (rows[rows] == images[:, None, None]).any(dim=-1)
    weights = weights * torch.where(mutual, 0.5, 0.25)
    # Where neighbours seldom agree, as in heavy noise, the graph says little about classes.
    unit = F.normalize(probabilities)
    agreement = (unit * (undirected(weights, rows) @ unit)).sum() / (2 * weights.sum() + TINY)
    return weights * agreement.square()
