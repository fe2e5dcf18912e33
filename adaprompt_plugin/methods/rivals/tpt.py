"""TPT: Shu et al., "Test-Time Prompt Tuning for Zero-Shot Generalization" (NeurIPS 2022)."""

from typing import Any

import torch
from torch import Tensor

from ...ops.formulas import entropy, log_mean_softmax, mean_text, rank_views
from ...registry import MODELS
from ...utils.errors import require_count, require_flags, require_number
from ..core.base import Cfg, Method
from ..core.classifier import Classifier


@MODELS.register_module()
class TPT(Method):
    """For each image, tunes the prompt to make its most confident views agree.

    Args:
        views: The number of views of each image, including the unaugmented one.
        augmix: Whether AugMix is applied to the random crops.
        keep: The fraction of views, those of lowest entropy, that the loss is taken on.
        steps: Updates for each image.
        continual: Carry the prompt on to the next image (TPT-Continual).
    """

    def __init__(
        self,
        backbone: Cfg,
        optimizer: Cfg = dict(type='AdamW', lr=0.005),
        views: int = 64,
        augmix: bool = False,
        keep: float = 0.1,
        steps: int = 1,
        continual: bool = False,
        **kwargs: Any,
    ) -> None:
        require_count('views', views, least=2)
        require_count('steps', steps)
        require_number('keep', keep, most=1)
        require_flags(augmix=augmix, continual=continual)
        super().__init__(backbone, **kwargs)
        self.optimizer_cfg = optimizer
        self.views, self.augmix, self.keep = views, augmix, keep
        self.steps, self.continual = steps, continual
        self.unfreeze(self.prompts.tunable())

    @property
    def cumulative(self) -> bool:
        return self.continual or super().cumulative

    def start(self) -> None:
        self.optimizer = self.build_optimizer(self.optimizer_cfg)

    def adapt_and_classify(self, features: Tensor) -> Tensor:
        return torch.cat([self._one_image(views) for views in features])

    def _one_image(self, views: Tensor) -> Tensor:
        self.optimizer.state.clear()  # A fresh optimizer for each image, continual or not.
        confident, _ = rank_views(self.mean_text_logits(views, self.prompts()), self.keep)
        for _ in range(self.steps):
            logits = self.mean_text_logits(views[confident], self.prompts())
            self.descend(entropy(log_mean_softmax(logits)), self.optimizer)

        logits = self.classify(views[None]).detach()
        if not self.continual:
            self.tuned_parameters.rewind()
        return logits

    def classify(self, features: Tensor) -> Tensor:
        return self.mean_text_logits(self.plain_view(features), self.prompts())

    def own_classifier(self) -> Classifier | None:
        text = self.backbone.logit_scale * mean_text(self.prompts())
        return Classifier.from_text(text[None]) if self.continual else None
