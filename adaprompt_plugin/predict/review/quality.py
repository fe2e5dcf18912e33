"""What a review says about its labels: all together, by class and one by one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .answers import Answer, Sheet
from .audit import Evidence
from .learner import Fit


class Item(NamedTuple):
    path: str
    label: str | None
    source: str  # 'checked' or 'model'.
    confidence: float
    answered: bool
    answer: Answer
    guesses: list[tuple[str, float]]  # The model's likeliest classes.


class Progress(NamedTuple):
    """Shares are in percent. Only `bound` is a promise."""

    images: int
    answered: int  # Copies of a picture count once here, and not elsewhere.
    checked: int
    cannot_tell: int
    bound: float
    estimate: float
    target: float | None
    done: bool
    reached: bool
    reachable: bool  # False once too many images could not be judged.
    remaining: int | None  # About so many answers are still needed for the target.
    measuring: bool  # Whether the labels are frozen, and the questions random.
    commonest: str
    commonest_share: float
    no_better_than_commonest: bool  # Whether giving every image that class would do as well.


class Interval(NamedTuple):
    """In percent. The estimate is the model's, and the ends rest on the answers alone."""

    estimate: float
    low: float
    high: float


class ClassQuality(NamedTuple):
    name: str
    labelled: int
    checked: int
    precision: Interval | None
    recall: Interval | None


class ClassBounds(NamedTuple):
    """The low ends of a class's intervals, which need no model."""

    name: str
    labelled: int
    checked: int
    precision_low: float | None
    recall_low: float | None


class Quality:
    """The labels `guesses`, of which each is right with the probability in `chances`."""

    def __init__(self, sheet: Sheet, fit: Fit, guesses: np.ndarray, chances: np.ndarray) -> None:
        self.sheet, self.fit, self.guesses, self.chances = sheet, fit, guesses, chances
        self._open = sheet.pictures.copies * sheet.unanswered
        self._files = len(sheet.pictures.of_file)

    def accuracy(self) -> float:
        return float(
            100 * (self.sheet.files(self.sheet.checked) + self._open @ self.chances) / self._files
        )

    def sizes(self, classes: Sequence[str]) -> dict[str, float]:
        """How many files each class is expected to have."""
        expected = self._open.astype(np.float32) @ self.fit.probabilities
        sizes = dict.fromkeys(classes, 0.0) | dict(
            zip(self.fit.classes, expected.tolist(), strict=True)
        )
        for row, name in self.sheet.named.items():
            sizes[name] += int(self.sheet.pictures.copies[row])
        return sizes

    def commonest(self, classes: Sequence[str]) -> tuple[str, float]:
        name = max(classes, key=(sizes := self.sizes(classes)).__getitem__)
        return name, 100 * sizes[name] / self._files

    def by_class(self, classes: Sequence[str], evidence: Evidence | None) -> list[ClassQuality]:
        qualities, numbers = [], _numbered(self.guesses, classes)
        for number, bounds in enumerate(class_bounds(self.sheet, self.guesses, classes, evidence)):
            name, labelled, checked, least_precision, least_recall = bounds
            own = self._open * (numbers == number)
            hits = checked + own @ self.chances
            misses = (self._open - own) @ self.fit.of_class(name)
            precision = _interval(hits, labelled, least_precision)
            recall = _interval(hits, hits + misses, least_recall)
            qualities.append(ClassQuality(name, labelled, checked, precision, recall))
        return qualities


def class_bounds(
    sheet: Sheet, guesses: np.ndarray, classes: Sequence[str], evidence: Evidence | None
) -> list[ClassBounds]:
    """An unchecked file counts against a class, unless an audit vouches for it."""
    labels, bounds = _numbered(sheet.labels(guesses), classes), []
    covered = evidence.covered(guesses) if evidence else np.zeros(len(labels), int)
    for number, name in enumerate(classes):
        own = labels == number
        labelled, checked = sheet.files(own), sheet.files(own & sheet.checked)
        hits, misses = checked, sheet.files(~own & ~sheet.checked)
        if evidence:
            given = evidence.labels == name
            false = evidence.most_unfound(evidence.wrong & given)
            missed = evidence.most_unfound((evidence.answers == name) & ~given)
            hits += max(0, int(covered[own].sum()) - false)
            misses -= max(0, int(covered[~own].sum()) - missed)
        precision = 100 * hits / labelled if labelled else None
        recall = 100 * hits / (hits + misses) if hits + misses else None
        bounds.append(ClassBounds(name, labelled, checked, precision, recall))
    return bounds


def _numbered(labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers.get(label, -1) for label in labels])


def _interval(hits: float, among: float, low: float | None) -> Interval | None:
    if low is None or not among:
        return None
    return Interval(max(low, float(100 * hits / among)), low, 100.0)
