"""Goes only as far from zero-shot as the evidence allows."""

import torch
from torch import Tensor

from ..ops.formulas import ramp
from ..ops.recognition import agreement, clarity, label_shares, lead, seen_classes
from ..registry import STAGES
from ..utils.errors import require_number
from .base import Pool, Stage, zero_shot_text

STANDARD_ERROR = 0.4  # About that of the agreement on one image.
WEAK = 0.1  # The step grows from 0 to 1 while the agreement gains this much.
SHORT_STEP, SOME_LEAD = 0.3, (1.1, 1.4)  # Allowed with no agreement, if the top classes lead.
LEAST_GROWTH, REAL_MAJORITY = 0.03, (0.3, 0.6)
VARIED = 0.2, 0.5  # With such agreement a folder has several classes, and the allowance grows to 1.
FAIR = 0.6, 0.9  # With such a fraction of the classes seen, the step holds for any new images.
TRIES = 10


@STAGES.register_module()
class Restraint(Stage):
    """Mixes the logits with zero-shot's. `step` is 1 if they stay, and 0 for plain zero-shot.

    Args:
        evidence: The agreement at which the whole step is allowed.
        allowance: The fraction of the images that a class may lose, unless the folder is clearly
            varied. On a folder of one class, it therefore bounds the loss of accuracy.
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
        assured = torch.maximum(agreement(plain), agreement(pool.method_logits))
        assured, clear = assured - STANDARD_ERROR / len(plain) ** 0.5, clarity(plain)
        longest = torch.maximum(ramp(assured, self.evidence - WEAK, self.evidence), clear)
        longest = torch.maximum(longest, SHORT_STEP * ramp(lead(plain), *SOME_LEAD))
        least, most = self._allowed_shares(label_shares(plain), assured, clear)

        self.step = torch.zeros_like(longest)
        for step in longest * torch.arange(1, TRIES + 1, device=plain.device) / TRIES:
            shares = label_shares(plain.lerp(pool.logits, step))
            self.step = torch.where(((least <= shares) & (shares <= most)).all(), step, self.step)
        pool.logits = plain.lerp(pool.logits, self.step)
        # What was learnt from a few classes would be unfair to later images of the others.
        self.lasting_step = self.step * ramp(seen_classes(pool.logits), *FAIR)

    def classify(self, features: Tensor, logits: Tensor) -> Tensor:
        return (features @ self.text.T).lerp(logits, self.lasting_step)

    def classify_next(self, features: Tensor, logits: Tensor) -> Tensor:
        return (features @ self.text.T).lerp(logits, self.step)

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return self.text.lerp(weight, self.lasting_step), self.lasting_step * bias

    def _allowed_shares(
        self, shares: Tensor, assured: Tensor, clear: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The least and the most of the images that each class may get, given zero-shot's."""
        loss = self.allowance + (1 - self.allowance) * ramp(assured, *VARIED)
        # A majority that the model is sure of may take twice as much from the other classes.
        minority = (shares < 0.5) & (shares.max() > 0.5)
        loss = torch.maximum(loss, 2 * self.allowance * clear * minority)
        # Otherwise a majority may be the prompts' bias, which the stages would only strengthen.
        growth = LEAST_GROWTH + torch.maximum(clear, ramp(assured, *REAL_MAJORITY))
        return shares - loss, shares.clamp(min=0.5) + growth
