"""Mint: Bao, Deng and He (NeurIPS 2025, arXiv 2510.22127)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from ...ops.formulas import mean_text
from ...registry import MODELS
from ...utils.errors import require_number
from ..core.base import Cfg
from .tent import Tent


@MODELS.register_module()
class Mint(Tent):
    """Spreads the pseudo-classes apart, by one step from the original weights on a mean gradient.

    Args:
        prior: The number of images at which a class's mean feature counts as much as its text.
    """

    remembered = ('sums', 'counts', 'tuned_sums', 'tuned_counts', 'gradient', 'batches')

    def __init__(
        self,
        backbone: Cfg,
        optimizer: Cfg = dict(type='Adam', lr=7e-3),
        prior: float = 10_000,
        **kwargs: Any,
    ) -> None:
        require_number('prior', prior)
        super().__init__(backbone, optimizer, **kwargs)
        self.prior = prior

    def start(self) -> None:
        self.text = mean_text(self.prompts.untouched)
        self.sums, self.counts = torch.zeros_like(self.text), torch.zeros_like(self.text[:, :1])
        self.tuned_sums, self.tuned_counts = self.sums.clone(), self.counts.clone()
        self.gradient = torch.zeros_like(parameters_to_vector(self.tuned_parameters.named.values()))
        self.batches = 0

    def adapt_and_classify(self, pixels: Tensor) -> Tensor:
        self.tuned_parameters.assign(self.tuned_parameters.first_values)
        features = self.backbone.features(pixels)
        members = self._pseudo_labels(features)
        self.sums += members.T @ features.detach()
        self.counts += members.sum(dim=0)[:, None]
        mean, class_means = self.sums.sum(0) / self.counts.sum(), self.sums / self.counts.clamp(1)
        between = (features - mean).square() - (features - members @ class_means).square()
        weights = 1 / (members @ members.sum(dim=0)) / members.any(dim=0).sum()

        parameters = list(self.tuned_parameters.named.values())
        gradient = torch.autograd.grad(-weights @ between.sum(dim=-1), parameters)
        self.batches += 1
        self.gradient += (parameters_to_vector(gradient) - self.gradient) / self.batches
        fresh = self.build_optimizer(self.optimizer_cfg)
        self.descend(parameters_to_vector(parameters) @ self.gradient, fresh)

        with torch.no_grad():
            features = self.backbone.features(pixels)
            members = self._pseudo_labels(features)
            self.tuned_sums += members.T @ features
            self.tuned_counts += members.sum(dim=0)[:, None]
            return self._logits(features)

    def classify(self, pixels: Tensor) -> Tensor:
        return self._logits(self.backbone.features(pixels))

    def _pseudo_labels(self, features: Tensor) -> Tensor:
        return F.one_hot((features @ self.text.T).argmax(dim=-1), len(self.text)).float()

    def _logits(self, features: Tensor) -> Tensor:
        seen = self.tuned_counts.sum()
        class_means = self.tuned_sums / self.tuned_counts.clamp(1)
        text = self.text.lerp(class_means, seen / (seen + self.prior).clamp(1))
        return self.similarity(features, F.normalize(text, dim=-1))
