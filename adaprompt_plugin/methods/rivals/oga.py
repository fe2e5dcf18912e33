"""OGA: Fuchs, Zanella and De Vleeschouwer (2025, arXiv 2501.04352)."""

import math
from typing import Any

import torch
from torch import Tensor

from ...buffers import Held
from ...ops.formulas import entropy, mean_text
from ...registry import MODELS
from ...utils.errors import require_count, require_number
from ..core.base import Cfg, Method


@MODELS.register_module()
class OGA(Method):
    """Multiplies the zero-shot probabilities by Gaussians fitted to the most confident images.

    Args:
        slots: Images kept for each pseudo-label.
        tau: The power of the Gaussian's likelihood.
    """

    remembered = ('cache', 'entropies', 'means', 'precision')
    saved_options = ('slots', 'tau')

    def __init__(self, backbone: Cfg, slots: int = 8, tau: float = 0.05, **kwargs: Any) -> None:
        require_count('slots', slots)
        require_number('tau', tau)
        super().__init__(backbone, **kwargs)
        self.slots, self.tau = slots, tau

    def start(self) -> None:
        self.means = mean_text(self.prompts.untouched)
        classes, dim = self.means.shape
        self.cache = self.means.new_zeros(classes, self.slots, dim)
        self.entropies = self.means.new_full((classes, self.slots), math.log(classes))
        self.precision = dim * torch.eye(dim, device=self.means.device)

    def adapt(self, features: Tensor) -> None:
        logits, before = self.zero_shot(features), self.entropies.clone()
        for feature, label, own in zip(features, logits.argmax(-1), entropy(logits), strict=True):
            highest, slot = self.entropies[label].max(dim=0)
            if own < highest:
                self.cache[label, slot], self.entropies[label, slot] = feature, own
        if not torch.equal(before, self.entropies):
            self._fit_gaussians()
            self.updates += 1

    def classify(self, features: Tensor) -> Tensor:
        # The term in the feature alone is the same for every class, so a softmax cancels it.
        weighted = self.means @ self.precision
        likelihood = features @ weighted.T - (weighted * self.means).sum(dim=-1) / 2
        return self.zero_shot(features) + self.tau * likelihood

    def held_samples(self) -> Held:
        return Held.by_class(self.cache)

    def _fit_gaussians(self) -> None:
        filled = self.cache.any(dim=-1)
        counts = filled.sum(dim=-1, keepdim=True)
        # As in the authors' code, empty slots count in the mean, and so shorten it.
        self.means = torch.where(counts >= 2, self.cache.mean(dim=1), self.means)
        if counts.max() < 3:
            return
        images, dim = (residuals := (self.cache - self.means[:, None])[filled]).shape
        covariance = residuals.T.cov()
        if images <= 4 * dim:
            ridge = covariance.trace() * torch.eye(dim, device=covariance.device)
            covariance = ((images - 1) * covariance + ridge) / dim
        self.precision = torch.linalg.pinv(covariance, hermitian=True)
