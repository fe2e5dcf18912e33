"""MOON: Huang et al., a von Mises-Fisher mixture with dynamic shrinkage (arXiv 2607.15851)."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.formulas import mean_text
from ...registry import MODELS
from .transduction import LEAST, Transduction

LONGEST, SHARPEST = 0.999, 500  # Upper limits for a mean's length and for a concentration.


class VonMisesFisher(NamedTuple):
    means: Tensor  # (classes, dim)
    concentrations: Tensor  # (classes,)
    presence: Tensor  # (classes,): how sure zero-shot is that the class is there, up to 1.

    def log_likelihood(self, features: Tensor) -> Tensor:
        normaliser = (features.shape[1] - 1) / 2 * self.concentrations.clamp(min=1e-6).log()
        return self.concentrations * (features @ self.means.T - 1) + normaliser


@MODELS.register_module()
class MOON(Transduction[VonMisesFisher]):
    """Like StatA, but on the sphere. A class that seems absent stays closer to its text."""

    fewest, rounds = 2, 1

    def first_mixture(self, features: Tensor, zero_shot: Tensor) -> VonMisesFisher:
        text = mean_text(self.prompts.untouched).to(features)
        lengths = (_class_means(features, zero_shot) * text).sum(dim=-1)
        presence = (zero_shot.mean(dim=0) * zero_shot.amax(dim=0)).sqrt()
        return VonMisesFisher(text, self._concentrations(lengths), presence / presence.max())

    def refit(self, features: Tensor, membership: Tensor, first: VonMisesFisher) -> VonMisesFisher:
        classes = len(self.classes)
        certainty = 1 - torch.special.entr(membership).sum(dim=-1, keepdim=True) / math.log(classes)
        counts = membership.argmax(dim=-1).bincount(minlength=classes) * first.presence
        freedom = (counts / (counts + 1))[:, None]
        resultants = first.means.lerp(_class_means(features, certainty * membership), freedom)
        concentrations = self._concentrations(resultants.norm(dim=-1)).clamp(max=SHARPEST)
        return VonMisesFisher(F.normalize(resultants, dim=-1), concentrations, first.presence)

    def _concentrations(self, lengths: Tensor) -> Tensor:
        lengths = lengths.clamp(0, LONGEST)
        return (lengths * self.backbone.dim - lengths**3) / (1 - lengths**2)


def _class_means(features: Tensor, weights: Tensor) -> Tensor:
    return weights.T @ features / weights.sum(dim=0).clamp(min=LEAST)[:, None]
