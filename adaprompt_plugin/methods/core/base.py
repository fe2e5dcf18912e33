"""The base of every method, which lets a subclass read like its paper.

Its collaborators do the rest: `State` saves and restores it, `Teacher` gives it labels, `suggest`
chooses images to label, and `Classifier.of` exports it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...backbones import Backbone
from ...buffers import Buffer, Held
from ...classes.phrases import Classes, described, phrases_of, warn_of_classes
from ...ops.formulas import mean_text
from ...prompts.ensemble import PromptEnsemble
from ...registry import MODELS, build
from ...stages.chain import StageChain
from ...utils.files import PathLike
from .classifier import Classifier
from .fitting import FolderFit
from .guard import explain_memory, guarded
from .model import Cfg, StreamModel
from .state import Provenance, State
from .suggesting import suggest
from .teaching import Teacher
from .tuning import TunedParameters


class Method(StreamModel):
    """Zero-shot classification, with methods that a subclass overrides to adapt it.

    A subclass makes its state in `start`, names it in `remembered`, and writes `adapt` and
    `classify`. These get finite, unit-length float32 features (batch, dim), and never a label.

    Args:
        stages: The stages that correct the method's logits, in this order.
        memory, interval: How many images the stages see, and how many come between two fits.
    """

    #: The attributes that `start` makes. They are saved and restored: tensors, generators, plain
    #: values, or objects with `state_dict` and `load_state_dict`.
    remembered: tuple[str, ...] = ()
    #: Options that change what a saved state predicts. A state with other values is refused.
    saved_options: tuple[str, ...] = ()
    #: If set, `reset` leaves the tuned parameters as they are.
    reset_keeps_parameters = False
    #: If set, `fit` takes a set as a whole, and `adaprompt predict` gives it the whole folder.
    fits_at_once = False
    #: If set, the method uses the length of the raw features on purpose.
    reads_feature_length = False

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
        self.worded_classes: Classes = ()  # The classes with their phrases or prompt words.
        self.classes: Sequence[str] = ()
        self.updates = 0
        self.tuned_parameters = TunedParameters(self)
        self.provenance = Provenance()

    # What a subclass writes.

    def start(self) -> None:
        """Make the state of a method that has seen nothing."""

    def adapt(self, features: Tensor) -> None:
        """Learn from a batch."""

    def classify(self, features: Tensor) -> Tensor:
        """Return logits from what has been learnt so far, without changing any state."""
        return (self.zero_shot if self.tunes_image_tower else self.classify_untouched)(features)

    def adapt_and_classify(self, features: Tensor) -> Tensor:
        self.adapt(features)
        with torch.no_grad():
            return self.classify(features)

    def classify_untouched(self, features: Tensor) -> Tensor:
        """Logits of the untouched prompts and tower: the method's own starting point."""
        if not self.tunes_image_tower:
            return self.zero_shot(features)
        with self.tuned_parameters.untouched():
            return self.zero_shot(features)

    def refit_stages(self) -> Tensor:
        """Fit the stages to the images in memory and the taught ones. Return their logits."""
        assert self.stage_chain
        return self.stage_chain.refit(self.classify)

    def own_classifier(self) -> Classifier | None:
        """`classify` as an exportable `Classifier`, or None if it does not have that form."""
        return None

    @property
    def cumulative(self) -> bool:
        """Whether what is learnt from one image carries on to the next."""
        return bool(self.remembered or self.stage_chain)

    @property
    def can_rescore(self) -> bool:
        """Whether `classify` can give the present logits of earlier images from their features."""
        # A method that overrides `adapt_and_classify` and remembers nothing has no lasting state.
        lasting = self.remembered or type(self).adapt_and_classify is Method.adapt_and_classify
        return bool(lasting) and self.views == 1 and not self.tunes_image_tower

    def folder_fit(self, batch_size: int, seed: int) -> FolderFit:
        """An object that does the work of `fit` on images that are read one batch at a time."""
        return FolderFit(lambda inputs: self.fit(inputs, batch_size, seed))

    def idle_advice(self) -> str | None:
        """Advice for a user whose stream caused no update, or None if that is normal."""
        return None

    def harm_advice(self, labels: np.ndarray) -> str | None:
        """Advice if the method may harm a stream with these zero-shot labels, or else None."""
        return None

    def findings(self) -> dict[str, Any]:
        """What the method has found out about the images, as plain values for a report."""
        return {}

    def held_samples(self) -> Held | None:
        """The samples that the method keeps, with their pseudo-labels. By default, its buffer's."""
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
        """One unit feature per image: encode pixels, or take the unaugmented view's feature."""
        if inputs.ndim == 4:
            return self.backbone.features(inputs)
        return inputs[:, 0] if inputs.ndim == 3 else inputs

    def unfreeze(self, parameters: Iterable[nn.Parameter]) -> None:
        """Declare, in `__init__`, what the method tunes. Resets and saved state then cover it."""
        for parameter in parameters:
            parameter.requires_grad_(True)
        self.tuned_parameters = TunedParameters(self)

    def build_optimizer(self, cfg: Cfg) -> torch.optim.Optimizer:
        return self.tuned_parameters.build_optimizer(cfg)

    def descend(self, loss: Tensor | None, optimizer: torch.optim.Optimizer) -> None:
        """Take one step on `loss` plus any accumulated gradient. Skip it if that is not finite."""
        self.updates += self.tuned_parameters.descend(loss, optimizer)

    # What a user calls.

    @torch.inference_mode(False)
    def set_classes(self, classes: Classes) -> None:
        """Choose the class names, or a dict of each one's phrases, and start afresh."""
        with explain_memory(self):
            with self.tuned_parameters.untouched():
                self.prompts.set_classes(classes)
            self.classes = tuple(map(str, classes))  # NumPy's strings could not be saved.
            self.worded_classes = described(list(classes), phrases_of(classes))
            warn_of_classes(classes)
            State(self).unload()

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

    def teach(self, features: Tensor, labels: Sequence[int] | Tensor) -> None:
        """Learn from a user's class numbers, until `reset`. These features keep their labels."""
        Teacher(self).teach(features, labels)

    def suggest(self, features: Tensor, count: int) -> Tensor:
        """The rows that are most worth labelling, best first. The model does not change."""
        return suggest(self, features, count)

    def predict(self, features: Tensor) -> Tensor:
        """Logits without adapting."""
        return guarded(self, self._predict, features, learn=False)

    def predict_untouched(self, features: Tensor) -> Tensor:
        """Logits as they were before any adapting."""
        return guarded(self, self.classify_untouched, features, learn=False)

    def reset(self) -> None:
        """Forget the stream so far, as at the boundary between two domains."""
        State(self).restart(keep_parameters=self.reset_keeps_parameters)

    def save_state(self, path: PathLike) -> None:
        State(self).save(path)

    def load_state(self, path: PathLike) -> None:
        """Load a saved state, which may lack some of the classes. `reset` then returns to it."""
        State(self).load(path)

    def _step(self, inputs: Tensor) -> Tensor:
        if not (chain := self.stage_chain):
            return self.adapt_and_classify(inputs)
        chain.fit_rarely = self._fits_rarely()
        with torch.no_grad():
            chain.add(self.plain_view(inputs))
        updates = self.updates + chain.due  # A fit counts, unless the method has updated too.
        logits = self.adapt_and_classify(inputs).detach()
        self.updates = max(self.updates, updates)
        return chain.step(logits, self._rescorer())

    def _predict(self, inputs: Tensor) -> Tensor:
        if not (chain := self.stage_chain):
            return self.classify(inputs)
        return chain.classify(self.plain_view(inputs), self.classify(inputs))

    def _rescorer(self) -> Callable[[Tensor], Tensor] | None:
        return self.classify if self.can_rescore else None

    def _fits_rarely(self) -> bool:
        return self.backbone.fast

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> 'Method':
        """Take the method's state along to another device."""
        with State(self).moving():
            super()._apply(fn, recurse)
        return self
