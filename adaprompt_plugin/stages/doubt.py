"""Brings the mean confidence to the accuracy that the evidence supports."""

import torch
from torch import Tensor

from ..ops.formulas import scale_for_confidence
from ..ops.recognition import agreement, clarity
from ..registry import STAGES
from .base import Pool, Stage, zero_shot_text

LEAST_SKILL = 0.08  # Even at chance, the confidences have to rank the images.
SAMPLE = 2048  # At most this many images set the scale.
FEW_IMAGES = 4  # A pool of this size only half overrules the model's own confidence.


@STAGES.register_module()
class Doubt(Stage):
    """Scales the logits, and changes no label. `recognition` says how far the names work."""

    remembered = ('scale', 'recognition')

    def start(self, text: Tensor) -> None:
        self.text = zero_shot_text(text)
        self.scale = self.recognition = text.new_ones(())

    def fit(self, pool: Pool) -> None:
        plain = pool.features @ self.text.T
        images, chance = len(plain), 1 / plain.shape[1]
        agreed = agreement(plain)
        skill = torch.maximum(agreed, agreement(pool.logits)).clamp(min=LEAST_SKILL)
        supported = chance + (1 - chance) * skill
        sample = pool.logits[:: 1 + images // SAMPLE]
        own = sample.softmax(dim=-1).amax(dim=-1).mean()
        believed = clarity(plain).clamp(min=FEW_IMAGES**2 / (FEW_IMAGES**2 + images**2))
        self.scale = scale_for_confidence(sample, supported.lerp(own, believed))
        self.recognition = torch.maximum(agreed, believed)
        pool.logits = self.scale * pool.logits

    def classify(self, features: Tensor, logits: Tensor) -> Tensor:
        return self.scale * logits

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return self.scale * weight, self.scale * bias
