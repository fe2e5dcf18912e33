"""TDA: Karmanov et al., "Efficient Test-Time Adaptation of Vision-Language Models" (CVPR 2024)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...buffers import Held
from ...ops.formulas import entropy, rank_views
from ...registry import MODELS
from ...utils.errors import require_count, require_flags, require_number
from ..core.base import Cfg, Method

NEGATIVE_ALPHA, NEGATIVE_BETA = 0.117, 1.0
UNSURE_ENTROPY = 0.2, 0.5  # Images with an entropy in this range also enter the negative cache.
NEGATIVE_FLOOR = 0.03  # They count against every class above this probability.
EMPTY = 1e9  # The entropy of a free slot.


class Cache(torch.nn.Module):
    """For each class, the features of lowest entropy. Each votes on a few classes."""

    def __init__(self, text: Tensor, slots: int, votes: int) -> None:
        super().__init__()
        classes, dim = text.shape
        self.entropies = torch.nn.Buffer(torch.full((classes, slots), EMPTY))  # On the host.
        self.keys = torch.nn.Buffer(text.new_zeros(classes, slots, dim))
        # Class numbers. The number after the last class stands for no vote.
        shape = classes, slots, min(votes, classes)
        self.votes = torch.nn.Buffer(text.new_full(shape, classes, dtype=torch.long))

    def offer(self, label: int, uncertainty: float, key: Tensor, chosen: Tensor) -> bool:
        slot = int(self.entropies[label].argmax())
        taken = uncertainty < float(self.entropies[label, slot])
        if taken:
            self.entropies[label, slot] = uncertainty
            self.keys[label, slot], self.votes[label, slot] = key, self._numbers(chosen)
        return taken

    def forward(self, features: Tensor, beta: float) -> Tensor:
        weights = torch.exp(-beta * (1 - features @ self.keys.flatten(0, 1).T))
        weights = weights.repeat_interleave(self.votes.shape[-1], dim=-1)
        totals = weights.new_zeros(*weights.shape[:-1], len(self.votes) + 1)
        return totals.index_add(-1, self.votes.flatten(), weights)[..., :-1]

    def _numbers(self, chosen: Tensor) -> Tensor:
        marked, numbers = chosen.float().topk(self.votes.shape[-1])
        return numbers.where(marked > 0, len(self.votes))


@MODELS.register_module()
class TDA(Method):
    """Adds the votes of a cache of confident images, and subtracts those of unsure ones.

    Args:
        alpha, beta: The weight and sharpness of the positive cache.
        views: Above 1, an image is the mean of the tenth of its views with the lowest entropy.
        augmix: Whether AugMix is applied to those views.
    """

    remembered = ('positive', 'negative')

    def __init__(
        self,
        backbone: Cfg,
        alpha: float = 2.0,
        beta: float = 5.0,
        views: int = 1,
        augmix: bool = False,
        **kwargs: Any,
    ) -> None:
        require_count('views', views)
        require_number('alpha', alpha)
        require_number('beta', beta)
        require_flags(augmix=augmix)
        super().__init__(backbone, **kwargs)
        self.alpha, self.beta, self.views, self.augmix = alpha, beta, views, augmix

    def start(self) -> None:
        text = self.prompts.untouched[0]
        self.positive = Cache(text, slots=3, votes=1)
        self.negative = Cache(text, slots=2, votes=int(1 / NEGATIVE_FLOOR))

    def adapt_and_classify(self, features: Tensor) -> Tensor:
        features, logits, p = self._zero_shot(features)
        labels = logits.argmax(dim=-1)
        entropies = torch.special.entr(p).sum(dim=-1) if self.views > 1 else entropy(logits)
        for_label = F.one_hot(labels, len(self.classes))
        against = (p > NEGATIVE_FLOOR) & (p < 1)

        outputs = []
        for i, (label, h) in enumerate(zip(labels.tolist(), entropies.tolist(), strict=True)):
            changed = self.positive.offer(label, h, features[i], for_label[i])
            # This divides nats by bits, as the authors' code does.
            if UNSURE_ENTROPY[0] < h / math.log2(len(self.classes)) < UNSURE_ENTROPY[1]:
                changed |= self.negative.offer(label, h, features[i], against[i])
            self.updates += changed
            outputs.append(logits[i] + self._cache_logits(features[i]))
        return torch.stack(outputs)

    def classify(self, features: Tensor) -> Tensor:
        features, logits, _ = self._zero_shot(features)
        return logits + self._cache_logits(features)

    def held_samples(self) -> Held | None:
        """With several views the cache holds means, which cannot be traced to their images."""
        return Held.by_class(self.positive.keys) if self.views == 1 else None

    def _cache_logits(self, features: Tensor) -> Tensor:
        positive = self.alpha * self.positive(features, self.beta)
        return positive - NEGATIVE_ALPHA * self.negative(features, NEGATIVE_BETA)

    def _zero_shot(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each image's feature, logits and probabilities."""
        logits = self.mean_text_logits(features, self.prompts.untouched)
        if self.views == 1:
            return features, logits, logits.softmax(dim=-1)
        kept = rank_views(logits, 0.1)[0][..., None]
        features, logits = features.take_along_dim(kept, 1), logits.take_along_dim(kept, 1)
        return features.mean(dim=1), logits.mean(dim=1), logits.softmax(dim=-1).mean(dim=1)
