"""AdaPrompt: Zhang, Zhou and Li, "Robust Test-Time Adaptation for Zero-Shot Prompt Tuning"."""

from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..buffers import Buffer
from ..ops.formulas import log_mean_softmax
from ..registry import BUFFERS, MODELS, build
from ..utils.errors import require_choice, require_flags
from .core import harm
from .core.base import Cfg, Method
from .core.classifier import Classifier

TEMPLATES = ['an image of a {}.', 'a colorful image of a {}.', 'a noisy picture of a {}.']


@MODELS.register_module()
class AdaPrompt(Method):
    """Tunes an ensemble of prompts on a buffer of confident, class-balanced samples.

    The defaults follow the paper's text, and the config `adaprompt` lets the buffer grow. Changing
    the last four options gives the released code's form.

    Args:
        tune: False leaves the ensemble as it is (Table 4).
        ensemble: Average the prompts' 'probabilities' or their 'logits'.
        labels_from: Pseudo-label with the 'tuned' prompts, or with those of the last 'reset'.
        loss: 'nll' of the ensemble, or 'double_softmax', which reads its probabilities as logits.
        reset_keeps_prompts: Whether tuned prompts outlive `reset`.
    """

    saved_options = ('ensemble',)
    bears_merged_tokens = True

    def __init__(
        self,
        backbone: Cfg,
        prompts: Cfg = dict(type='PromptEnsemble', templates=TEMPLATES),
        buffer: Cfg = dict(type='ConfidenceBuffer'),
        optimizer: Cfg = dict(type='AdamW', lr=0.005),
        tune: bool = True,
        ensemble: str = 'probabilities',
        labels_from: str = 'tuned',
        loss: str = 'nll',
        reset_keeps_prompts: bool = False,
        **kwargs: Any,
    ) -> None:
        require_choice('ensemble', ensemble, ['probabilities', 'logits'])
        require_choice('labels_from', labels_from, ['tuned', 'reset'])
        require_choice('loss', loss, ['nll', 'double_softmax'])
        require_flags(tune=tune, reset_keeps_prompts=reset_keeps_prompts)
        super().__init__(backbone, {'templates': TEMPLATES, **(prompts or {})}, **kwargs)
        self.buffer: Buffer = build(BUFFERS, buffer)
        self.optimizer_cfg = optimizer
        self.tune, self.ensemble, self.labels_from, self.loss = tune, ensemble, labels_from, loss
        self.reset_keeps_parameters = reset_keeps_prompts
        if tune:
            self.unfreeze(self.prompts.tunable())
            self.remembered = (*self.remembered, 'optimizer', 'buffer', 'text_at_reset')

    def start(self) -> None:
        self.buffer.reset()
        if self.tune:
            self.optimizer = self.build_optimizer(self.optimizer_cfg)
            self.text_at_reset = self.prompts().detach()

    def adapt(self, features: Tensor) -> None:
        if not self.tune:
            return
        text = self.prompts().detach() if self.labels_from == 'tuned' else self.text_at_reset
        confidences, labels = self.log_probabilities(features, text).exp().max(dim=-1)
        self.buffer.add(features, labels, confidences)

        if self.buffer.full:
            stored, labels = self.buffer.contents(features.device)
            log_p = self.log_probabilities(stored, self.prompts())
            logits = log_p if self.loss == 'nll' else log_p.exp()
            self.descend(F.cross_entropy(logits, labels), self.optimizer)

    def classify(self, features: Tensor) -> Tensor:
        return self.log_probabilities(features, self.prompts())

    def classify_untouched(self, features: Tensor) -> Tensor:
        return self.log_probabilities(features, self.prompts.untouched)

    def log_probabilities(self, features: Tensor, text: Tensor) -> Tensor:
        logits = self.similarity(features, text)
        if self.ensemble == 'logits':
            return logits.mean(dim=0).log_softmax(dim=-1)
        return log_mean_softmax(logits)

    def own_classifier(self) -> Classifier:
        text = self.backbone.logit_scale * self.prompts()
        return Classifier.from_text(
            text.mean(0, keepdim=True) if self.ensemble == 'logits' else text
        )

    def idle_advice(self) -> str | None:
        if not self.tune:
            return None
        return (
            f'the buffer never filled its {self.buffer.capacity} slots, so the prompts were not '
            'tuned. Give more images, or lower model.buffer.threshold or model.buffer.capacity '
            'with --cfg-options. The method auto needs no buffer.'
        )

    def harm_advice(self, labels: np.ndarray) -> str | None:
        # The buffer is class-balanced, so it fills the slots of absent classes with mistakes.
        return harm.advice(harm.skew(labels, len(self.classes)), harm.runs(labels))
