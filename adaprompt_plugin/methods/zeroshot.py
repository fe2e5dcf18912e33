"""Zero-shot CLIP (Radford et al., ICML 2021)."""

from ..ops.formulas import mean_text
from ..registry import MODELS
from .core.base import Method
from .core.classifier import Classifier


@MODELS.register_module()
class ZeroShot(Method):
    """The baseline that never adapts. Several templates are averaged as text features."""

    def own_classifier(self) -> Classifier:
        text = mean_text(self.prompts.untouched)
        return Classifier.from_text(self.backbone.logit_scale * text[None])
