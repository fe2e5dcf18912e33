"""`AutoTower`'s decisions: whether to tune, the targets, and when to stop."""

from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import Tensor

from ...ops.formulas import TINY, same_class_pairs

RATE, HALF_RATE = 3e-3, 512  # Adam's first learning rate, and the images after which it has halved.
TEXT_PULL = 2  # The weight of a class's text, relative to its pseudo-labelled mean image.
ENOUGH_CLASSES = 8
CHECK_EVERY = 384
# Tuning is undone if it changes too many of the probe's most confident labels. It must keep this
# fraction of the number that were expected to be right.
LEAST_KEPT = 0.65
# Tuning ends when a smaller share of the probe's labels changes between checks.
LEAST_CHANGED = 0.04

Weights = dict[str, Tensor]


def is_varied(members: Tensor) -> bool:
    """Whether the images cover enough classes. Tuning on a few would harm the others."""
    chance = same_class_pairs(members) / (len(members) - 1)
    return bool(chance * min((members.shape[1] + 1) / 2, ENOUGH_CLASSES) < 1)


def class_directions(features: Tensor, members: Tensor, text: Tensor) -> Tensor:
    """The target direction of each class: a mix of its mean image feature and its text."""
    counts = members.sum(dim=0)[:, None]
    means = F.normalize(members.T @ (features - features.mean(dim=0)), eps=TINY)
    return counts / (counts + 2) * means + TEXT_PULL * F.normalize(text - text.mean(dim=0))


@dataclass
class SelfTraining:
    """Tracks tuning by its effect on the probe images, labelled by their centred logits."""

    images: int = 0
    passed_over: int = 0  # The number of images since the last update.
    outcome: str | None = None  # Why it ended: 'harm', 'no gain' or 'budget'.
    checked_at: int = 0
    surest: dict[int, int] = field(default_factory=dict)  # Confident rows and their first labels.
    likely_right: float = 0  # How many of those labels we expect to be right, by their confidence.
    labels: list[int] = field(default_factory=list)
    weights: Weights = field(default_factory=dict)  # The latest weights that passed a check.

    @property
    def rate(self) -> float:
        return RATE / (1 + self.images / HALF_RATE)

    @property
    def check_is_due(self) -> bool:
        return self.images >= self.checked_at + CHECK_EVERY

    def expect(self, logits: Tensor, weights: Weights) -> None:
        confidences, labels = (logits - logits.mean(dim=0)).softmax(dim=-1).max(dim=-1)
        self.labels, self.weights = labels.tolist(), weights
        rows = confidences.argsort(descending=True, stable=True)[: len(labels) // 3].tolist()
        self.surest = {row: self.labels[row] for row in rows}
        self.likely_right = float(confidences[rows].sum())

    def check(self, logits: Tensor, weights: Weights, last: bool) -> Weights:
        """Decide whether tuning goes on, and return the weights to use from now on."""
        labels = (logits - logits.mean(dim=0)).argmax(dim=-1).tolist()
        kept = sum(labels[row] == label for row, label in self.surest.items())
        changed = sum(now != before for now, before in zip(labels, self.labels, strict=True))
        if kept < LEAST_KEPT * self.likely_right:
            self.outcome = 'harm'
            return self.weights
        if last or changed < LEAST_CHANGED * len(labels):
            self.outcome = 'budget' if last else 'no gain'
        self.checked_at, self.labels, self.weights = self.images, labels, weights
        return weights

    def state_dict(self) -> dict[str, object]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, object]) -> None:
        vars(self).update(state)
