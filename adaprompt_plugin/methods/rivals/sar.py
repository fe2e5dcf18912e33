"""SAR, sharpness-aware and reliable entropy minimisation: Niu et al. (ICLR 2023)."""

import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import get_total_norm

from ...ops.formulas import entropy
from ...registry import MODELS
from ...utils.errors import require_number
from ..core.base import Cfg
from .tent import Tent

TOP_LAYERS = re.compile(r'(blocks|layers)\.(9|10|11)\.|layer4\.')  # The authors leave these alone.


@MODELS.register_module()
class SAR(Tent):
    """Tent on the reliable images alone, with a sharpness-aware step and a reset on collapse.

    Args:
        margin: An image is reliable below this share of the highest entropy.
        radius: The size of the ascent step at whose end the gradient is taken.
        collapse: The weights are restored when the moving mean of the loss falls below this.
    """

    remembered = ('optimizer', 'mean_loss')

    def __init__(
        self,
        backbone: Cfg,
        optimizer: Cfg = dict(type='SGD', lr=1e-3, momentum=0.9),
        margin: float = 0.4,
        radius: float = 0.05,
        collapse: float = 0.2,
        **kwargs: Any,
    ) -> None:
        for name, value in dict(margin=margin, radius=radius, collapse=collapse).items():
            require_number(name, value)
        super().__init__(backbone, optimizer, **kwargs)
        self.margin, self.radius, self.collapse = margin, radius, collapse
        for name, parameter in self.tuned_parameters.named.items():
            parameter.requires_grad_(not TOP_LAYERS.search(name))
        self.unfreeze([])

    def start(self) -> None:
        super().start()
        self.mean_loss: float | None = None

    def adapt_and_classify(self, pixels: Tensor) -> Tensor:
        logits, most = self.classify(pixels), self.margin * math.log(len(self.classes))
        if not (reliable := entropy(logits) < most).any():
            return logits
        here = self.tuned_parameters.named
        gradient = torch.autograd.grad(entropy(logits)[reliable].mean(), list(here.values()))
        reach = self.radius / (get_total_norm(gradient) + 1e-12)
        uphill = {name: p + reach * g for (name, p), g in zip(here.items(), gradient, strict=True)}
        tower = {name.removeprefix('backbone.'): value for name, value in uphill.items()}
        features = torch.func.functional_call(self.backbone, tower, pixels[reliable])
        losses = entropy(self.zero_shot(F.normalize(features)))
        if (losses < most).any():
            self.descend(loss := losses[losses < most].mean(), self.optimizer)
            earlier = loss.item() if self.mean_loss is None else self.mean_loss
            self.mean_loss = 0.9 * earlier + 0.1 * loss.item()
            # As in the authors' code, the momentum and the mean loss are not reset.
            if self.mean_loss < self.collapse:
                self.tuned_parameters.rewind()
        return logits  # From before the update.
