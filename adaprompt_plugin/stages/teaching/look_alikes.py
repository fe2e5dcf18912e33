"""Finds the images that are so like a class's taught images that they must be of that class."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.formulas import TINY
from ...ops.similarity import kernel

FEWEST_LABELS = 3
HARD = 0.15  # By so much the log of a hard image's doubt exceeds that of its predicted class.


def look_alikes(points: Tensor, logits: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    """For each image and class, whether it is as typical as half of the class's taught images.

    `rows` are the taught ones among the embeddings `points`, and `logits` were not taught. This
    needs no labels of other classes, but only holds if the taught images form a group of their own.
    """
    classes = logits.shape[1]
    members = F.one_hot(labels, classes).float()
    counts = members.sum(dim=0)
    sums = torch.cat([kernel(part, points[rows]) @ members for part in points.split(4096)])
    without_itself = (sums[rows] - 1) / (counts - 1).clamp(min=1)
    typical = without_itself.where(members > 0, torch.nan).nanmedian(dim=0).values
    alike = sums >= typical * counts

    # Hard images lie between two classes, so their look-alikes are of both.
    confidences, predicted = logits.softmax(dim=-1).max(dim=-1)
    doubt = 1 - confidences + TINY
    usual = torch.ones_like(counts).scatter_reduce(0, predicted, doubt, 'mean', include_self=False)
    hard = (doubt / usual[predicted])[rows].log() @ members > HARD * counts
    diffuse = alike.float().mean(dim=0) > 1 / classes
    return alike & (counts >= FEWEST_LABELS) & ~hard & ~diffuse
