"""Spreads a user's few labels to the images that look similar."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.identity import same_pictures
from ..ops.neighbours import copies_among
from ..ops.recognition import label_shares
from ..ops.similarity import cluster_embeddings, kernel
from ..registry import STAGES
from .base import LinearStage, Pool, ridge_regression
from .label_model import Selection, fit_labels
from .look_alikes import look_alikes

AMPLITUDE = 5.0  # The prior deviation of what the labels add to a logit.
ALIKE_LOGIT = 12.0  # What a look-alike gets for its class.
BOLDNESS, MOST_PER_CLASS = 0.6, 6
JITTER = 1e-3
LEAST_LOG_PROBABILITY = -8.0  # The model is never so sure that labels cannot overrule it.
MOST_USED, MOST_CENTRES = 4096, 1024  # These bound the cost of many labels.
FEWEST_TO_COVER, REMOTE, HANDICAP, DRAWS = 15, 0.2, 0.95, 4
SHIFT_ROUNDS, SHARPNESS = 10, 4
TAUGHT_LOGIT = 40.0  # The logit that a taught feature gets for its label.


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

    def fit(self, pool: Pool) -> None:
        if not len(self.labels):
            return
        used = slice(None, None, math.ceil(len(self.labels) / MOST_USED))
        rows, labels = copies_among(self.features[used], pool.features), self.labels[used]
        points = cluster_embeddings(pool.features, pool.method_logits)
        before = pool.logits.log_softmax(dim=-1).clamp(min=LEAST_LOG_PROBABILITY)
        before = before - before.mean(dim=-1, keepdim=True)

        shares = pool.logits.softmax(dim=-1).mean(dim=0)
        centres = rows[:: math.ceil(len(rows) / MOST_CENTRES)]
        selection = Selection.of(before[rows], labels, shares, covers_folder(points, centres))
        basis = kernel_basis(points, centres)
        self.scale, weights = fit_labels(basis(points[rows]), before[rows], labels, selection)
        parts = [(part @ weights, part.square().sum(-1)) for part in map(basis, points.split(4096))]
        change, explained = map(torch.cat, zip(*parts, strict=True))

        # A class without labels keeps its images, unless a fair sample should have met it.
        untaught = F.one_hot(labels, len(shares)).sum(dim=0) == 0
        kept = torch.maximum(selection.passed_over, untaught * (-len(labels) * shares).exp())
        least_shares = kept * label_shares(before).clamp(max=1 / len(shares))
        after = self.scale * before + change
        after += (1 - selection.no_contrast) * shift_to_keep(after, least_shares)
        picked = torch.maximum(selection.by_outcome, selection.by_class)
        bonus = picked * ALIKE_LOGIT * look_alikes(points, rows, labels, pool.logits)
        # Among many classes, the most probable fit is too timid near the labels.
        per_class = min(len(labels) / len(shares), MOST_PER_CLASS)
        boldness = BOLDNESS * per_class**0.5 * (1 - 2 / len(shares)) * (1 - selection.no_contrast)
        sharpening = 1 + boldness * explained[:, None] / AMPLITUDE**2
        pool.logits = sharpening * after + bonus

        # Later images may be of any class, so there the process decides only among taught classes.
        change = ~untaught * (change - (change @ (~untaught).float() / (~untaught).sum())[:, None])
        change += shift_to_keep(self.scale * before + change, least_shares)
        # The look-alikes are half of their class, so a regression would halve their bonus.
        self.weight, self.bias = ridge_regression(pool.features, change + 2 * bonus)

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


def kernel_basis(points: Tensor, centres: Tensor) -> Callable[[Tensor], Tensor]:
    """A map from embeddings to coordinates in which the process has a standard normal prior."""
    points = points[centres]
    covariance = kernel(points, points)
    covariance.diagonal().add_(JITTER)
    factor = torch.linalg.cholesky_ex(covariance).L / AMPLITUDE
    return lambda some: torch.linalg.solve_triangular(factor, kernel(points, some), upper=False).T


def covers_folder(points: Tensor, rows: Tensor) -> Tensor:
    """Whether the taught rows reach the folder's remote parts as well as random rows would.

    If they do, classes without labels are really absent, and were not just passed over.
    """
    if not FEWEST_TO_COVER <= len(rows) < (1 - REMOTE) * len(points):
        return torch.zeros((), dtype=torch.bool, device=points.device)
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(0)).to(rows.device)
    sample = points[order[:MOST_USED]]

    def reach(centres: Tensor) -> Tensor:
        return kernel_basis(points, centres)(sample).square().sum(dim=-1).quantile(REMOTE)

    count = int(HANDICAP * len(rows))
    by_chance = sum(reach(order.roll(draw * count)[:count]) for draw in range(DRAWS)) / DRAWS
    return reach(rows) >= by_chance


def shift_to_keep(logits: Tensor, least_shares: Tensor) -> Tensor:
    """What to add to each class's logit so that it gets at least about this share of the images."""
    shift = torch.zeros_like(least_shares)
    for _ in range(SHIFT_ROUNDS):
        shares = (SHARPNESS * (logits + shift)).log_softmax(dim=-1).logsumexp(dim=0)
        shift = (shift + ((least_shares * len(logits)).log() - shares) / SHARPNESS).clamp(min=0)
    return shift
