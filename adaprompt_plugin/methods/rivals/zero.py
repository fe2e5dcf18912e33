"""ZERO: Farina et al., "Frustratingly Easy Test-Time Adaptation of VLMs" (NeurIPS 2024)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.formulas import rank_views
from ...registry import MODELS
from ...utils.errors import require_count, require_number
from ..core.base import Cfg, Method


@MODELS.register_module()
class ZERO(Method):
    """The most confident views of an image vote. The output is the share of the votes.

    Args:
        views: The number of views of each image, including the unaugmented one.
        keep: The fraction of views, those of lowest entropy, that vote.
    """

    def __init__(self, backbone: Cfg, views: int = 64, keep: float = 0.3, **kwargs: Any) -> None:
        require_count('views', views, least=2)
        require_number('keep', keep, most=1)
        super().__init__(backbone, **kwargs)
        self.views, self.keep = views, keep

    def classify(self, features: Tensor) -> Tensor:
        logits = self.mean_text_logits(features, self.prompts.untouched)
        kept, discarded = rank_views(logits, self.keep)
        votes = F.one_hot(logits.argmax(dim=-1).gather(1, kept), len(self.classes)).sum(dim=1)

        if discarded.shape[1]:
            tied = votes == votes.amax(dim=-1, keepdim=True)
            winner = self._break_tie(tied, logits.take_along_dim(discarded[..., None], dim=1))
            votes += F.one_hot(winner, len(self.classes)) * (tied.sum(-1, keepdim=True) > 1)
        return votes.float().clamp(min=1e-12).log()

    @staticmethod
    def _break_tie(tied: Tensor, reserves: Tensor) -> Tensor:
        """The first discarded view that picks a tied class wins. Else the first one's logits do."""
        choices = reserves.argmax(dim=-1)
        decisive = tied.gather(1, choices)
        named = choices.gather(1, decisive.int().argmax(dim=1, keepdim=True))[:, 0]
        preferred = reserves[:, 0].masked_fill(~tied, -torch.inf).argmax(dim=-1)
        return torch.where(decisive.any(dim=1), named, preferred)
