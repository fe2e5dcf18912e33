"""StatA: Zanella et al., "Realistic Test-Time Adaptation of Vision-Language Models" (CVPR 2025)."""

import torch.nn.functional as F
from torch import Tensor

from ...ops.formulas import mean_text
from ...registry import MODELS
from .transduction import LEAST, Gaussians, Transduction, scatter


@MODELS.register_module()
class StatA(Transduction[Gaussians]):
    """Anchors each class's Gaussian to its text. The anchor is stronger for a small class."""

    def first_mixture(self, features: Tensor, zero_shot: Tensor) -> Gaussians:
        text = mean_text(self.prompts.untouched).to(features)
        return Gaussians(text, scatter(features, zero_shot, text).sum(dim=0) / len(features))

    def refit(self, features: Tensor, membership: Tensor, first: Gaussians) -> Gaussians:
        counts = membership.argmax(dim=-1).bincount(minlength=len(self.classes))[:, None]
        freedom = counts / (counts + 1)
        own_means = F.normalize(membership.T @ features, dim=-1)
        means = F.normalize(freedom * own_means + (1 - freedom) * first.means, dim=-1)
        weights = membership.sum(dim=0).clamp(min=LEAST)[:, None]
        own = scatter(features, membership, means) / weights
        anchored = first.variances + (first.means - means).square()
        return Gaussians(means, freedom * own + (1 - freedom) * anchored)
