"""Keeps a review's model and audit up to date with its answers, without holding up questions."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from .answers import Pictures, Sheet
from .audit import Placement
from .learner import Learner
from .project import Project, audit_text
from .standing import Standing

ROUND = 10  # The model is fitted again, and an audit is reconsidered, after so many answers.
SPARE = 20  # Suggestions beyond those asked for. They last until the next fit is ready.


class Fitter:
    """`lock` guards the project and this object. No long computation holds it."""

    def __init__(
        self,
        learner: Learner,
        pictures: Pictures,
        project: Project,
        target: float | None,
        seed: int,
        background: bool,
    ) -> None:
        self.learner, self.pictures, self.project = learner, pictures, project
        self.target, self.seed, self.background = target, seed, background
        self.lock, self._fitting = threading.RLock(), threading.Lock()
        self.wanted = ROUND  # The most questions that were asked for at once.
        self._fit = learner.glance()
        self._learnt: Sheet | None = None  # The answers that `_fit` has seen.
        self._planned: int | None = None  # How many answers there were at the last planning.
        self._forecasts: dict[int, tuple[str, float]] = {}
        self._placement: Placement | None = None
        self._standing: Standing | None = None

    @contextmanager
    def now(self) -> Iterator[Standing]:
        """Hold the lock, and give the standing after all that is saved, by any process."""
        with self.lock:
            project = self.project
            project.catch_up()
            if project.audit and not (self._placement and self._placement.audit is project.audit):
                self._placement = Placement(project.audit, self.pictures)
            if not self._standing or self._standing.version != project.version:
                parts = self.pictures, self._placement, self._fit, self.learner.classes
                self._standing = Standing(project, *parts, self.target, self._forecasts)
            yield self._standing

    @contextmanager
    def changing(self) -> Iterator[Standing]:
        """As `now`, for recording events in the project."""
        with self.lock, self.project.changing(), self.now() as now:
            yield now

    @contextmanager
    def fresh(self, even_if_frozen: bool = False) -> Iterator[Standing]:
        """As `now`, but a review in the foreground first learns from every answer."""
        if not self.background:
            with self.now() as now:
                changed = not self._knows_classes(now) or self._unlearnt(now)
                stale = not self._learnt or (changed and (even_if_frozen or not now.measuring))
            if stale:
                self._learn()
        with self.now() as now:
            yield now

    def aim_at(self, target: float | None) -> None:
        with self.lock:
            self.target, self._standing, self._planned = target, None, None

    def note_question(self, now: Standing, row: int) -> None:
        """Keep what the model expected of a question that is being answered."""
        if self._learnt and not now.measuring:
            self._forecasts.setdefault(row, (now.fit.guesses[row], now.fit.doubts[row]))

    def is_due(self) -> bool:
        with self.now() as now:
            return self._fit_is_due(now) or self._plan_is_due(now)

    def refit(self) -> None:
        with self.now() as now:
            reconsiders = now.measuring and self._plan_is_due(now)
        if reconsiders:
            self._plan()
        with self.now() as now:
            learns, plans = self._fit_is_due(now), self._plan_is_due(now)
        if learns:
            self._learn()
        elif plans:
            self._plan()

    def _learn(self) -> None:
        with self._fitting:
            with self.now() as now:
                suggestions = 0 if now.measuring else self.wanted + SPARE
            fit = self.learner.fit(now.classes, now.sheet, suggestions)
            with self.lock:
                self._fit, self._learnt, self._standing = fit, now.sheet, None
        self._plan()

    def _plan(self) -> None:
        """Freeze the labels for an audit, or give up the present audit, if the time has come."""
        with self.now() as now:
            strategy = None if now.target is None or now.done else now.strategy
        # Answers may come meanwhile. To the audit they are answers out of turn, which do no harm.
        event = None
        if strategy and now.measuring:
            event = ('thaw', 'null') if strategy.gives_up() else None
        elif strategy and self._knows_classes(now) and (audit := strategy.new_audit(self.seed)):
            event = 'audit', audit_text(*audit)
        if event:
            with self.changing() as later:
                if later.spending == now.spending and not later.done:
                    self.project.record_text(*event)
        with self.now():
            self._planned = len(now.sheet.answers) if now.target == self.target else None

    def _fit_is_due(self, now: Standing) -> bool:
        if now.measuring and not self.background:
            return False  # The labels are frozen, and nothing else needs the model yet.
        if not (self._learnt and self._knows_classes(now)):
            return True
        # The first answers change the model most, and the last ones must not be left over.
        enough = 1 if now.done else np.clip(len(self._learnt.by_row), 1, ROUND)
        return bool(self._unlearnt(now) >= enough)

    def _plan_is_due(self, now: Standing) -> bool:
        if self._planned is None:
            return True
        return now.measuring and abs(len(now.sheet.answers) - self._planned) >= ROUND

    def _knows_classes(self, now: Standing) -> bool:
        return bool(self._learnt) and list(now.fit.classes) == now.classes

    def _unlearnt(self, now: Standing) -> int:
        learnt = self._learnt.by_row if self._learnt else {}
        return len({row for row, _ in learnt.items() ^ now.sheet.by_row.items()})
