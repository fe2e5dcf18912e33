"""BATCLIP: Maharana et al. (ICCV 2025, arXiv 2412.02837)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...ops.formulas import entropy, mean_text
from ...registry import MODELS
from ..core.base import Cfg
from .tent import Tent


@MODELS.register_module()
class BATCLIP(Tent):
    """Tunes the normalisation layers of both towers, to bring each pseudo-class to its text."""

    reads_feature_length = True

    def __init__(
        self,
        backbone: Cfg,
        optimizer: Cfg = dict(type='AdamW', lr=1e-3, weight_decay=0.01),
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, optimizer, **kwargs)
        self.unfreeze(self.backbone.text.norm_parameters())

    def adapt_and_classify(self, pixels: Tensor) -> Tensor:
        raw, text = self.backbone(pixels), mean_text(self.prompts.encode())
        logits = self.similarity(F.normalize(raw, dim=-1), text)
        members = F.one_hot(logits.argmax(dim=-1), len(text)).float().T
        present = members.any(dim=-1)
        means = members[present] @ raw / members[present].sum(dim=-1, keepdim=True)
        # As in the authors' code, the match grows with a mean's length, and the pairs are summed.
        match = (means * text[present]).sum(dim=-1).mean()
        separation = (1 - F.normalize(means) @ F.normalize(means).T).sum()
        self.descend(entropy(logits).mean() - match - separation, self.optimizer)
        return logits  # From before the update.

    def classify(self, pixels: Tensor) -> Tensor:
        return self.mean_text_logits(self.backbone.features(pixels), self.prompts.encode())
