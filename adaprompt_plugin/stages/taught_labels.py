"""Spreads a user's few labels to the images that look similar."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.identity import same_pictures
from ..ops.neighbours import copies_among
from ..ops.similarity import Clusters
from ..registry import STAGES
from .base import LinearStage, Pool
from .teaching.imitation import imitate
from .teaching.look_alikes import look_alikes
from .teaching.process import fit_process
from .teaching.selection import Selection
from .teaching.self_training import self_trained

LEAST_LOG_PROBABILITY = -8.0  # The model is never so sure that labels cannot overrule it.
MOST_USED = 4096  # This bounds the cost of many labels.
ALIKE_LOGIT = 12.0  # What a look-alike gets for its class.
TAUGHT_LOGIT = 40.0  # The logit that a taught feature gets for its label.


class Spread(NamedTuple):
    logits: Tensor
    lasting: Tensor  # The logits that the classifier for later images should give.
    scale: Tensor  # The factor on the untaught logits.


@STAGES.register_module()
class TaughtLabels(LinearStage):
    """Adds a Gaussian process to the logits, and rescales them. Without labels it does nothing."""

    remembered = (*LinearStage.remembered, 'scale', 'features', 'labels', 'fingerprints')

    def start(self, text: Tensor) -> None:
        super().start(text)
        self.scale = text.new_ones(())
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

    @property
    def used(self) -> slice:
        """The labels that the stage learns from. The others hold only for their own images."""
        return slice(None, None, max(1, math.ceil(len(self.labels) / MOST_USED)))

    def fit(self, pool: Pool) -> None:
        if len(self.labels):
            clusters = Clusters(pool.features, pool.method_logits)
            untaught = pool.logits.log_softmax(dim=-1)
            pool.logits, lasting, self.scale = self.spread(clusters, untaught)
            self.weight, self.bias = imitate(pool.features, self.scale * untaught, lasting)

    def spread(self, clusters: Clusters, untaught: Tensor) -> Spread:
        """What the labels do to the log-probabilities of images that include the used ones."""
        rows = copies_among(self.features[self.used], clusters.features)
        labels, points = self.labels[self.used], clusters.points
        before = untaught.clamp(min=LEAST_LOG_PROBABILITY)
        before = before - before.mean(dim=-1, keepdim=True)

        selection = Selection.of(points, before, rows, labels)
        scale, change, sharpening = fit_process(points, before, rows, labels, selection)
        bonus = selection.by_outcome * ALIKE_LOGIT * look_alikes(points, untaught, rows, labels)
        logits = sharpening * selection.keeping_shares(scale * before + change) + bonus

        # Later images may be of any class, so there the process decides only among taught classes.
        taught = F.one_hot(labels, before.shape[1]).amax(dim=0).float()
        change = taught * (change - (change @ taught / taught.sum())[:, None])
        lasting = sharpening * selection.keeping_shares(scale * before + change) + bonus
        return Spread(self_trained(clusters, logits, rows, labels, selection), lasting, scale)

    def classify(self, features: Tensor, logits: Tensor) -> Tensor:
        return super().classify(features, self.scale * logits) if len(self.labels) else logits

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return super().fold(self.scale * weight, self.scale * bias)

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
