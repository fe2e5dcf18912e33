"""Panda: "Test-Time Adaptation with Negative Data Augmentation" (AAAI 2026, arXiv 2511.10481)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.formulas import entropy
from ...registry import MODELS
from ...utils.errors import require_number
from ..core.base import Cfg, Method

CELLS = 7  # Along each side, which makes a cell 32 pixels wide at 224.
IMAGES_PER_MOSAIC = 10


@MODELS.register_module()
class Panda(Method):
    """Subtracts the feature of mosaics, which show a batch's corruption but none of its objects.

    Args:
        beta: The weight of the mosaics' mean feature.
        optimizer: If given, Tent's step follows on the corrected logits.
    """

    tunes_image_tower = True  # The mosaics are made of pixels.
    remembered: tuple[str, ...] = ('generator', 'offset')

    def __init__(
        self, backbone: Cfg, beta: float = 0.6, optimizer: Cfg | None = None, **kwargs: Any
    ) -> None:
        require_number('beta', beta)
        super().__init__(backbone, **kwargs)
        self.beta, self.optimizer_cfg = beta, optimizer
        if optimizer:
            self.unfreeze(self.backbone.norm_parameters())
            self.remembered = (*self.remembered, 'optimizer')

    def start(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.offset = torch.zeros(self.backbone.dim, device=self.backbone.device)
        self.optimizer = self.optimizer_cfg and self.build_optimizer(self.optimizer_cfg)

    def adapt_and_classify(self, pixels: Tensor) -> Tensor:
        features = self.backbone.features(pixels)
        if len(pixels) > 1:  # The mosaic of one image would be that image.
            self.offset = self.backbone.features(self._mosaics(pixels)).mean(dim=0)
        logits = self.zero_shot(features - self.beta * self.offset)
        self.offset = self.offset.detach()
        if self.optimizer:
            self.descend(entropy(logits).mean(), self.optimizer)
        else:
            self.updates += len(pixels) > 1
        return logits

    def classify(self, pixels: Tensor) -> Tensor:
        return self.zero_shot(self.backbone.features(pixels) - self.beta * self.offset)

    def _mosaics(self, pixels: Tensor) -> Tensor:
        """Each cell comes from the same place in a random image of the batch."""
        shape = math.ceil(len(pixels) / IMAGES_PER_MOSAIC), 1, CELLS, CELLS
        sources = torch.randint(len(pixels), shape, generator=self.generator)
        sources = F.interpolate(sources.float(), pixels.shape[2:]).long().to(pixels.device)
        return pixels.gather(0, sources.expand(-1, 3, -1, -1))
