"""CLIPTTA, closed set: Lafon et al., "Robust Contrastive Vision-Language TTA" (NeurIPS 2025)."""

from typing import Any

import torch
from torch import Tensor

from ...buffers import Held
from ...ops.formulas import entropy, log_mean_softmax
from ...registry import MODELS
from ...utils.errors import require_count
from ..core.base import Cfg
from .tent import Tent

MOST_REMEMBERED = 4096  # This many images take 0.6 GB at 224 pixels.


@MODELS.register_module()
class CLIPTTA(Tent):
    """Tunes Tent's layers with a soft contrastive loss, on the batch and on remembered images.

    Args:
        steps: Updates for each batch.
        per_class: How many of the most confident images are kept for each pseudo-label.
        replay: Images drawn from memory at each step, spread evenly over the classes.
        seed: The seed of that draw.
    """

    remembered = ('optimizer', 'memory', 'generator')

    def __init__(
        self,
        backbone: Cfg,
        optimizer: Cfg = dict(type='Adam', lr=1e-4),
        steps: int = 10,
        per_class: int = 4,
        replay: int = 40,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        for name, count in dict(steps=steps, per_class=per_class, replay=replay).items():
            require_count(name, count)
        super().__init__(backbone, optimizer, **kwargs)
        self.steps, self.per_class, self.replay, self.seed = steps, per_class, replay, seed

    def start(self) -> None:
        super().start()
        self.memory: list[list[tuple[float, Tensor]]] = [[] for _ in self.classes]
        self.generator = torch.Generator().manual_seed(self.seed)

    def adapt_and_classify(self, pixels: Tensor) -> Tensor:
        for step in range(self.steps):
            logits = self.classify(pixels)
            if step == 0:
                self._remember(pixels, logits.detach())
            loss = contrastive_loss(logits) + contrastive_loss(self.classify(self._draw()))
            self.descend(loss, self.optimizer)
        with torch.no_grad():
            return self.classify(pixels)

    def held_samples(self) -> Held:
        labels = [label for label, entries in enumerate(self.memory) for _ in entries]
        return Held([image for entries in self.memory for _, image in entries], labels)

    def _remember(self, pixels: Tensor, logits: Tensor) -> None:
        confidences, labels = (logits / self.backbone.logit_scale).softmax(dim=-1).max(dim=-1)
        columns = pixels.cpu(), labels.tolist(), confidences.tolist()
        for image, label, confidence in zip(*columns, strict=True):
            entries = [*self.memory[label], (confidence, image.clone())]
            self.memory[label] = sorted(entries, key=lambda entry: -entry[0])[: self.per_class]
        kept = sorted(confidence for entries in self.memory for confidence, _ in entries)
        if len(kept) > MOST_REMEMBERED:
            bar = kept[-MOST_REMEMBERED]
            self.memory = [[entry for entry in own if entry[0] >= bar] for own in self.memory]

    def _draw(self) -> Tensor:
        each = max(1, self.replay // len(self.classes))
        drawn = [image for entries in self.memory for _, image in self._sample(entries, each)]
        # With more classes than `replay`, some go without an image.
        return torch.stack(self._sample(drawn, self.replay) if len(drawn) > self.replay else drawn)

    def _sample(self, items: list[Any], count: int) -> list[Any]:
        order = torch.randperm(len(items), generator=self.generator)
        return [items[i] for i in order[:count].tolist()]


def contrastive_loss(logits: Tensor) -> Tensor:
    """Match each image to one pseudo-caption of the batch, and keep the classes diverse."""
    to_captions = logits[:, logits.argmax(dim=-1)]
    return entropy(to_captions).mean() - entropy(log_mean_softmax(logits))
