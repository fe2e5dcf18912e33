"""DOTA: Han et al. (NeurIPS 2025, arXiv 2409.19375)."""

from typing import Any

import torch
from torch import Tensor

from ...registry import MODELS
from ...utils.errors import require_number
from ..core.base import Cfg, Method


@MODELS.register_module()
class DOTA(Method):
    """Adds a discriminant of running Gaussians, which are updated with soft pseudo-labels.

    Args:
        sigma, eps: The initial variance, and the shrinkage of the shared covariance.
        rho, eta: The discriminant's weight is `rho` times the mean class count, up to `eta`.
    """

    remembered = ('counts', 'means', 'scatters', 'weights')
    saved_options = ('eta', 'rho')

    def __init__(
        self,
        backbone: Cfg,
        sigma: float = 0.002,
        eps: float = 1e-4,
        eta: float = 0.3,
        rho: float = 0.02,
        **kwargs: Any,
    ) -> None:
        for name, value in dict(sigma=sigma, eps=eps, eta=eta, rho=rho).items():
            require_number(name, value, least=1e-12 if name == 'sigma' else 0)
        super().__init__(backbone, **kwargs)
        self.sigma, self.eps, self.eta, self.rho = sigma, eps, eta, rho

    def start(self) -> None:
        self.means = torch.full_like(self.prompts.untouched[0], 0.001)  # As in the authors' code.
        self.counts = torch.ones_like(self.means[:, 0])
        self.identity = torch.eye(self.backbone.dim, device=self.means.device)
        self.scatters = self.sigma * self.identity.repeat(len(self.classes), 1, 1)
        self.weights = self.means / self.sigma

    def adapt_and_classify(self, features: Tensor) -> Tensor:
        logits = []
        for feature in features.split(1):
            logits.append(self.classify(feature))  # From before the update.
            self.adapt(feature)
        return torch.cat(logits)

    def adapt(self, features: Tensor) -> None:
        """Learn from one image. A class's covariance is its scatter divided by its count."""
        shares, deviations = self.zero_shot(features)[0].softmax(dim=-1), features - self.means
        self.scatters.baddbmm_((shares[:, None] * deviations)[..., None], deviations[:, None])
        self.counts += shares
        self.means += (shares / self.counts)[:, None] * deviations
        covariance = torch.tensordot(1 / self.counts, self.scatters, dims=1) / len(self.counts)
        # The weights are the means times the precision. Solving is three times faster than
        # inverting.
        shrunk = covariance.lerp(self.identity, self.eps)
        self.weights = torch.linalg.solve_ex(shrunk, self.means.T).result.T
        self.updates += 1

    def classify(self, features: Tensor) -> Tensor:
        likelihood = features @ self.weights.T - (self.weights * self.means).sum(dim=-1) / 2
        weight = (self.rho * self.counts.mean()).clamp(max=self.eta)
        return self.zero_shot(features) + weight * likelihood
