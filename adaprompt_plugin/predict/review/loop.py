"""The loop of a review: what to ask next, and what the answers prove. It knows no page."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from more_itertools import unique_everseen

from ...images.catalog import Catalog
from ...methods import Method
from ...methods.core.teaching import Teacher
from ...utils.errors import UserError, require_count, unknown
from ...utils.files import PathLike
from ...utils.privacy import Privacy
from ..folder import Folder
from . import table
from .answers import CANNOT_TELL, Answer, Pictures, Sheet
from .audit import Placement
from .learner import Learner, MethodLearner
from .naming import ClassNames
from .project import Project, check_project
from .quality import ClassQuality, Item, Progress
from .standing import Standing

ROUND = 10  # The model is fitted again, and an audit is reconsidered, after so many answers.
SPARE = 20  # Suggestions beyond those asked for. They last until the next fit is ready.


def check_target(target: object) -> None:
    number = isinstance(target, int | float | np.number) and not isinstance(target, bool)
    if target is not None and not (number and 1 < target <= 100):  # type: ignore[operator]
        raise UserError(f'The target is a percentage, such as 95, not {target!r}.')


class ReviewLoop:
    """A review of the files `paths`. Every method may be called from any thread.

    Args:
        background: If set, only `refit` ever fits the model, so that nothing else has to wait.
    """

    CANNOT_TELL = CANNOT_TELL

    def __init__(
        self,
        learner: Learner,
        paths: Sequence[str],
        pictures: Pictures,
        target: float | None = None,
        seed: int = 0,
        project: PathLike | None = None,
        background: bool = False,
        catalog: Catalog | None = None,
        unreadable: Sequence[str] = (),
    ) -> None:
        check_target(target)
        require_count('seed', seed, least=0)
        self.paths, self.unreadable = list(paths), list(unreadable)
        self.fingerprints = [pictures.fingerprints[row] for row in pictures.of_file.tolist()]
        self.catalog, self._privacy = catalog or Catalog(), Privacy(paths if project else ())
        self._learner, self._pictures, self._seed = learner, pictures, seed
        self._target, self._background = target, background
        self._rows = dict(zip(self.paths, pictures.of_file.tolist(), strict=True))
        self._lock, self._fitting = threading.RLock(), threading.Lock()
        with self._privacy.applied():
            self._project = Project(project)
        self._fit = learner.glance()
        self._learnt: Sheet | None = None  # The answers that `_fit` has seen.
        self._planned: int | None = None  # How many answers there were at the last planning.
        self._open: dict[int, None] = {}  # The rows that were asked for, in that order.
        self._forecasts: dict[int, tuple[str, float]] = {}
        self._wanted = ROUND  # The most questions that were asked for at once.
        self._placement: Placement | None = None
        self._standing: Standing | None = None

    @classmethod
    def of_folder(
        cls,
        folder: Folder,
        target: float | None = None,
        seed: int = 0,
        project: PathLike | None = None,
        background: bool = False,
    ) -> 'ReviewLoop':
        return ReviewLoop(**encoded(folder, target, seed, project), background=background)

    # Questions.

    def ask(self, count: int = 1) -> list[str]:
        """The images to answer next. Those that were asked for and are still open come first."""
        require_count('count', count, least=0)
        self._wanted = max(self._wanted, count)
        if not self._background and self.refit_due:
            self.refit()
        with self._now() as now:
            unanswered = now.sheet.unanswered
            self._open = {row: None for row in self._open if unanswered[row]}
            rows = (row for row in chain(self._open, *self._questions(now)) if unanswered[row])
            asked = [int(row) for row in islice(unique_everseen(rows), count)]
            self._open |= dict.fromkeys(asked)
            return self._paths(asked)

    def grid(self, name: str, count: int) -> list[str]:
        """Unanswered images that have this label, the surest first."""
        return self._likeliest(name, count, labelled=True)

    def hunt(self, name: str, count: int) -> list[str]:
        """Unanswered images that have another label, the likeliest to be of this class first."""
        return self._likeliest(name, count, labelled=False)

    # Answers.

    def answer(self, answers: Mapping[Any, Answer]) -> None:
        """Save answers for any of the images, asked for or not. One `undo` takes them all back."""
        with self._lock, self._project.changing(), self._now() as now:
            names, given = ClassNames(now.classes), dict[int, Answer]()
            for path, answer in answers.items():
                if answer is not None and answer is not CANNOT_TELL:
                    answer = names.typed(answer)
                if given.setdefault(self._row(path), answer) != answer:
                    raise UserError(f'{path} is a copy of an image with another answer. Keep one.')
            if names.names != now.classes:
                self._learner.check(names.names)
            if given:
                keys = self._pictures.fingerprints
                self._project.record_answers({keys[row]: given[row] for row in given})
            for row in given:
                if row in self._open and self._learnt and not now.measuring:
                    self._forecasts.setdefault(row, (now.fit.guesses[row], now.fit.doubts[row]))

    def undo(self) -> list[str]:
        """Take back the last call of `answer`. Returns its images, which `ask` gives next."""
        with self._lock:
            with self._project.changing():
                if not (steps := self._project.history.steps):
                    return []
                rows = self._present(steps[-1][0])
                self._project.record('undo')
            self._open = dict.fromkeys(rows) | self._open
            return self._paths(rows)

    def redo(self) -> list[str]:
        with self._lock, self._project.changing():
            if not (undone := self._project.history.undone):
                return []
            self._project.record('redo')
            return self._paths(self._present(undone[-1]))

    @property
    def can_undo(self) -> bool:
        with self._now():
            return bool(self._project.history.steps)

    @property
    def can_redo(self) -> bool:
        with self._now():
            return bool(self._project.history.undone)

    def add_class(self, name: str) -> str:
        """Returns the name as it is kept, which may be that of a class that is there already."""
        with self._lock, self._project.changing(), self._now() as now:
            name = (names := ClassNames(now.classes)).typed(name)
            self._learner.check(names.names)
            if name not in (*self._learner.classes, *self._project.added_classes):
                self._project.record('class', name)
            return name

    def answers(self) -> dict[str, Answer]:
        """The answer for each image that has one, the oldest first."""
        with self._now() as now:
            given = now.sheet.by_row
            ages = {row: age for age, row in enumerate(given)}
            files = np.flatnonzero(~now.sheet.unanswered[self._pictures.of_file])
            paths = sorted((self.paths[file] for file in files), key=lambda p: ages[self._rows[p]])
            return {path: given[self._rows[path]] for path in paths}

    # Results.

    @property
    def classes(self) -> list[str]:
        with self._now() as now:
            return list(now.classes)

    @property
    def target(self) -> float | None:
        return self._target

    @target.setter
    def target(self, target: float | None) -> None:
        check_target(target)
        with self._lock:
            self._target, self._standing, self._planned = target, None, None

    @property
    def done(self) -> bool:
        """Whether the target is reached, or nothing is left to ask."""
        with self._now() as now:
            return now.done

    @property
    def accuracy_bound(self) -> float:
        """With 95% confidence, at least this percentage of `labels()` is right."""
        # Until there is an audit, the bound does not depend on the model's labels.
        with self._fresh() if self._project.audit else self._now() as now:
            return now.bound

    def labels(self) -> dict[str, str | None]:
        """The label of every image. One that the user could not judge has the model's."""
        with self._fresh() as now:
            labels = now.sheet.labels(now.guesses)[self._pictures.of_file]
            return dict(zip(self.paths, labels.tolist(), strict=True))

    def item(self, path: PathLike) -> Item:
        with self._fresh() as now:
            return now.item(os.fspath(path), self._row(path), top=5)

    def items(self) -> list[Item]:
        with self._fresh() as now:
            return [now.item(path, row) for path, row in self._rows.items()]

    def progress(self) -> Progress:
        with self._fresh() as now:
            return now.progress

    def class_quality(self) -> list[ClassQuality]:
        with self._fresh(even_if_frozen=True) as now:
            quality, classes, evidence = now.quality, now.classes, now.evidence
        return quality.by_class(classes, evidence)

    def taught_model(self) -> Method:
        """A model of its own that is fitted to the images and to all the answers."""
        with self._now() as now:
            classes, sheet = now.classes, now.sheet
        return self._learner.taught_model(classes, sheet)

    def write_table(self, path: PathLike | None = None) -> Path:
        """Write the table for `adaprompt predict --teach`, by default into the project."""
        if path is None and not (
            path := self._project.folder and self._project.folder / table.FILE
        ):
            raise UserError('This review has no project folder. Give a path for the table.')
        with self._fresh() as now:
            parts = now.sheet, now.guesses, self._project.audit
        with (self._privacy if self._project.folder else Privacy(self.paths)).applied():
            table.write_review_table(path, self.paths, *parts)
        return Path(path)

    def close(self) -> None:
        """Write the project's table. The answers are safe without this call."""
        try:
            if self._project.folder:
                self.write_table()
        finally:
            with self._lock:
                self._project.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Fitting.

    @property
    def refit_due(self) -> bool:
        with self._now() as now:
            return self._fit_is_due(now) or self._plan_is_due(now)

    def refit(self) -> None:
        """Learn from the answers, and choose between teaching and measuring.

        Other threads can go on asking and answering meanwhile.
        """
        with self._now() as now:
            if now.measuring:
                self._plan()
        with self._now() as now:
            due = self._fit_is_due(now)
        if due:
            self._learn()
        else:
            self._plan()

    def _learn(self) -> None:
        with self._fitting:
            with self._now() as now:
                suggestions = 0 if now.measuring else self._wanted + SPARE
            fit = self._learner.fit(now.classes, now.sheet, suggestions)
            with self._lock:
                self._fit, self._learnt, self._standing = fit, now.sheet, None
        self._plan()

    def _plan(self) -> None:
        with self._lock:
            with self._project.changing(), self._now() as now:
                planned = len(now.sheet.answers)
                if now.target is not None and not now.done:
                    self._freeze_or_thaw(now)
            self._planned = planned

    def _freeze_or_thaw(self, now: Standing) -> None:
        if now.measuring:
            if now.strategy.gives_up():
                self._project.record('thaw')
        elif self._knows_classes(now) and (audit := now.strategy.new_audit(self._seed)):
            self._project.record_audit(*audit)

    def _knows_classes(self, now: Standing) -> bool:
        return bool(self._learnt) and list(now.fit.classes) == now.classes

    def _fit_is_due(self, now: Standing) -> bool:
        if now.measuring and not self._background:
            return False  # The labels are frozen, and nothing else needs the model yet.
        if not (self._learnt and self._knows_classes(now)):
            return True
        if not (now.measuring or now.fit.suggestions) and self._learnt.unanswered.any():
            return self._unlearnt(now) > 0
        # The first answers change the model most, and the last ones must not be left over.
        enough = 1 if now.done else np.clip(len(self._learnt.by_row), 1, ROUND)
        return bool(self._unlearnt(now) >= enough)

    def _plan_is_due(self, now: Standing) -> bool:
        if self._planned is None:
            return True
        return now.measuring and abs(len(now.sheet.answers) - self._planned) >= ROUND

    def _unlearnt(self, now: Standing) -> int:
        learnt = self._learnt.by_row if self._learnt else {}
        return len({row for row, _ in learnt.items() ^ now.sheet.by_row.items()})

    # Helpers.

    @contextmanager
    def _now(self) -> Iterator[Standing]:
        with self._lock:
            project = self._project
            project.catch_up()
            if project.audit and not (self._placement and self._placement.audit is project.audit):
                self._placement = Placement(project.audit, self._pictures)
            if not self._standing or self._standing.version != project.version:
                parts = self._pictures, self._placement, self._fit, self._learner.classes
                self._standing = Standing(project, *parts, self._target, self._forecasts)
            yield self._standing

    @contextmanager
    def _fresh(self, even_if_frozen: bool = False) -> Iterator[Standing]:
        """As `_now`, but a review in the foreground first learns from every answer."""
        if not self._background:
            with self._now() as now:
                changed = not self._knows_classes(now) or self._unlearnt(now)
                stale = not self._learnt or (changed and (even_if_frozen or not now.measuring))
            if stale:
                self._learn()
        with self._now() as now:
            yield now

    def _questions(self, now: Standing) -> list[Iterable[int]]:
        teaching: list[Iterable[int]] = [now.fit.suggestions, now.fit.by_doubt]
        if now.evidence and now.measuring:
            return [now.evidence.placement.rows[now.evidence.waiting], *teaching]
        return teaching

    def _likeliest(self, name: str, count: int, labelled: bool) -> list[str]:
        require_count('count', count, least=0)
        with self._fresh(even_if_frozen=True) as now:
            if name not in now.classes:
                raise unknown('class', name, now.classes)
            rows = np.flatnonzero(now.sheet.unanswered & ((now.guesses == name) == labelled))
            order = (-now.fit.of_class(name)[rows]).argsort(kind='stable')
            return self._paths(rows[order[:count]])

    def _row(self, path: Any) -> int:
        if not isinstance(path, str | os.PathLike) or os.fspath(path) not in self._rows:
            raise UserError(f'{path!s:.200} is not in this review. Give a path as `ask` gives it.')
        return self._rows[os.fspath(path)]

    def _present(self, fingerprints: Iterable[str]) -> list[int]:
        return [self._pictures.rows[key] for key in fingerprints if key in self._pictures.rows]

    def _paths(self, rows: Iterable[int]) -> list[str]:
        return [self.paths[self._pictures.first_file[row]] for row in rows]


def encoded(
    folder: Folder, target: float | None, seed: int, project: PathLike | None
) -> dict[str, Any]:
    """Check the arguments, encode the folder, and return the arguments of a `ReviewLoop`."""
    check_target(target)
    require_count('seed', seed, least=0)
    Teacher(folder.model).require_teachable()
    if not all(isinstance(image, str) for image in folder.images):
        raise UserError('A review is of files. Give a folder or a list of paths.')
    if project is not None:
        with Privacy(folder.images).applied():
            check_project(project)
    unreadable, tell = list[str](), folder.on_unreadable

    def note(error: Any) -> None:
        unreadable.append(str(error))
        if tell:
            tell(error)

    folder.on_unreadable = note
    rows, features = folder.features()
    # A path that is given twice is one file.
    places = {str(folder.images[row]): place for place, row in enumerate(rows)}
    if not places:
        raise UserError('None of the images could be read, so there is nothing to review.')
    pictures = Pictures([folder.catalog.fingerprint(path) for path in places])
    if len(pictures) < len(features):
        features = features[torch.tensor(list(places.values()))[pictures.first_file]]
    folder.model.provenance.value_ranges = dict(folder.catalog.ranges)
    learner = MethodLearner(folder.model, features, pictures)
    given = dict(target=target, seed=seed, project=project, catalog=folder.catalog)
    return dict(
        learner=learner, paths=list(places), pictures=pictures, unreadable=unreadable, **given
    )
