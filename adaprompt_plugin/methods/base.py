"""The base of every method. It holds the plumbing, so that a subclass reads like its paper."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backbones import Backbone
from ..buffers import Buffer, Held
from ..errors import require_count
from ..files import PathLike
from ..functional import mean_text
from ..phrases import Classes, Phrases, described, phrases_of, warn_of_classes
from ..prompts import PromptEnsemble
from ..registry import MODELS, build
from ..stages.chain import StageChain
from . import state as states
from . import teaching
from .classifier import Classifier
from .guard import checked_inputs, explain_memory, guarded, require_classes
from .model import Cfg, StreamModel
from .tuning import TunedParameters


class Method(StreamModel):
    """Zero-shot classification, with places for a subclass to adapt it.

    A subclass makes its state in `start`, names it in `remembered`, and writes `adapt` and
    `classify`. These get finite, unit-length float32 features (batch, dim), and never a label.

    Args:
        stages: They correct the method's logits, in this order.
        memory, interval: How many images the stages see, and how many come between two fits.
    """

    #: The attributes that `start` makes. They are saved and restored: tensors, generators, plain
    #: values, or objects with `state_dict` and `load_state_dict`.
    remembered: tuple[str, ...] = ()
    #: Options that change what a saved state predicts. It is refused with other values.
    saved_options: tuple[str, ...] = ()
    #: Above 1, the loader makes views, and features come as (batch, views, dim).
    views = 1
    augmix = False
    #: If set, `adapt_and_classify` and `classify` go through `stage_chain` themselves.
    calls_its_stages = False
    #: If set, `reset` leaves the tuned parameters as they are.
    reset_keeps_parameters = False
    #: If set, `fit` takes a set as a whole, and `adaprompt predict` gives it the whole folder.
    fits_at_once = False
    #: If set, the method uses the length of the raw features on purpose.
    reads_feature_length = False
    #: The oldest format of adapted state that can hold what the method remembers.
    state_format = 1

    @torch.inference_mode(False)
    def __init__(
        self,
        backbone: Cfg | Backbone,
        prompts: Cfg | None = None,
        data_preprocessor: Cfg | None = None,
        stages: Sequence[Cfg] | None = None,
        memory: int | None = None,
        interval: int | None = None,
    ) -> None:
        ensemble = build(MODELS, {'type': PromptEnsemble, **(prompts or {})})
        chain = StageChain.if_any(stages, memory=memory, interval=interval)
        super().__init__(backbone, data_preprocessor)
        self.prompts: PromptEnsemble = ensemble
        self.prompts.attach(self.backbone.text)
        self.stage_chain = chain
        self.listed_stages = list(chain.named_stages()) if chain else []
        self.classes: Sequence[str] = ()
        self.class_phrases: Phrases = {}
        self.worded_classes: Classes = ()  # As given, with the words that a file gave them.
        self.config_settings: Cfg | None = None  # If they are known. Saved state has them.
        self.updates = 0
        self.value_ranges: dict[str, Any] = {}  # With which its deep images have been read.
        self._tuned = TunedParameters(self)
        self.loaded_state: dict[str, Any] | None = None

    # What a subclass writes.

    def start(self) -> None:
        """Make the state of a method that has seen nothing."""

    def adapt(self, features: Tensor) -> None:
        """Learn from a batch."""

    def classify(self, features: Tensor) -> Tensor:
        """Logits from what has been learnt so far, which stays unchanged."""
        return (self.zero_shot if self.tunes_image_tower else self.classify_untouched)(features)

    def adapt_and_classify(self, features: Tensor) -> Tensor:
        self.adapt(features)
        with torch.no_grad():
            return self.classify(features)

    def classify_untouched(self, features: Tensor) -> Tensor:
        """Logits of the untouched prompts and tower: the method's own starting point."""
        if not self.tunes_image_tower:
            return self.zero_shot(features)
        with self._tuned.untouched():
            return self.zero_shot(features)

    def refit_stages(self) -> Tensor:
        """Fit the stages to the images in memory and the taught ones, and give their logits."""
        assert self.stage_chain
        return self.stage_chain.refit(self.classify)

    def own_classifier(self) -> Classifier | None:
        """`classify` as a few tensors, if it has that form."""
        return None

    @property
    def cumulative(self) -> bool:
        """Whether what is learnt from one image carries on to the next."""
        return bool(self.remembered or self.stage_chain)

    @property
    def keeps_what_it_learns(self) -> bool:
        """If not, what it learns is in the logits of one batch alone, and not in `classify`."""
        return bool(self.remembered) or type(self).adapt_and_classify is Method.adapt_and_classify

    def upgrade_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """A state that an earlier release saved, as this one keeps it."""
        return state

    def idle_advice(self) -> str | None:
        """What to tell a user whose stream brought no update, if one was to be expected."""
        return None

    def harm_advice(self, labels: np.ndarray) -> str | None:
        """What to tell a user if a stream with these zero-shot labels is one that it may harm."""
        return None

    def findings(self) -> dict[str, Any]:
        """What the method has found out about the images, as plain values for a report."""
        return {}

    def held_samples(self) -> Held | None:
        """The samples that it keeps, with their pseudo-labels. By default, those of its buffer."""
        remembered = (getattr(self, name) for name in self.remembered)
        return next((part.held_samples() for part in remembered if isinstance(part, Buffer)), None)

    # What a subclass calls.

    def similarity(self, features: Tensor, text: Tensor) -> Tensor:
        """Each prompt's logits: (prompts, batch, classes)."""
        return self.backbone.logit_scale * features @ text.mT

    def mean_text_logits(self, features: Tensor, text: Tensor) -> Tensor:
        """Logits of the usual template ensemble, which averages the text features."""
        return self.similarity(features, mean_text(text))

    def zero_shot(self, inputs: Tensor) -> Tensor:
        """Logits of the untouched prompts, with the image tower as it is now."""
        return self.mean_text_logits(self.plain_view(inputs), self.prompts.untouched)

    def text_logits(self, features: Tensor) -> Tensor:
        """Logits of the method's best texts, with nothing else learnt from the images."""
        return self.zero_shot(features)

    def plain_view(self, inputs: Tensor) -> Tensor:
        """One unit feature for each image, of pixels or of the features of its views."""
        if inputs.ndim == 4:
            return self.backbone.features(inputs)
        return inputs[:, 0] if inputs.ndim == 3 else inputs

    def unfreeze(self, parameters: Iterable[nn.Parameter]) -> None:
        """Declare, in `__init__`, what the method tunes. Resets and saved state then cover it."""
        for parameter in parameters:
            parameter.requires_grad_(True)
        self._tuned = TunedParameters(self)

    def tuned_parameters(self) -> dict[str, nn.Parameter]:
        return self._tuned.named

    def build_optimizer(self, cfg: Cfg) -> torch.optim.Optimizer:
        return self._tuned.build_optimizer(cfg)

    def descend(self, loss: Tensor | None, optimizer: torch.optim.Optimizer) -> None:
        """Take one step down `loss` and any gradient gathered before, unless that is not finite."""
        self.updates += self._tuned.descend(loss, optimizer)

    def rewind_parameters(self) -> None:
        """Put the tuned parameters back to the checkpoint's, or else to their first values."""
        checkpoint = self.loaded_state
        self._tuned.assign(checkpoint['parameters'] if checkpoint else self._tuned.first_values)

    # What a user calls.

    @torch.inference_mode(False)
    def set_classes(self, classes: Classes) -> None:
        """Choose the class names, or a dict of each one's phrases, and start afresh."""
        with explain_memory(self):
            with self._tuned.untouched():
                self.prompts.set_classes(classes)
            self.classes = tuple(map(str, classes))  # NumPy's strings could not be saved.
            self.class_phrases = phrases_of(classes)
            self.worded_classes = described(list(classes), self.class_phrases)
            warn_of_classes(classes)
            self.loaded_state = None
            self.restart()

    def step(self, features: Tensor) -> Tensor:
        """Adapt on a batch, and return its logits. Their softmax is the prediction.

        Raises ValueError, before anything changes, if a value is not finite.
        """
        return guarded(self, self._step, features, learn=True)

    def fit(self, features: Tensor, batch_size: int = 64, seed: int = 0) -> Tensor:
        """Adapt on a whole set, and return its logits: a seeded shuffle, then a second pass."""
        features = torch.as_tensor(features)
        order = torch.randperm(len(features), generator=torch.Generator().manual_seed(seed))
        logits = torch.cat([self.step(features[rows]) for rows in order.split(batch_size)])
        if not self.cumulative:  # A second pass would go without what was learnt for each image.
            return logits[order.argsort()]
        return torch.cat([self.predict(batch) for batch in features.split(batch_size)])

    def teach(
        self, features: Tensor, labels: Sequence[int] | Tensor, fingerprints: Sequence[str] = ()
    ) -> None:
        """Learn from a user's class numbers, until `reset`. These features keep their labels.

        With `fingerprints`, the labels belong to those pictures, and the caller applies them.
        """
        guarded(self, partial(teaching.teach, self, labels, fingerprints), features, learn=False)

    def suggest(self, features: Tensor, count: int, fingerprints: Sequence[str] = ()) -> Tensor:
        """The rows that are most worth a label, the best first. It changes nothing."""
        require_count('count', count, least=0)
        if not len(features):
            return torch.empty(0, dtype=torch.long)
        suggest = partial(self._suggest, count, fingerprints or [''] * len(features))
        return guarded(self, suggest, features, learn=False).cpu()

    def taught_labels(self, features: Tensor, fingerprints: Sequence[str]) -> Tensor:
        """The class that each of these images was taught, or -1."""
        lessons = self.stage_chain and self.stage_chain.lessons
        if not (lessons and len(lessons.labels)):
            return torch.full((len(features),), -1)
        return lessons.labels_of(checked_inputs(self, features), fingerprints).cpu()

    def predict(self, features: Tensor) -> Tensor:
        """Logits without adapting."""
        return guarded(self, self._predict, features, learn=False)

    def predict_untouched(self, features: Tensor) -> Tensor:
        """Logits as they were before any adapting."""
        return guarded(self, self.classify_untouched, features, learn=False)

    @torch.no_grad()
    def classifier(self) -> Classifier | None:
        """`predict` as a few tensors, if it has that form."""
        own = self.own_classifier()
        return own.followed_by(self.stage_chain) if own and self.stage_chain else own

    def reset(self) -> None:
        """Forget the stream so far, as at the boundary between two domains."""
        self.restart(keep_parameters=self.reset_keeps_parameters)

    @torch.inference_mode(False)
    def restart(self, keep_parameters: bool = False) -> None:
        """Go back to the loaded state, or else to having seen nothing."""
        require_classes(self)
        if not keep_parameters:
            self.rewind_parameters()
        self.updates, self.value_ranges = 0, {}
        self.start()
        if self.stage_chain:
            self.stage_chain.start(self.backbone.logit_scale * self.prompts.untouched.mean(dim=0))
        if self.loaded_state:
            states.recall_state(self, self.loaded_state)

    def save_state(self, path: PathLike) -> None:
        states.write_state(path, self)

    def load_state(self, path: PathLike) -> None:
        """Go on from a saved state, which may lack some of the classes. Resets return to it."""
        states.load_state(path, self)

    def get_state(self) -> dict[str, Any]:
        return states.state_of(self)

    @torch.inference_mode(False)
    def set_state(self, state: dict[str, Any]) -> None:
        self._tuned.assign(state['parameters'])
        states.recall_state(self, state)
        self.updates = state['updates']

    def _suggest(self, count: int, fingerprints: Sequence[str], inputs: Tensor) -> Tensor:
        state, features = self.get_state(), self.plain_view(inputs)
        logits = self.fit(inputs) if self.fits_at_once else self._predict(inputs)
        text_logits = self.text_logits(features)
        self.set_state(state)
        known = self.taught_labels(inputs, fingerprints).to(features.device) >= 0
        return teaching.most_worth_a_label(features, text_logits, logits, known, count)

    def _fits_sparingly(self) -> bool:
        return self.backbone.fast

    def _step(self, inputs: Tensor) -> Tensor:
        if self.stage_chain:
            self.stage_chain.sparing = self._fits_sparingly()
        if not (chain := self.stage_chain) or self.calls_its_stages:
            return self.adapt_and_classify(inputs)
        with torch.no_grad():
            chain.add(self.plain_view(inputs))
        updates = self.updates + chain.due  # A fit counts, unless the method has updated too.
        logits = self.adapt_and_classify(inputs).detach()
        self.updates = max(self.updates, updates)
        rescorable = self.keeps_what_it_learns and inputs.ndim == 2
        return chain.step(logits, self.classify if rescorable else None)

    def _predict(self, inputs: Tensor) -> Tensor:
        if not (chain := self.stage_chain) or self.calls_its_stages:
            return self.classify(inputs)
        return chain.classify(self.plain_view(inputs), self.classify(inputs))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> 'Method':
        """Take the method's state along to another device."""
        device = self.prompts.context.device  # A shared backbone may have moved already.
        state = self.get_state() if self.classes else None
        super()._apply(fn, recurse)
        self._tuned.named = {name: self.get_parameter(name) for name in self._tuned.named}
        if state and self.backbone.device != device:
            with self._tuned.untouched():
                self.prompts.set_classes(self.worded_classes)
            self.restart()
            self.set_state(state)
        return self
