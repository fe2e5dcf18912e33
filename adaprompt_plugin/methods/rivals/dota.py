"""DOTA: Han et al. (NeurIPS 2025, arXiv 2409.19375)."""

from typing import Any

import torch
from torch import Tensor

from ...registry import MODELS
from ...utils.errors import require_number
from ..core.base import Cfg, Method

GROUP = 8  # Reading the scatters takes most of the time, so this many images share one reading.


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
        return torch.cat([logits for group in features.split(GROUP) for logits in self._run(group)])

    def _run(self, features: Tensor) -> list[Tensor]:
        """Predict each image, then learn from it. A covariance is a scatter divided by a count."""
        shares = self.zero_shot(features).softmax(dim=-1)
        earlier = torch.tensordot(1 / (self.counts + shares.cumsum(dim=0)), self.scatters, dims=1)
        # `latest` has the weighted deviations that are not yet in the scatters.
        logits, latest = [], features.new_empty(len(self.counts), 0, self.backbone.dim)
        for feature, share, summed in zip(features, shares[..., None], earlier, strict=True):
            logits.append(self.classify(feature[None]))
            deviations = feature - self.means
            self.counts += share[:, 0]
            self.means += share / self.counts[:, None] * deviations
            latest = torch.cat([latest, (share.sqrt() * deviations)[:, None]], dim=1)
            scaled = (latest * self.counts.rsqrt()[:, None, None]).flatten(0, 1)
            covariance = summed.addmm(scaled.T, scaled) / len(self.counts)
            # The weights are the means times the precision. Solving is quicker than inverting.
            shrunk = covariance.lerp(self.identity, self.eps)
            self.weights = torch.linalg.solve_ex(shrunk, self.means.T).result.T
        self.scatters.baddbmm_(latest.mT, latest)
        self.updates += len(features)
        return logits

    def classify(self, features: Tensor) -> Tensor:
        likelihood = features @ self.weights.T - (self.weights * self.means).sum(dim=-1) / 2
        weight = (self.rho * self.counts.mean()).clamp(max=self.eta)
        return self.zero_shot(features) + weight * likelihood
