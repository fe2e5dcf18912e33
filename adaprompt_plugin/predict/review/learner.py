"""The model's side of a review: it learns from the answers, and suggests the next questions."""

import copy
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ...classes.phrases import Classes, described, phrases_of, wordings
from ...methods import Method
from ...methods.core.guard import in_float32
from ...methods.core.teaching import Teacher
from ...prompts.distinct_texts import require_distinct, require_fit
from ..parts import Parts
from .answers import Pictures, Sheet
from .groundwork import Groundwork


class Fit:
    """What a model makes of a folder, with a row for each picture.

    Args:
        suggestions: The rows that are most worth an answer, the best first.
    """

    def __init__(
        self, classes: Sequence[str], probabilities: np.ndarray, suggestions: Sequence[int] = ()
    ) -> None:
        self.classes, self.probabilities, self.suggestions = classes, probabilities, suggestions
        self.guesses = np.array(classes, object)[probabilities.argmax(axis=1)]
        self.doubts = 1 - probabilities.max(axis=1).astype(float)
        self.by_doubt = (-self.doubts).argsort(kind='stable')

    def of_class(self, name: str) -> np.ndarray:
        if name not in self.classes:
            return np.zeros(len(self.probabilities))
        return self.probabilities[:, self.classes.index(name)]

    def of_labels(self, labels: np.ndarray) -> np.ndarray:
        """The probability of each picture's label."""
        chances, others = 1 - self.doubts, np.flatnonzero(labels != self.guesses)
        numbers = {name: number for number, name in enumerate(self.classes)}
        columns = np.array([numbers.get(name, -1) for name in labels[others]], int)
        chances[others] = self.probabilities[others, columns] * (columns >= 0)
        return chances


class Learner(Protocol):
    classes: Sequence[str]  # Those that the review starts with.

    def check(self, classes: Sequence[str]) -> None:
        """Refuse classes that `fit` could not take."""

    def glance(self) -> Fit:
        """A first guess that takes next to no time."""

    def fit(self, classes: Sequence[str], sheet: Sheet, suggestions: int) -> Fit: ...

    def taught_model(self, classes: Sequence[str], sheet: Sheet) -> Method: ...


class MethodLearner:
    """Teaches a copy of `model`. Each fit starts afresh, so an undone answer leaves no trace.

    Args:
        features: One for each of the `pictures`.
        clips: The rows of each video's frames.
    """

    def __init__(
        self, model: Method, features: Tensor, pictures: Pictures, clips: Sequence[np.ndarray] = ()
    ) -> None:
        Teacher(model).require_teachable()
        self.classes, self._features, self._pictures = model.classes, features, pictures
        self._original, self._clips, self._lock = _copied(model), clips, threading.Lock()
        self._groundwork: Groundwork | None = None

    def check(self, classes: Sequence[str]) -> None:
        prompts, worded = self._original.prompts, self._worded(classes)
        if prompts.file:
            prompts.file.texts(prompts.tower, worded)
            return
        by_class = wordings(worded)
        require_fit(prompts.tower, prompts.templates, [word for own in by_class for word in own])
        require_distinct(prompts.tower, list(worded), by_class)

    def glance(self) -> Fit:
        return Fit(self.classes, _probabilities(self._original.predict_untouched(self._features)))

    def fit(self, classes: Sequence[str], sheet: Sheet, suggestions: int) -> Fit:
        with self._lock, in_float32(self._original):
            groundwork = self._groundwork_for(classes)
            groundwork.forget_answers()
            self._add_answers(groundwork.model, sheet)
            logits = groundwork.taught_logits()
            chosen = groundwork.suggest(logits, sheet, suggestions) if suggestions else []
            return Fit(classes, _probabilities(logits), chosen)

    def taught_model(self, classes: Sequence[str], sheet: Sheet) -> Method:
        with self._lock:
            self._add_answers(model := self._model_for(classes), sheet)
            rows, fingerprints = np.arange(len(self._features)), self._pictures.fingerprints
            read = self._features.__getitem__
            *_, last = Parts(model, rows, read, fingerprints.__getitem__, self._clips)
            model.fit(read(last))
            return model

    def _groundwork_for(self, classes: Sequence[str]) -> Groundwork:
        if not self._groundwork or tuple(classes) != self._groundwork.model.classes:
            self._groundwork = None  # This frees its memory for the next.
            model, fingerprints = self._model_for(classes), self._pictures.fingerprints
            self._groundwork = Groundwork(model, self._features, fingerprints, self._clips)
        return self._groundwork

    def _add_answers(self, model: Method, sheet: Sheet) -> None:
        if named := sheet.named:
            rows, numbers = sorted(named), {name: at for at, name in enumerate(model.classes)}
            labels = [numbers[named[row]] for row in rows]
            Teacher(model).add(self._features[rows], labels, self._fingerprints(rows))

    def _model_for(self, classes: Sequence[str]) -> Method:
        original, model = self._original, _copied(self._original)
        if tuple(classes) == tuple(original.classes):
            return model
        model.set_classes(self._worded(classes))
        model.provenance.value_ranges = dict(original.provenance.value_ranges)
        if Teacher(original).has_taught:  # Loading a state carries its labels over to more classes.
            with tempfile.TemporaryDirectory() as folder:
                original.save_state(Path(folder, 'earlier labels'))
                model.load_state(Path(folder, 'earlier labels'))
        return model

    def _worded(self, classes: Sequence[str]) -> Classes:
        given = self._original.worded_classes
        return described([*given, *classes[len(given) :]], phrases_of(given))

    def _fingerprints(self, rows: Sequence[int] | np.ndarray) -> list[str]:
        return [self._pictures.fingerprints[row] for row in rows]


def _copied(model: Method) -> Method:
    """A method that can be taught leaves its backbone as it is, so the copy shares that."""
    backbone = model.backbone
    shared: Mapping[int, object] = {
        id(part): part for part in (*backbone.modules(), *backbone.parameters(), backbone.text)
    }
    with torch.inference_mode(False):
        return copy.deepcopy(model, dict(shared))


def _probabilities(logits: Tensor) -> np.ndarray:
    return logits.float().softmax(dim=-1).cpu().numpy()
