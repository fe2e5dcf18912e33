"""A stage corrects a method's logits, using what it learns from a pool of unlabelled images."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.formulas import TINY

HALF_TRUST = 64  # The pool size at which corrections have half their strength.
RIDGE = 0.3  # As a share of the features' total variance.


class Stage:
    """A subclass overrides the members that it needs. It gets unit features, and no labels."""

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

    def classify_next(self, features: Tensor, logits: Tensor) -> Tensor:
        """Like `classify`, for the next images of the stream, which resemble the pool's."""
        return self.classify(features, logits)

    def follow(self, logits: Tensor, fitted: bool) -> Tensor:
        """Make a final correction to a stream's batch. `fitted` says if it was in the last pool."""
        return logits

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor] | None:
        """A linear classifier with `classify` folded in, for export. None if it is not linear."""
        return (weight, bias) if type(self).classify is Stage.classify else None


class ShiftStage(Stage):
    """A stage whose `fit` finds a `bias`, which is added to the logits."""

    remembered = ('bias',)

    def start(self, text: Tensor) -> None:
        self.bias = text.new_zeros(len(text))

    def classify(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits + self.bias

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight, bias + self.bias


class LinearStage(Stage):
    """A stage that adds `features @ weight.T + bias` to the logits. `fit` finds both."""

    remembered: tuple[str, ...] = ('weight', 'bias')

    def start(self, text: Tensor) -> None:
        self.weight, self.bias = text.new_zeros(text.shape), text.new_zeros(len(text))

    def classify(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits + features @ self.weight.T + self.bias

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight + self.weight, bias + self.bias


def zero_shot_text(text: Tensor) -> Tensor:
    """Zero-shot's weights. It normalises the mean of the prompts, which `Pool.text` does not."""
    return F.normalize(text) * text.norm(dim=-1).mean()


def ridge_regression(features: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias of a ridge regression from `features` to a `change` in the logits."""
    centred = features - (mean := features.mean(dim=0))
    scatter = centred.T @ centred
    scatter.diagonal().add_(RIDGE * scatter.trace() / len(centred) + TINY)
    weight = torch.linalg.solve(scatter, centred.T @ change).T
    return weight, change.mean(dim=0) - weight @ mean


@dataclass
class Pool:
    """The images that the stages are fitted to, oldest first. Each stage updates it in turn."""

    features: Tensor  # (images, dim)
    text: Tensor  # (classes, dim): the mean of the untouched prompts, times the logit scale
    method_logits: Tensor  # (images, classes), before any stage
    logits: Tensor  # After the stages so far.
    reference: Tensor  # Logits whose confidence is the target of calibration.
    balance: Tensor | None = None  # How balanced the classes are, from 0 to 1, if a stage knows.
    unseen: Tensor | None = None  # The logits that they would get as new images, if known.
    fitted: list[Stage] = field(default_factory=list)

    @property
    def trust(self) -> float:
        """A weight that grows from 0 to 1 with the size of the pool."""
        return len(self.features) / (len(self.features) + HALF_TRUST)

    def second_pass(self) -> Tensor:
        """The pool's logits from `classify`. They are overconfident, being fitted on it."""
        logits = self.method_logits
        for stage in self.fitted:
            logits = stage.classify(self.features, logits)
        return logits
