"""A method's stages, with the latest images of the stream and the schedule of their fits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.neighbours import copies_among
from ..registry import STAGES, build
from ..utils.errors import UserError, require_count
from ..utils.remembering import recall, remember
from .base import Pool, Stage
from .doubt import Doubt
from .taught_labels import TaughtLabels

FEWEST = 8  # The number of images between two fits at the start of a stream.
RENEWED = 16  # With `fit_rarely`, a fit waits until one in this many images in memory is new.


class StageChain:
    """Keeps `memory` images, and fits the stages to them after every `interval` new ones."""

    remembered = ('features', 'logits', 'waiting')

    def __init__(self, stages: Sequence[Any], memory: int = 4096, interval: int = 64) -> None:
        require_count('interval', interval, FEWEST)
        require_count('memory', memory, 2 * interval)
        if not isinstance(stages, list | tuple):
            raise UserError(f'stages is written [dict(type=..., ...), ...], not {stages!r}.')
        self.stages: list[Stage] = [build(STAGES, stage) for stage in stages]
        self.listed = list(self.named_stages())  # A method may add stages of its own later.
        self.memory, self.interval, self.fit_rarely = memory, interval, False

    @classmethod
    def if_any(cls, stages: Sequence[Any] | None, **options: int | None) -> 'StageChain | None':
        given = {name: value for name, value in options.items() if value is not None}
        if given and stages is None:
            raise UserError(f'{min(given)} is an option of the stages. List some, or leave it out.')
        return cls(stages or [], **given) if stages or given else None

    def named_stages(self) -> dict[str, Stage]:
        """The stages by class name. A repeated class gets a prime, as in "Calibration'"."""
        named: dict[str, Stage] = {}
        for stage in self.stages:
            name = type(stage).__name__
            named[name + "'" * sum(key.rstrip("'") == name for key in named)] = stage
        return named

    @property
    def taught(self) -> TaughtLabels | None:
        return next((stage for stage in self.stages if isinstance(stage, TaughtLabels)), None)

    @property
    def taught_features(self) -> Tensor:
        return self.taught.features[self.taught.used] if self.taught else self.text[:0]

    def start(self, text: Tensor) -> None:
        self.text = text
        self.features, self.logits = text[:0], text.new_zeros(0, len(text))
        self.waiting = 0  # Images since the last fit.
        for stage in self.stages:
            stage.start(text)

    def add(self, features: Tensor) -> None:
        self.features = torch.cat([self.features, features])[-max(self.memory, len(features)) :]
        self.waiting += len(features)

    @property
    def gap(self) -> int:
        """The images between two fits. It starts small and doubles, so short streams adapt too."""
        longest = max(self.interval, self.fit_rarely * len(self.features) // RENEWED)
        return min(max(len(self.features) - self.waiting, FEWEST), longest)

    @property
    def due(self) -> bool:
        return self.waiting >= self.gap

    @torch.no_grad()
    def step(self, logits: Tensor, rescore: Callable[[Tensor], Tensor] | None) -> Tensor:
        """Correct the method's `logits` of the batch that was just added.

        `rescore` recomputes the method's logits for older images. If it is None, we keep their
        original logits.
        """
        if rescore is None:
            self.logits = torch.cat([self.logits, logits])[-len(self.features) :]
        if fitted := self.due:
            pooled = self.refit(rescore) if rescore else self.fit(self.features, self.logits)
            logits, self.waiting = pooled[-len(logits) :], 0
        else:
            for stage in self.stages:
                logits = stage.classify_next(self.features[-len(logits) :], logits)
            logits = logits.log_softmax(dim=-1)
        for stage in self.stages:
            logits = stage.follow(logits, fitted)
        return self.overrule(self.features[-len(logits) :], logits.log_softmax(dim=-1))

    def refit(self, rescore: Callable[[Tensor], Tensor]) -> Tensor:
        """Fit the stages to the images in memory, preceded by any other taught images."""
        taught = self.taught_features
        features = torch.cat([taught[copies_among(taught, self.features) < 0], self.features])
        if self.taught and not len(self.features):
            # The taught images alone are no sample of a folder. But without `Doubt`, a model that
            # is sure and wrong would take any labels for a choice of its mistakes.
            stages = [stage for stage in self.stages if isinstance(stage, Doubt | TaughtLabels)]
            return self.fit(features, rescore(features), stages)
        return self.fit(features, rescore(features))

    def fit(self, features: Tensor, logits: Tensor, only: Sequence[Stage] = ()) -> Tensor:
        pool = Pool(features, self.text, logits, logits, logits)
        for stage in only or self.stages:
            stage.fit(pool)
            pool.fitted.append(stage)
        return pool.logits

    def fit_whole(self, features: Tensor, logits: Tensor) -> Tensor:
        """Fit a set of any size. Its last images replace those in memory."""
        self.features, self.waiting = features[-self.memory :].clone(), 0
        return self.fit(features, logits).log_softmax(dim=-1)

    def classify(self, features: Tensor, logits: Tensor) -> Tensor:
        for stage in self.stages:
            logits = stage.classify(features, logits)
        return self.overrule(features, logits.log_softmax(dim=-1))

    def overrule(self, features: Tensor, logits: Tensor) -> Tensor:
        return self.taught.overrule(features, logits) if self.taught else logits

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor] | None:
        linear: tuple[Tensor, Tensor] | None = weight, bias
        for stage in self.stages:
            linear = linear and stage.fold(*linear)
        return linear

    def state_dict(self) -> dict[str, Any]:
        stages = {name: remember(stage) for name, stage in self.named_stages().items()}
        return dict(remember(self), stages=stages)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        recall(self, state)
        for name, stage in self.named_stages().items():
            recall(stage, state['stages'].get(name, {}))
