"""Rescales the logits, so that earlier stages do not change the prompts' mean confidence."""

import math

from torch import Tensor

from ..ops.formulas import TINY
from ..registry import STAGES
from .base import Pool, Stage


@STAGES.register_module()
class Calibration(Stage):
    """Scales the logits, with one factor for the pool's images and another for new images."""

    remembered = ('scale', 'unseen_scale')

    def start(self, text: Tensor) -> None:
        self.scale = self.unseen_scale = text.new_ones(())

    def fit(self, pool: Pool) -> None:
        held_out_scale = matching_scale(pool.logits, pool.reference)
        if pool.unseen is None:
            self.scale = matching_scale(pool.second_pass(), pool.reference)
            self.unseen_scale = held_out_scale / self.scale
        else:
            self.scale = matching_scale(pool.unseen, pool.reference)
        pool.logits = held_out_scale * pool.logits

    def classify(self, features: Tensor, logits: Tensor) -> Tensor:
        return self.scale * logits

    def follow(self, logits: Tensor, fitted: bool) -> Tensor:
        return logits if fitted else self.unseen_scale * logits

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return self.scale * weight, self.scale * bias


def matching_scale(logits: Tensor, reference: Tensor, steps: int = 5) -> Tensor:
    """The factor that makes `logits` as confident as `reference`, on average."""

    def log_odds_over_chance(logits: Tensor) -> Tensor:
        confidence = logits.softmax(dim=-1).amax(dim=-1).mean()
        return (confidence.logit(TINY) + math.log(logits.shape[-1] - 1)).clamp(min=TINY)

    target, scale = log_odds_over_chance(reference), logits.new_ones(())
    for _ in range(steps):  # The log odds are nearly proportional to the scale.
        scale = scale * target / log_odds_over_chance(scale * logits)
    return scale
