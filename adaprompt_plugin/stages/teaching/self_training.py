"""Lets the unlabelled images refine what the labels have taught."""

import torch.nn.functional as F
from torch import Tensor

from ...ops.formulas import TINY, ramp
from ...ops.similarity import Clusters
from ..calibration import matching_scale
from ..discriminant import class_directions, whitener
from .selection import Selection

# The discriminant's weight falls with the root of the number of labels, which then suffice.
STRENGTH, MOST_STRENGTH = 11.0, 3.0
VOTE, OWN_SHARE = 0.4, 0.3
ENOUGH_PER_CLASS = 0.25, 1.0  # With fewer labels, most classes would rest on guesses alone.


def self_trained(
    clusters: Clusters, logits: Tensor, rows: Tensor, labels: Tensor, selection: Selection
) -> Tensor:
    """Add a discriminant on the soft labels, and let neighbours vote. The confidence stays.

    `rows` are the taught ones among the images of `clusters`.
    """
    classes = logits.shape[1]
    fair = 1 - selection.by_outcome.maximum(selection.no_contrast)
    degree = fair * ramp(logits.new_tensor(len(labels) / classes), *ENOUGH_PER_CLASS)

    def soft_labels(logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1).index_put((rows,), F.one_hot(labels, classes).float())

    centred = clusters.features - clusters.features.mean(dim=0)
    scores = class_directions(centred @ whitener(centred).T, soft_labels(logits))[1]
    refined = logits + degree * min(MOST_STRENGTH, STRENGTH / len(labels) ** 0.5) * scores
    votes = clusters.graph.smoothed(soft_labels(refined), OWN_SHARE).clamp(min=TINY).log()
    refined = refined.log_softmax(dim=-1).lerp(votes, degree * VOTE)
    return matching_scale(refined, logits) * refined
