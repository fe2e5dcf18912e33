"""A stage corrects a method's logits, by what it learns from a pool of unlabelled images."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..ops.formulas import TINY

HALF_TRUST = 64  # Images at which corrections have half their strength.
RIDGE = 0.3  # As a share of the features' total variance.


class Stage:
    """A subclass writes the members that it needs. It gets unit features, and never a label."""

    #: The attributes that `start` makes. They are saved and restored, as a method's are.
    remembered: tuple[str, ...] = ()

    def start(self, text: Tensor) -> None:
        """Make the state of a stage that has seen nothing. `text` is as in `Pool`."""

    def fit(self, pool: 'Pool') -> None:
        """Learn anew from `pool`, and put the corrected logits in `pool.logits`."""
        pool.logits = self.classify(pool.features, pool.logits)

    def classify(self, features: Tensor, logits: Tensor) -> Tensor:
        """The corrected logits of any images. It changes nothing."""
        return logits

    def follow(self, logits: Tensor, fitted: bool) -> Tensor:
        """A last correction of a stream's batch. `fitted` says whether it was in the last pool."""
        return logits

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor] | None:
        """A linear classifier with `classify` folded in, for export. None if it is not linear."""
        return (weight, bias) if type(self).classify is Stage.classify else None


class ShiftStage(Stage):
    """One whose `fit` finds a `bias`, to be added to the logits."""

    remembered = ('bias',)

    def start(self, text: Tensor) -> None:
        self.bias = text.new_zeros(len(text))

    def classify(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits + self.bias

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight, bias + self.bias


class LinearStage(Stage):
    """One whose `fit` finds a `weight` and a `bias`, to be applied to the features and added."""

    remembered: tuple[str, ...] = ('weight', 'bias')

    def start(self, text: Tensor) -> None:
        self.weight, self.bias = text.new_zeros(text.shape), text.new_zeros(len(text))

    def classify(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits + features @ self.weight.T + self.bias

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight + self.weight, bias + self.bias


def ridge_imitation(features: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    """A `LinearStage`'s weight and bias that come near to making this `change` in the logits."""
    centred = features - (mean := features.mean(dim=0))
    scatter = centred.T @ centred
    scatter.diagonal().add_(RIDGE * scatter.trace() / len(centred) + TINY)
    weight = torch.linalg.solve(scatter, centred.T @ change).T
    return weight, change.mean(dim=0) - weight @ mean


@dataclass
class Pool:
    """The images that the stages are fitted to, oldest first, as it passes from stage to stage."""

    features: Tensor  # (images, dim)
    text: Tensor  # (classes, dim): the mean of the untouched prompts, times the logit scale
    method_logits: Tensor  # (images, classes), before any stage
    logits: Tensor  # After the stages so far.
    reference: Tensor  # Logits whose confidence can be believed.
    balance: Tensor | None = None  # How balanced the classes are, from 0 to 1, if a stage knows.
    unseen: Tensor | None = None  # Their logits as new images, if a stage knows.
    fitted: list[Stage] = field(default_factory=list)

    @property
    def trust(self) -> float:
        """From 0 to 1, as the pool grows."""
        return len(self.features) / (len(self.features) + HALF_TRUST)

    def second_pass(self) -> Tensor:
        """What `classify` now gives these images. It is surer, since each has voted for itself."""
        logits = self.method_logits
        for stage in self.fitted:
            logits = stage.classify(self.features, logits)
        return logits
