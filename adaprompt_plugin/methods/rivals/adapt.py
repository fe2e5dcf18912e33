"""ADAPT in its online form: Zhang et al. (NeurIPS 2025, arXiv 2508.15568)."""

from typing import Any

import torch
from torch import Tensor

from ...buffers import Held
from ...ops.formulas import TINY, entropy, mean_text
from ...registry import MODELS
from ...utils.errors import require_count, require_number
from ..core.base import Cfg, Method

EMPTY = 1e9  # The entropy of a free slot.


@MODELS.register_module()
class ADAPT(Method):
    """Scales the zero-shot logits by a discriminant and votes from the most confident images.

    Args:
        slots: Images kept for each pseudo-label.
        alpha: The weight of those images in a class's mean. The rest goes to its text feature.
        scale: The temperature of the discriminant.
    """

    remembered = ('bank', 'entropies', 'confidences', 'means', 'scatter', 'weights')
    saved_options = ('slots', 'alpha', 'scale')

    def __init__(
        self, backbone: Cfg, slots: int = 16, alpha: float = 0.9, scale: float = 10.0, **kwargs: Any
    ) -> None:
        require_count('slots', slots)
        require_number('alpha', alpha, most=1)
        require_number('scale', scale, least=TINY)
        super().__init__(backbone, **kwargs)
        self.slots, self.alpha, self.scale = slots, alpha, scale

    def start(self) -> None:
        self.text = mean_text(self.prompts.untouched)
        classes, dim = self.text.shape
        self.bank = self.text.new_zeros(classes, self.slots, dim)
        self.entropies = self.text.new_full((classes, self.slots), EMPTY)
        self.confidences = self.text.new_zeros(classes, self.slots)
        self.means, self.weights = self.text.clone(), torch.zeros_like(self.text)
        # The scatter of all residuals. An image changes only one class, so we update it in place.
        self.scatter = self.text.new_zeros(dim, dim, dtype=torch.float64)

    def adapt_and_classify(self, features: Tensor) -> Tensor:
        return torch.cat([Method.adapt_and_classify(self, image) for image in features.split(1)])

    def adapt(self, features: Tensor) -> None:
        """Learn from a batch of one image."""
        feature, logits = features[0], self.zero_shot(features)[0]
        confidence, label = logits.softmax(dim=-1).max(dim=-1)
        highest, slot = self.entropies[label].max(dim=-1)
        if (own := entropy(logits)) >= highest:
            return
        before = self._residuals(label).double()
        self.bank[label, slot], self.entropies[label, slot] = feature, own
        self.confidences[label, slot] = confidence
        # As in the authors' code, the new image counts a second time.
        total = self.confidences[label] @ self.bank[label] + confidence * feature
        mean = total / (self.confidences[label].sum() + confidence)
        self.means[label] = self.text[label].lerp(mean, self.alpha)
        after = self._residuals(label).double()
        self.scatter.addmm_(torch.cat([after, -before]).T, torch.cat([after, before]))
        self._fit_discriminant()
        self.updates += 1

    def classify(self, features: Tensor) -> Tensor:
        likelihood = features @ self.weights.T - (self.weights * self.means).sum(dim=-1) / 2
        votes = features @ self._class_sums(self.confidences).T
        evidence = likelihood / self.scale + votes / (2 * self.confidences.count_nonzero() or 1)
        # The evidence multiplies the logits, and not the probabilities.
        return self.zero_shot(features) * (evidence - evidence.amax(dim=-1, keepdim=True)).exp()

    def held_samples(self) -> Held:
        return Held.by_class(self.bank)

    def _residuals(self, label: Tensor) -> Tensor:
        return self.bank[label][self.confidences[label] > 0] - self.means[label]

    def _class_sums(self, shares: Tensor) -> Tensor:
        return (shares[:, None] @ self.bank)[:, 0]

    def _fit_discriminant(self) -> None:
        """The weights are the means times a shared precision, which has a ridge."""
        filled, dim = (self.confidences > 0).float(), self.backbone.dim
        images = int(filled.sum())
        total = (self._class_sums(filled).sum(dim=0) - filled.sum(dim=-1) @ self.means).double()
        centred = self.scatter.addr(total, total, alpha=-1 / images).float()
        if (spread := centred.trace()) < TINY:  # All the images are equal, so the precision is I.
            self.weights = self.means.clone()
            return
        centred.diagonal().add_(spread / (images - 1))
        self.weights = dim * torch.cholesky_solve(self.means.T, torch.linalg.cholesky(centred)).T
