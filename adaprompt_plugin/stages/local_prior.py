"""Favours the latest classes, on a stream whose classes come in runs."""

import torch
from torch import Tensor

from ..ops.formulas import TINY
from ..registry import STAGES
from .base import Pool, Stage

WINDOW, PERSISTENCE_GAIN, MOST_PERSISTENCE = 16, 4, 0.9


@STAGES.register_module()
class LocalPrior(Stage):
    """Moves each image's prior towards the mean prediction of the images just before it."""

    remembered = ('recent', 'usual', 'persistence')

    def start(self, text: Tensor) -> None:
        self.usual = text.new_full((len(text),), 1 / len(text))
        self.recent, self.persistence = self.usual.repeat(WINDOW, 1), text.new_zeros(())

    def fit(self, pool: Pool) -> None:
        probabilities = pool.logits.softmax(dim=-1)
        self.usual = probabilities.mean(dim=0)
        # The correlation between each prediction and the next is near 0 on a shuffled stream.
        deviations = probabilities - self.usual
        correlation = (deviations[1:] * deviations[:-1]).sum() / (deviations.square().sum() + TINY)
        self.persistence = (PERSISTENCE_GAIN * pool.trust * correlation).clamp(0, MOST_PERSISTENCE)

    def follow(self, logits: Tensor, fitted: bool) -> Tensor:
        history = torch.cat([self.recent, logits.softmax(dim=-1)])
        self.recent = history[-WINDOW:]
        lately = history[:-1].unfold(0, WINDOW, 1).mean(dim=-1)
        return logits + torch.log1p(self.persistence * ((lately + TINY) / (self.usual + TINY) - 1))
