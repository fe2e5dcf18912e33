"""Spreads the corrections from a user's few labels to the images that look similar."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.formulas import TINY
from ..ops.identity import same_pictures
from ..ops.neighbours import copies_among
from ..ops.similarity import LABEL_NOISE, cluster_embeddings, kernel
from ..registry import STAGES
from .base import LinearStage, Pool, ridge_regression

MISTAKE_RATE = 0.1  # We assume that this share of the taught labels is wrong.
LOGITS_PER_PROBABILITY = 10
MOST_SPREAD = 4096  # The most labels in the Gaussian process, whose cost is cubic.
TAUGHT_LOGIT = 40.0  # The logit that a taught feature gets for its label.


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
        own, points = (
            pool.logits.softmax(dim=-1),
            cluster_embeddings(pool.features, pool.method_logits),
        )
        taught = F.one_hot(self.labels[spread], own.shape[1]).float()
        covariance = kernel(points[rows], points[rows])
        covariance.diagonal().add_(LABEL_NOISE)
        covariance.diagonal().add_(mistake_odds(covariance, own[rows], taught))
        weights = torch.linalg.solve(covariance, taught - own[rows])
        errors = torch.cat([kernel(part, points[rows]) @ weights for part in points.split(4096)])

        self.weight, self.bias = ridge_regression(pool.features, LOGITS_PER_PROBABILITY * errors)
        linear = super().classify(pool.features, pool.logits).softmax(dim=-1)
        corrected = linear + (own + errors).clamp(min=TINY**2)
        pool.logits = corrected.log()

    def fit_alone(self, pool: Pool) -> Tensor:
        """Fit the taught images alone. They say nothing of class shares or of other classes."""
        self.fit(pool)
        self.weight *= (len(self.labels.unique()) - 1) / (len(pool.text) - 1)
        self.bias = -self.weight @ pool.features.mean(dim=0)
        return pool.logits

    def classify(self, features: Tensor, logits: Tensor) -> Tensor:
        return super().classify(features, logits) if len(self.labels) else logits

    def overrule(self, features: Tensor, logits: Tensor) -> Tensor:
        """Force the taught label on images that were taught as features, without a fingerprint.

        Images with a fingerprint are left alone, since two pictures may have the same feature.
        """
        bare = [row for row, fingerprint in enumerate(self.fingerprints) if not fingerprint]
        if not bare:
            return logits
        rows = same_pictures(features, [''] * len(features), self.features[bare], [''] * len(bare))
        sure = TAUGHT_LOGIT * F.one_hot(self.labels[bare][rows], logits.shape[1])
        return torch.where(rows[:, None] >= 0, sure.log_softmax(dim=-1), logits)


def mistake_odds(covariance: Tensor, predicted: Tensor, taught: Tensor) -> Tensor:
    """The odds that each label is a mistake.

    They are high if neither the model's prediction nor the other labels support it.
    """
    precision = torch.linalg.inv(covariance)
    without_it = taught - precision @ (taught - predicted) / precision.diagonal()[:, None]
    support = (torch.maximum(predicted, without_it) * taught).sum(dim=-1)
    return MISTAKE_RATE / taught.shape[1] / ((1 - MISTAKE_RATE) * support + 1e-4)
