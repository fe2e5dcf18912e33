"""Ramen, for streams that mix domains: Bao et al. (CVPR 2026, arXiv 2604.21728)."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.formulas import entropy
from ...registry import MODELS
from ...utils.errors import UserError, require_count, require_number
from ..core.base import Cfg, Method

CHUNK = 10  # The number of images whose activations are in memory at once.


@MODELS.register_module()
class Ramen(Method):
    """Gives each image its own LayerNorms, by one step on the gradients of its neighbours.

    Args:
        capacity: The length of each pseudo-label's queue.
        neighbours: How many entries an image takes from every queue.
        beta: How quickly an entry's weight falls with its distance.
    """

    tunes_image_tower = True
    remembered = ('queues',)

    def __init__(
        self,
        backbone: Cfg,
        capacity: int = 7500,
        neighbours: int = 50,
        beta: float = 5.0,
        lr: float = 0.01,
        **kwargs: Any,
    ) -> None:
        require_count('capacity', capacity)
        require_count('neighbours', neighbours)
        require_number('beta', beta)
        require_number('lr', lr)
        super().__init__(backbone, **kwargs)
        self.capacity, self.neighbours, self.beta, self.lr = capacity, neighbours, beta, lr
        self.norms = [m for m in self.backbone.clip.visual.modules() if isinstance(m, nn.LayerNorm)]
        if not self.norms or any(norm.bias is None or norm.weight.ndim > 1 for norm in self.norms):
            raise UserError('Ramen tunes the LayerNorms of a ViT. Choose one, such as ViT-B-16.')
        self.unfreeze(parameter for norm in self.norms for parameter in norm.parameters())
        self.widths = [2 * len(norm.weight) for norm in self.norms]

    def start(self) -> None:
        # An entry is an image's feature, its entropy and that entropy's gradient, in float16.
        empty = torch.empty(0, self.backbone.dim + 1 + sum(self.widths), dtype=torch.float16)
        self.queues = [empty] * len(self.classes)

    def adapt_and_classify(self, pixels: Tensor) -> Tensor:
        features, entries = map(
            torch.cat, zip(*map(self._entries, pixels.split(CHUNK)), strict=True)
        )
        labels = self.zero_shot(features).argmax(dim=-1)
        for label in labels.unique().tolist():
            queue = torch.cat([self.queues[label].to(entries), entries[labels == label]])
            self.queues[label] = queue[-self.capacity :]
        self.updates += 1
        return self._logits(pixels, features)

    def classify(self, pixels: Tensor) -> Tensor:
        return self._logits(pixels, self.backbone.features(pixels))

    def _entries(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        changes = torch.zeros(len(pixels), sum(self.widths), device=pixels.device)
        features = self._encode(pixels, changes.requires_grad_())
        entropies = entropy(self.zero_shot(features))
        (gradients,) = torch.autograd.grad(entropies.sum(), changes)
        entries = torch.cat([features, entropies[:, None], gradients], dim=-1)
        return features.detach(), entries.detach().half().nan_to_num()

    @torch.no_grad()
    def _logits(self, pixels: Tensor, features: Tensor) -> Tensor:
        dim, total = self.backbone.dim, features.new_zeros(len(features), sum(self.widths))
        for queue in (queue.to(features.device) for queue in self.queues if len(queue)):
            distances = torch.cdist(features, queue[:, :dim].float())
            near, rows = distances.topk(min(self.neighbours, len(queue)), largest=False)
            weights = (-queue[rows, dim].float() - self.beta * near).exp()
            weights, used = torch.zeros_like(distances).scatter(1, rows, weights), rows.unique()
            total += weights[:, used] @ queue[used, dim + 1 :].float()
        return self.zero_shot(self._encode(pixels, -self.lr * total.sign()))

    def _encode(self, pixels: Tensor, changes: Tensor) -> Tensor:
        """Features, with each image's row of `changes` added to the LayerNorms' parameters."""
        # The backbone may take the images a few at a time, so each layer uses up its rows in turn.
        left = dict(zip(self.norms, changes.split(self.widths, dim=-1), strict=True))
        with ExitStack() as hooks:
            for norm in self.norms:
                hooks.enter_context(norm.register_forward_hook(partial(_changed, left)))
            return self.backbone.features(pixels)


def _changed(left: dict[Any, Tensor], norm: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    own, left[norm] = left[norm][: len(output)], left[norm][len(output) :]
    scale, shift = own.view(len(own), *[1] * (output.ndim - 2), -1).chunk(2, dim=-1)
    normalised = F.layer_norm(inputs[0], norm.normalized_shape, eps=norm.eps)
    return (output + scale * normalised + shift).to(output.dtype)
