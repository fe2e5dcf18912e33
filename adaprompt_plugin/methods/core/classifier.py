"""What a method has learnt, in the form that is exported."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...stages.chain import StageChain

if TYPE_CHECKING:
    from .base import Method


class Classifier(NamedTuple):
    """For a unit feature z: softmax(log(mean_p softmax(text[p] @ z)) + weight @ z + bias)."""

    text: Tensor  # (prompts, classes, dim)
    weight: Tensor  # (classes, dim)
    bias: Tensor  # (classes,)

    @classmethod
    def from_text(cls, text: Tensor) -> 'Classifier':
        return cls(text, torch.zeros_like(text[0]), torch.zeros_like(text[0, :, 0]))

    @classmethod
    @torch.no_grad()
    def of(cls, model: 'Method') -> 'Classifier | None':
        """The classifier that gives the model's predictions, or None if there is none."""
        own = model.own_classifier()
        return own.followed_by(model.stage_chain) if own and model.stage_chain else own

    def followed_by(self, stages: StageChain) -> 'Classifier | None':
        """Fold `stages` into this classifier. Return None unless both are linear."""
        linear = len(self.text) == 1 and stages.fold(self.text[0] + self.weight, self.bias)
        return self.from_text(linear[0][None])._replace(bias=linear[1]) if linear else None
