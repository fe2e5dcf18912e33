"""TransCLIP: Zanella et al., "Boosting Vision-Language Models with Transduction" (NeurIPS 2024)."""

import torch.nn.functional as F
from torch import Tensor

from ...registry import MODELS
from .transduction import Gaussians, Transduction, scatter

TOP_IMAGES = 8  # The number of most confident images that give a class its initial mean.


@MODELS.register_module()
class TransCLIP(Transduction[Gaussians]):
    """Every class has a unit mean, and all share one diagonal covariance."""

    fewest = TOP_IMAGES

    def first_mixture(self, features: Tensor, zero_shot: Tensor) -> Gaussians:
        weights, rows = zero_shot.T.topk(TOP_IMAGES)
        means = F.normalize((weights[..., None] * features[rows]).sum(dim=1), dim=-1)
        return Gaussians(means, features.new_tensor(1 / features.shape[1]))

    def refit(self, features: Tensor, membership: Tensor, first: Gaussians) -> Gaussians:
        means = F.normalize(membership.T @ features, dim=-1)
        return Gaussians(means, scatter(features, membership, means).sum(dim=0) / len(features))
