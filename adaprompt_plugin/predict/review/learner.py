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
from ...methods.core.guard import guarded
from ...methods.core.state import State
from ...methods.core.suggesting import most_worth_a_label
from ...methods.core.teaching import Teacher
from ...prompts.distinct_texts import require_distinct, require_fit
from .answers import Pictures, Sheet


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
    """

    def __init__(self, model: Method, features: Tensor, pictures: Pictures) -> None:
        Teacher(model).require_teachable()
        self.classes, self._features, self._pictures = model.classes, features, pictures
        self._original, self._model = _copied(model), _copied(model)
        self._start, self._lock = State(model).get(), threading.Lock()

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
        with self._lock:
            self._teach(classes, sheet)
            logits = self._model.fit(self._features)
            chosen = self._suggest(sheet, logits, suggestions) if suggestions else []
            return Fit(classes, _probabilities(logits), chosen)

    def taught_model(self, classes: Sequence[str], sheet: Sheet) -> Method:
        with self._lock:
            self._teach(classes, sheet)
            self._model.fit(self._features)
            return _copied(self._model)

    def _teach(self, classes: Sequence[str], sheet: Sheet) -> None:
        if tuple(classes) != tuple(self._model.classes):
            self._change_classes(classes)
        State(self._model).set(self._start)
        if named := sheet.named:
            rows, numbers = sorted(named), {name: at for at, name in enumerate(classes)}
            labels = [numbers[named[row]] for row in rows]
            Teacher(self._model).teach(self._features[rows], labels, self._fingerprints(rows))

    def _suggest(self, sheet: Sheet, logits: Tensor, count: int) -> list[int]:
        """As `suggest`, which would fit the model a second time."""
        # The taught pictures are never suggested, but they show where no more answers are needed.
        among = sheet.unanswered.copy()
        among[list(sheet.named)] = True
        if not sheet.unanswered.any():
            return []
        model, rows = self._model, np.flatnonzero(among)

        def choose(features: Tensor) -> Tensor:
            taught = Teacher(model).labels_of(features, self._fingerprints(rows))
            known = taught.to(features.device) >= 0
            text_logits = model.text_logits(features)
            return most_worth_a_label(features, text_logits, logits[rows], known, count)

        return rows[
            guarded(model, choose, self._features[rows], learn=False).cpu().numpy()
        ].tolist()

    def _change_classes(self, classes: Sequence[str]) -> None:
        original, model = self._original, _copied(self._original)
        model.set_classes(self._worded(classes))
        model.provenance.value_ranges = dict(original.provenance.value_ranges)
        if Teacher(original).has_taught:  # Loading a state carries its labels over to more classes.
            with tempfile.TemporaryDirectory() as folder:
                original.save_state(Path(folder, 'earlier labels'))
                model.load_state(Path(folder, 'earlier labels'))
        self._model, self._start = model, State(model).get()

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
