"""Tent: Wang et al., "Fully Test-Time Adaptation by Entropy Minimization" (ICLR 2021)."""

from typing import Any

from torch import Tensor

from ...ops.formulas import entropy
from ...registry import MODELS
from ...utils.errors import UserError
from ..core.base import Cfg, Method


@MODELS.register_module()
class Tent(Method):
    """Lowers the entropy of each batch by tuning the image tower's normalisation layers.

    These are the LayerNorms of a ViT, or the BatchNorms of a ResNet, whose statistics stay frozen.
    """

    tunes_image_tower = True
    remembered: tuple[str, ...] = ('optimizer',)

    def __init__(
        self, backbone: Cfg, optimizer: Cfg = dict(type='Adam', lr=1e-3), **kwargs: Any
    ) -> None:
        super().__init__(backbone, **kwargs)
        self.optimizer_cfg = optimizer
        if not (parameters := self.backbone.norm_parameters()):
            raise UserError('This image tower has no normalisation layer to tune. Choose another.')
        self.unfreeze(parameters)

    def start(self) -> None:
        self.optimizer = self.build_optimizer(self.optimizer_cfg)

    def adapt_and_classify(self, pixels: Tensor) -> Tensor:
        logits = self.classify(pixels)
        self.descend(entropy(logits).mean(), self.optimizer)
        return logits  # From before the update, as in the paper.
