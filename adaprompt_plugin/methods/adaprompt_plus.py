"""AdaPrompt+: this project's own method, not the paper's. See docs/methods/adaprompt_plus.md."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..registry import MODELS
from ..stages import Calibration, ClassPrior, Discriminant, LocalPrior
from ..stages.chain import StageChain
from ..utils.errors import require_choice, require_flags, require_number
from .adaprompt import AdaPrompt
from .core import harm
from .core.classifier import Classifier
from .core.model import Cfg


@MODELS.register_module()
class AdaPromptPlus(AdaPrompt):
    """AdaPrompt's mean logits, followed by four stages. The prompts are tuned once for each fit.

    Args:
        class_prior: 'detect' separates the prompts' bias from real class imbalance, 'balanced'
            assumes balanced classes, and 'none' leaves the stage out.
        discriminant: The strength of that stage. 0 leaves it out.
        calibrate, local_prior: Whether those stages are used.
        stages: More stages, which run after these four.
    """

    stage_chain: StageChain

    def __init__(
        self,
        backbone: Cfg,
        class_prior: str = 'detect',
        discriminant: float = 5.0,
        calibrate: bool = True,
        local_prior: bool = True,
        memory: int = 4096,
        interval: int = 64,
        stages: Sequence[Cfg] | None = None,
        **kwargs: Any,
    ) -> None:
        require_choice('class_prior', class_prior, ['detect', 'balanced', 'none'])
        require_number('discriminant', discriminant)
        require_flags(calibrate=calibrate, local_prior=local_prior)
        super().__init__(backbone, stages=stages or [], memory=memory, interval=interval, **kwargs)
        own = {
            ClassPrior(balanced=class_prior == 'balanced'): class_prior != 'none',
            Discriminant(discriminant): discriminant,
            Calibration(): calibrate,
            LocalPrior(): local_prior,
        }
        self.stage_chain.stages[:0] = [stage for stage, used in own.items() if used]

    def adapt_and_classify(self, features: Tensor) -> Tensor:
        chain, updates = self.stage_chain, self.updates
        chain.add(features)
        if chain.due:
            self.adapt(chain.features[-chain.waiting :])
            self.updates = updates + 1
        return chain.step(self.prompted(features), self.prompted)

    def classify(self, features: Tensor) -> Tensor:
        return self.stage_chain.classify(features, self.prompted(features))

    def _step(self, inputs: Tensor) -> Tensor:
        """Skip the base class's stage handling, since `adapt_and_classify` runs the stages."""
        self.stage_chain.fit_rarely = self._fits_rarely()
        return self.adapt_and_classify(inputs)

    def _predict(self, inputs: Tensor) -> Tensor:
        return self.classify(inputs)

    def prompted(self, features: Tensor) -> Tensor:
        return features @ self.linear_text(self.prompts()).T

    def classify_untouched(self, features: Tensor) -> Tensor:
        return (features @ self.linear_text(self.prompts.untouched).T).log_softmax(dim=-1)

    def linear_text(self, text: Tensor) -> Tensor:
        """The weights that give the prompts' mean logits."""
        return self.backbone.logit_scale * text.detach().mean(dim=0)

    def own_classifier(self) -> Classifier:
        return Classifier.from_text(self.linear_text(self.prompts())[None])

    def idle_advice(self) -> str:
        return f'too few images came to adapt on. Give at least {self.stage_chain.gap}.'

    def harm_advice(self, labels: np.ndarray) -> str | None:
        return harm.advice(harm.skew(labels, len(self.classes)))
