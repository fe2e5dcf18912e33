"""Goes only as far from zero-shot as the evidence allows."""

import torch
from torch import Tensor

from ..ops.formulas import ramp
from ..ops.recognition import agreement, clarity, label_shares, seen_classes
from ..registry import STAGES
from ..utils.errors import require_number
from .base import Pool, Stage, zero_shot_text

STANDARD_ERROR = 0.4  # About that of the agreement on one image.
WEAK = 0.1  # The step grows from 0 to 1 while the agreement gains this much.
VARIED = 0.2, 0.6  # With such agreement a folder has several classes, and the allowance grows to 1.
FAIR = 0.6, 0.9  # With such a fraction of the classes seen, the step holds for any new images.
TRIES = 10


@STAGES.register_module()
class Restraint(Stage):
    """Mixes the logits with zero-shot's. `step` is 1 if they stay, and 0 for plain zero-shot.

    Args:
        evidence: The agreement at which the whole step is allowed.
        allowance: The largest fraction of the images that any class may lose. If the folder is
            all of one class, it therefore bounds the loss of accuracy.
    """

    remembered = ('step', 'lasting_step')

    def __init__(self, evidence: float = 0.28, allowance: float = 0.095) -> None:
        require_number('evidence', evidence, most=1)
        require_number('allowance', allowance, most=1)
        self.evidence, self.allowance = evidence, allowance

    def start(self, text: Tensor) -> None:
        self.text = zero_shot_text(text)
        self.step = self.lasting_step = text.new_ones(())

    def fit(self, pool: Pool) -> None:
        plain = pool.features @ self.text.T
        assured = agreement(plain) - STANDARD_ERROR / len(plain) ** 0.5
        longest = torch.maximum(ramp(assured, self.evidence - WEAK, self.evidence), clarity(plain))
        allowance = self.allowance + (1 - self.allowance) * ramp(assured, *VARIED)
        least_shares = label_shares(plain) - allowance

        self.step = torch.zeros_like(longest)
        for step in longest * torch.arange(1, TRIES + 1, device=plain.device) / TRIES:
            allowed = (label_shares(plain.lerp(pool.logits, step)) >= least_shares).all()
            self.step = torch.where(allowed, step, self.step)
        pool.logits = plain.lerp(pool.logits, self.step)
        # What was learnt from a few classes would be unfair to later images of the others.
        self.lasting_step = self.step * ramp(seen_classes(pool.logits), *FAIR)

    def classify(self, features: Tensor, logits: Tensor) -> Tensor:
        return (features @ self.text.T).lerp(logits, self.lasting_step)

    def classify_next(self, features: Tensor, logits: Tensor) -> Tensor:
        return (features @ self.text.T).lerp(logits, self.step)

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return self.text.lerp(weight, self.lasting_step), self.lasting_step * bias
