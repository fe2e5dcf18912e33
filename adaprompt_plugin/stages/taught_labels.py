"""Spreads what a user's few labels say of the errors so far to the images that look alike."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.formulas import TINY
from ..ops.identity import same_pictures
from ..ops.neighbours import copies_among
from ..ops.similarity import LABEL_NOISE, kernel, places
from ..registry import STAGES
from .base import LinearStage, Pool, ridge_imitation

SLIPS = 0.1  # The share of labels that are expected to be wrong.
LOGITS_PER_PROBABILITY = 10
MOST_SPREAD = 4096  # Labels in the Gaussian process, whose work grows with their cube.
SURE = 40.0  # In logits.


@STAGES.register_module()
class TaughtLabels(LinearStage):
    """A Gaussian process on the errors of the probabilities. Without labels it does nothing."""

    remembered = (*LinearStage.remembered, 'features', 'labels', 'fingerprints')

    def start(self, text: Tensor) -> None:
        super().start(text)
        self.features, self.labels = text[:0], text.new_zeros(0, dtype=torch.long)
        self.fingerprints: list[str] = []  # Empty for an image that was taught as a feature.

    def add(self, features: Tensor, labels: Tensor, fingerprints: Sequence[str]) -> None:
        """An image that is taught again gets its latest label."""
        features, labels = torch.cat([self.features, features]), torch.cat([self.labels, labels])
        fingerprints = [*self.fingerprints, *fingerprints]
        latest = same_pictures(features, fingerprints, features, fingerprints).unique()
        self.features, self.labels = features[latest], labels[latest]
        self.fingerprints = [fingerprints[row] for row in latest.tolist()]

    def labels_of(self, features: Tensor, fingerprints: Sequence[str]) -> Tensor:
        """The label that each of these images was taught, or -1."""
        rows = same_pictures(features, fingerprints, self.features, self.fingerprints)
        return F.pad(self.labels, (0, 1), value=-1)[rows]

    def fit(self, pool: Pool) -> None:
        if not len(self.labels):
            return
        spread = slice(None, None, math.ceil(len(self.labels) / MOST_SPREAD))
        rows = copies_among(self.features[spread], pool.features)
        own, points = pool.logits.softmax(dim=-1), places(pool.features, pool.method_logits)
        taught = F.one_hot(self.labels[spread], own.shape[1]).float()
        covariance = kernel(points[rows], points[rows])
        covariance.diagonal().add_(LABEL_NOISE)
        covariance.diagonal().add_(slip_odds(covariance, own[rows], taught))
        weights = torch.linalg.solve(covariance, taught - own[rows])
        errors = torch.cat([kernel(part, points[rows]) @ weights for part in points.split(4096)])

        self.weight, self.bias = ridge_imitation(pool.features, LOGITS_PER_PROBABILITY * errors)
        linear = super().classify(pool.features, pool.logits).softmax(dim=-1)
        corrected = linear + (own + errors).clamp(min=TINY**2)
        pool.logits = corrected.log()

    def fit_alone(self, pool: Pool) -> Tensor:
        """To the taught images only. They say nothing of the other classes, nor of any's share."""
        self.fit(pool)
        self.weight *= (len(self.labels.unique()) - 1) / (len(pool.text) - 1)
        self.bias = -self.weight @ pool.features.mean(dim=0)
        return pool.logits

    def classify(self, features: Tensor, logits: Tensor) -> Tensor:
        return super().classify(features, logits) if len(self.labels) else logits

    def overrule(self, features: Tensor, logits: Tensor) -> Tensor:
        """Features that were taught keep their labels. A picture's feature may be another's too."""
        bare = [row for row, fingerprint in enumerate(self.fingerprints) if not fingerprint]
        if not bare:
            return logits
        rows = same_pictures(features, [''] * len(features), self.features[bare], [''] * len(bare))
        sure = SURE * F.one_hot(self.labels[bare][rows], logits.shape[1])
        return torch.where(rows[:, None] >= 0, sure.log_softmax(dim=-1), logits)


def slip_odds(covariance: Tensor, predicted: Tensor, taught: Tensor) -> Tensor:
    """That a label is wrong, if neither the prediction nor the other labels bear it out."""
    precision = torch.linalg.inv(covariance)
    without_it = taught - precision @ (taught - predicted) / precision.diagonal()[:, None]
    support = (torch.maximum(predicted, without_it) * taught).sum(dim=-1)
    return SLIPS / taught.shape[1] / ((1 - SLIPS) * support + 1e-4)
