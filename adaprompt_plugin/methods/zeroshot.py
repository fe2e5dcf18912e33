"""CLIP as it is (Radford et al., ICML 2021)."""

from ..registry import MODELS
from .base import Classifier, Method, mean_text


@MODELS.register_module()
class ZeroShot(Method):
    """The baseline that never adapts. Several templates are averaged as text features."""

    def classifier(self) -> Classifier:
        text = mean_text(self.prompts.untouched)
        return Classifier.from_text(self.backbone.logit_scale * text[None])
