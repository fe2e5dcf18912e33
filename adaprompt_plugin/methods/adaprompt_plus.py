"""AdaPrompt+: this project's own method, not the paper's. See docs/adaprompt_plus.md."""

from typing import Any

import torch
from torch import Tensor

from ..errors import require_choice, require_count, require_flags, require_number
from ..registry import MODELS
from . import stream_statistics as statistics
from .adaprompt import AdaPrompt
from .base import Cfg, Classifier

FEWEST = 8  # Images between two updates, at the start of a stream.
HALF_TRUST = 64  # Images at which the corrections have half their strength.
FULL_SKEW = 0.125  # The predicted classes' relative spread at which a stream counts as skewed.
MOST_BIAS = 0.5  # A constant share from which on no offset is put down to bias.
SPREAD_POWER = 6  # On a skewed stream, a class's prior is its spread to this power.
SHRINKAGE, ROUNDS = 0.3, 3  # Of the discriminant.
WINDOW, PERSISTENCE_GAIN, MOST_PERSISTENCE = 16, 4, 0.9  # Of the local prior.


@MODELS.register_module()
class AdaPromptPlus(AdaPrompt):
    """AdaPrompt, under a linear classifier that is fitted anew to the stream's latest features.

    Args:
        class_prior: 'detect' tells the prompts' bias from a skewed stream, 'balanced' takes every
            offset for bias, and 'none' corrects nothing.
        discriminant: The weight of the discriminant, in logits per standard deviation.
        calibrate: Whether to keep the confidence at that of the prompts.
        local_prior: Whether to favour the latest classes, where classes come in runs.
        memory: How many features are kept.
        interval: Images between two updates, of the prompts and of the classifier.
    """

    def __init__(
        self,
        backbone: Cfg,
        class_prior: str = 'detect',
        discriminant: float = 5.0,
        calibrate: bool = True,
        local_prior: bool = True,
        memory: int = 4096,
        interval: int = 64,
        **kwargs: Any,
    ) -> None:
        require_choice('class_prior', class_prior, ['detect', 'balanced', 'none'])
        require_number('discriminant', discriminant)
        require_flags(calibrate=calibrate, local_prior=local_prior)
        require_count('interval', interval, FEWEST)
        require_count('memory', memory, 2 * interval)
        super().__init__(backbone, **kwargs)
        self.class_prior, self.discriminant = class_prior, discriminant
        self.calibrate, self.local_prior = calibrate, local_prior
        self.memory, self.interval = memory, interval
        self.remembered += ('seen', 'waiting', 'weight', 'bias', 'unseen_scale')
        self.remembered += ('recent', 'usual', 'persistence')

    def start(self) -> None:
        super().start()
        self.weight = self.linear_text(self.prompts())
        classes, dim = self.weight.shape
        self.bias, self.unseen_scale = self.weight.new_zeros(classes), self.weight.new_ones(())
        self.seen, self.waiting = self.weight.new_zeros(0, dim), 0
        self.usual = self.bias.softmax(dim=0)
        self.recent = self.usual.repeat(WINDOW, 1)
        self.persistence = self.weight.new_zeros(())

    def adapt_and_classify(self, features: Tensor) -> Tensor:
        self.seen = torch.cat([self.seen, features])[-max(self.memory, len(features)) :]
        self.waiting += len(features)
        # The gaps double up to `interval`, so that a short stream gains too.
        if self.waiting >= min(max(len(self.seen) - self.waiting, FEWEST), self.interval):
            updates = self.updates
            self.adapt(self.seen[-self.waiting :])
            logits = self.fit()[-len(features) :]
            self.waiting, self.updates = 0, updates + 1
        else:
            logits = self.unseen_scale * self.classify(features)
        logits = logits.log_softmax(dim=-1)
        return self.follow_runs(logits) if self.local_prior else logits

    @torch.no_grad()
    def fit(self) -> Tensor:
        """Fit `weight` and `bias`. Returns `seen`'s logits, where no image votes for itself."""
        text, mean = self.linear_text(self.prompts()), self.seen.mean(dim=0)
        centred = self.seen - mean
        trust = len(centred) / (len(centred) + HALF_TRUST)
        balance, log_prior = self.judge_balance()
        offset = text @ mean
        if self.class_prior != 'none':
            offset = (1 - trust * balance) * offset
        prompted = centred @ text.T + offset
        anchor = prompted + trust * log_prior

        logits, weight = anchor, text
        if self.discriminant:
            whitener = statistics.whitener(centred, SHRINKAGE)
            white, strength = centred @ whitener.T, self.discriminant * trust * balance
            for _ in range(ROUNDS):
                directions, scores = statistics.class_directions(white, logits.softmax(dim=-1))
                logits = anchor + strength * scores
            weight = text + strength * directions @ whitener

        self.weight, self.bias = weight, offset + trust * log_prior - weight @ mean
        if self.calibrate:
            # The classifier is surer of the images that it was fitted to, as in a second pass.
            seen_scale = statistics.matching_scale(self.classify(self.seen), prompted)
            scale = statistics.matching_scale(logits, prompted)
            self.weight, self.bias = seen_scale * self.weight, seen_scale * self.bias
            logits, self.unseen_scale = scale * logits, scale / seen_scale

        probabilities = logits.softmax(dim=-1)
        self.usual = probabilities.mean(dim=0)
        persistence = PERSISTENCE_GAIN * trust * statistics.autocorrelation(probabilities)
        self.persistence = persistence.clamp(0, MOST_PERSISTENCE)
        return logits

    def judge_balance(self) -> tuple[Tensor, Tensor]:
        """How balanced the classes look, from 0 to 1, and their log prior.

        Bias shifts a class's logit. A class that is really frequent widens it as well.
        """
        if self.class_prior == 'balanced':
            return self.bias.new_ones(()), torch.zeros_like(self.bias)
        # Tuning on pseudo-labels widens the favoured classes too, so ask the untouched prompts.
        text = self.linear_text(self.prompts.untouched)
        logits, spread = self.seen @ text.T, statistics.relative_spread(self.seen, text)
        skew = (logits.softmax(dim=-1).mean(dim=0) @ spread / FULL_SKEW).clamp(0, 1) ** 2
        # A stream of one class widens nothing, but makes the predictions alike.
        sameness = (statistics.constant_share(logits) / MOST_BIAS).clamp(0, 1) ** 4
        power = SPREAD_POWER if self.class_prior == 'detect' else 0
        return (1 - skew) * (1 - sameness), power * skew * spread

    def follow_runs(self, logits: Tensor) -> Tensor:
        """Move each image's prior towards the mean prediction of the images just before it."""
        history = torch.cat([self.recent, logits.exp()])
        self.recent = history[-WINDOW:]
        lately = history[:-1].unfold(0, WINDOW, 1).mean(dim=-1)
        ratio = (lately + statistics.TINY) / (self.usual + statistics.TINY)
        return (logits + torch.log1p(self.persistence * (ratio - 1))).log_softmax(dim=-1)

    def linear_text(self, text: Tensor) -> Tensor:
        """The weights that give the prompts' mean logits."""
        return self.backbone.logit_scale * text.detach().mean(dim=0)

    def classify(self, features: Tensor) -> Tensor:
        """Without the local prior: these images need not follow the stream's latest."""
        return (features @ self.weight.T + self.bias).log_softmax(dim=-1)

    def classify_untouched(self, features: Tensor) -> Tensor:
        return (features @ self.linear_text(self.prompts.untouched).T).log_softmax(dim=-1)

    def classifier(self) -> Classifier:
        return Classifier(self.weight[None], torch.zeros_like(self.weight), self.bias)

    def idle_advice(self) -> str:
        return f'too few images came to adapt on. Give at least {FEWEST}.'
