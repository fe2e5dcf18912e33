"""The loop of a review: what to ask next, and what the answers prove. It knows no page."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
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
from ..parts import frames_by_clip
from .answers import CANNOT_TELL, Answer, Pictures
from .fitter import Fitter
from .learner import Learner, MethodLearner
from .naming import ClassNames
from .project import Project, check_project
from .quality import ClassQuality, Item, Progress
from .standing import Standing
from .table import TABLE, spare_edits, write_review_table

MOST_IMAGES, MOST_LOGITS = 500_000, 10**8  # A review holds these in memory.


def most_images(model: Method) -> int:
    return min(MOST_IMAGES, MOST_LOGITS // len(model.classes))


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
        self._learner, self._pictures, self._writing = learner, pictures, threading.Lock()
        self._rows = dict(zip(self.paths, pictures.of_file.tolist(), strict=True))
        with self._privacy.applied():
            self._project = Project(project)
        self._project.adopt(learner.classes)
        self._fitter = Fitter(learner, pictures, self._project, target, seed, background)
        self._open: dict[int, None] = {}  # The rows that were asked for, in that order.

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
        self._fitter.wanted = max(self._fitter.wanted, count)
        if not self._fitter.background:
            self.refit()
        with self._fitter.now() as now:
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
        with self._fitter.changing() as now:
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
            for row in filter(self._open.__contains__, given):
                self._fitter.note_question(now, row)

    def withdraw(self, paths: Iterable[PathLike]) -> None:
        """Leave these images without an answer. `ask` gives them next."""
        with self._fitter.changing() as now:
            if rows := [row for row in map(self._row, paths) if row in now.sheet.by_row]:
                self._project.record('withdrawn', [self._pictures.fingerprints[r] for r in rows])
                self._open = dict.fromkeys(rows) | self._open

    def undo(self) -> list[str]:
        """Take back the last `answer` or `withdraw`. Returns its images."""
        with self._fitter.changing():
            if not (steps := self._project.history.steps):
                return []
            self._project.record('undo')
            rows = self._present(steps[-1][0])
            self._open = dict.fromkeys(rows) | self._open
            return self._paths(rows)

    def redo(self) -> list[str]:
        with self._fitter.changing():
            if not (undone := self._project.history.undone):
                return []
            self._project.record('redo')
            return self._paths(self._present(undone[-1]))

    @property
    def can_undo(self) -> bool:
        with self._fitter.now():
            return bool(self._project.history.steps)

    @property
    def can_redo(self) -> bool:
        with self._fitter.now():
            return bool(self._project.history.undone)

    def check_class(self, name: str) -> str:
        """The class that an answer with this name would have. Only an answer adds a new one."""
        name = (names := ClassNames(self.classes)).typed(name)
        self._learner.check(names.names)
        return name

    def answers(self) -> dict[str, Answer]:
        """The answer for each image that has one, the oldest first."""
        with self._fitter.now() as now:
            given = now.sheet.by_row
            ages = {row: age for age, row in enumerate(given)}
            files = np.flatnonzero(~now.sheet.unanswered[self._pictures.of_file])
            paths = sorted((self.paths[file] for file in files), key=lambda p: ages[self._rows[p]])
            return {path: given[self._rows[path]] for path in paths}

    # Results.

    @property
    def classes(self) -> list[str]:
        with self._fitter.now() as now:
            return list(now.classes)

    @property
    def target(self) -> float | None:
        return self._fitter.target

    @target.setter
    def target(self, target: float | None) -> None:
        check_target(target)
        self._fitter.aim_at(target)

    @property
    def done(self) -> bool:
        """Whether the target is reached, or nothing is left to ask."""
        with self._fitter.now() as now:
            return now.done

    @property
    def accuracy_bound(self) -> float:
        """With 95% confidence, at least this percentage of `labels()` is right."""
        # Until there is an audit, the bound does not depend on the model's labels.
        with self._fitter.fresh() if self._project.audit else self._fitter.now() as now:
            return now.bound

    def labels(self) -> dict[str, str | None]:
        """The label of every image. One that the user could not judge has the model's."""
        with self._fitter.fresh() as now:
            labels = now.sheet.labels(now.guesses)[self._pictures.of_file]
            return dict(zip(self.paths, labels.tolist(), strict=True))

    def item(self, path: PathLike) -> Item:
        with self._fitter.fresh() as now:
            return now.item(os.fspath(path), self._row(path), top=5)

    def items(self) -> list[Item]:
        with self._fitter.fresh() as now:
            pass  # A standing never changes, so the long part needs no lock.
        return [now.item(path, row) for path, row in self._rows.items()]

    def guesses(self) -> tuple[np.ndarray, np.ndarray]:
        """For each of `paths`, the model's label and its confidence, whatever the answer."""
        with self._fitter.fresh() as now:
            return now.guesses[self._pictures.of_file], now.confidences[self._pictures.of_file]

    def progress(self) -> Progress:
        with self._fitter.fresh() as now:
            return now.progress

    def class_quality(self) -> list[ClassQuality]:
        with self._fitter.fresh(even_if_frozen=True) as now:
            quality, classes, evidence = now.quality, now.classes, now.evidence
        return quality.by_class(classes, evidence)

    def taught_model(self) -> Method:
        """A model of its own that is fitted to the images and to all the answers."""
        with self._fitter.now() as now:
            classes, sheet = now.classes, now.sheet
        return self._learner.taught_model(classes, sheet)

    def write_table(self, path: PathLike | None = None) -> Path:
        """Write the table for `adaprompt predict --teach`, by default into the project."""
        project = self._project
        if path is None and not (path := project.folder and project.folder / TABLE):
            raise UserError('This review has no project folder. Give a path for the table.')
        with self._fitter.fresh() as now:
            audit = now.evidence.audit if now.evidence else None
        with self._writing, (self._privacy if project.folder else Privacy(self.paths)).applied():
            spare_edits(path, project.tables)
            written = write_review_table(path, self.paths, now.sheet, now.guesses, audit)
            with self._fitter.changing():
                if written not in project.tables:
                    project.record('table', written)
        return Path(path)

    def close(self) -> None:
        """Write the project's table. The answers are safe without this call."""
        if self._project.folder and not self._project.closed:
            try:
                self.write_table()
            finally:
                with self._fitter.lock:
                    self._project.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Fitting.

    @property
    def refit_due(self) -> bool:
        return self._fitter.is_due()

    def refit(self) -> None:
        """Learn from the answers, and choose between teaching and measuring, if either is due.

        Other threads can go on asking and answering meanwhile.
        """
        self._fitter.refit()

    def _questions(self, now: Standing) -> list[Iterable[int]]:
        teaching: list[Iterable[int]] = [now.fit.suggestions, now.fit.by_doubt]
        if now.evidence and now.measuring:
            return [now.evidence.placement.rows[now.evidence.waiting], *teaching]
        return teaching

    def _likeliest(self, name: str, count: int, labelled: bool) -> list[str]:
        require_count('count', count, least=0)
        with self._fitter.fresh(even_if_frozen=True) as now:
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
    if (images := len(folder.images)) > (most := most_images(folder.model)):
        raise UserError(
            f'This review takes up to {most:,} images, not {images:,}. Review some '
            'of them, and give its table to `adaprompt predict --teach` for the rest.'
        )
    if project is not None:
        with Privacy(folder.images).applied():
            check_project(project, folder.model.classes)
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
    firsts = np.array(list(places), object)[pictures.first_file].tolist()
    clips = frames_by_clip(firsts, np.arange(len(pictures)))
    learner = MethodLearner(folder.model, features, pictures, clips)
    given = dict(target=target, seed=seed, project=project, catalog=folder.catalog)
    return dict(
        learner=learner, paths=list(places), pictures=pictures, unreadable=unreadable, **given
    )
