"""Where a review stands at one moment. Each figure is worked out when it is first needed."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...evaluation.metrics import no_better_than_commonest
from .answers import CANNOT_TELL, Pictures, Sheet
from .audit import Evidence, Placement, accuracy_bound
from .learner import Fit
from .naming import ClassNames
from .planning import Calibration
from .project import Project
from .quality import Item, Progress, Quality
from .strategy import Strategy

RECENT = 40  # So many of the last questions that taught also test the model's doubts.


class Standing:
    """A snapshot, which later answers and fits leave as it is.

    Args:
        given: The classes that the review began with.
        forecasts: The model's label and doubt for each question that taught, when it was answered.
    """

    def __init__(
        self,
        project: Project,
        pictures: Pictures,
        placement: Placement | None,
        fit: Fit,
        given: Sequence[str],
        target: float | None,
        forecasts: Mapping[int, tuple[str, float]],
    ) -> None:
        self.fit, self.target, self._forecasts = fit, target, list(forecasts.items())
        self.spending, self._frozen, self._doubts = project.spending, project.frozen, project.doubts
        # A review may resume with its classes spelt in another way.
        answers, names = project.history.answers, ClassNames(given)
        named = sorted(answer for answer in set(answers.values()) if isinstance(answer, str))
        spelt: Mapping[Any, str] = {name: names.kept(name) for name in named}
        self.sheet = Sheet(pictures, {key: spelt.get(old, old) for key, old in answers.items()})
        self.version, self.classes = project.version, names.names
        self.evidence = Evidence(placement, self.sheet) if placement else None

    @cached_property
    def measuring(self) -> bool:
        """Whether the labels are those of the latest audit."""
        evidence = self.evidence
        if not evidence or self.target is None or not evidence.audit.classes <= set(self.classes):
            return False
        if self._frozen:
            return True
        # An audit that was given up may yet prove enough, as for a lower target.
        return accuracy_bound(self.sheet, evidence.placement.labels, evidence) >= self.target

    @cached_property
    def guesses(self) -> np.ndarray:
        if self.evidence and self.measuring:
            return self.evidence.placement.frozen(self.fit.guesses)
        return self.fit.guesses

    @cached_property
    def bound(self) -> float:
        return accuracy_bound(self.sheet, self.guesses, self.evidence)

    @property
    def reached(self) -> bool:
        return self.target is not None and self.bound >= self.target

    @property
    def done(self) -> bool:
        return self.reached or not self.sheet.unanswered.any()

    @cached_property
    def calibration(self) -> Calibration:
        answers, pairs = self.sheet.by_row, self._forecasts
        recent = [(doubt, answers[row] != label) for row, (label, doubt) in pairs if row in answers]
        doubts, wrong = np.array(recent[-RECENT:]).reshape(-1, 2).T
        weights = np.ones(len(doubts))
        if evidence := self.evidence:
            seen = ~evidence.lost[: evidence.draws]
            doubts = np.append(doubts, self._doubts[: evidence.draws][seen])
            wrong = np.append(wrong, evidence.mistakes(evidence.wrong)[seen])
            # The more the model has learnt since an audit, the less that audit says about it.
            then = self.spending.answers + seen.sum()
            since = 0 if self.measuring else max(0, len(self.sheet.answers) - then)
            weights = np.append(weights, np.full(seen.sum(), 0.5 ** (since / (20 + then / 4))))
        return Calibration(doubts, wrong, weights)

    @cached_property
    def strategy(self) -> Strategy:
        assert self.target is not None
        parts = self.spending, self.sheet, self.fit, self.evidence, self._doubts, self.calibration
        return Strategy(*parts, self.target)

    @cached_property
    def confidences(self) -> np.ndarray:
        return self.fit.of_labels(self.guesses)

    @cached_property
    def quality(self) -> Quality:
        chances = 1 - self.calibration.applied(1 - self.confidences)
        return Quality(self.sheet, self.fit, self.guesses, chances)

    @cached_property
    def progress(self) -> Progress:
        sheet, target = self.sheet, self.target
        estimate = max(self.bound, self.quality.accuracy())
        commonest, share = self.quality.commonest(self.classes)
        return Progress(
            images=len(sheet.pictures.of_file),
            answered=len(sheet.by_row),
            checked=sheet.files(sheet.checked),
            cannot_tell=sheet.files(sheet.unsure),
            bound=self.bound,
            estimate=estimate,
            target=target,
            done=self.done,
            reached=self.reached,
            reachable=target is None or self.strategy.allowed >= 0,
            remaining=None if target is None else self._remaining(),
            measuring=self.measuring,
            commonest=commonest,
            commonest_share=share,
            no_better_than_commonest=no_better_than_commonest(
                self.bound if self.reached else estimate, share
            ),
        )

    def item(self, path: str, row: int, top: int = 0) -> Item:
        answered, answer = row in self.sheet.by_row, self.sheet.by_row.get(row)
        chances = self.fit.probabilities[row]
        best = (-chances).argsort(kind='stable')[:top] if top else ()
        guesses = [(self.fit.classes[number], float(chances[number])) for number in best]
        if answered and answer is not CANNOT_TELL:
            return Item(path, answer, 'checked', 1.0, answered, answer, guesses)
        confidence = float(self.confidences[row])
        return Item(path, self.guesses[row], 'model', confidence, answered, answer, guesses)

    def _remaining(self) -> int:
        if self.done:
            return 0
        answers = self.strategy.plan.answers
        if self.measuring and self.strategy.draws_left < 1.2 * answers + 5:
            answers = self.strategy.draws_left
        return max(1, math.ceil(answers))
