"""A review in the page's terms: an image is a number, and an answer is a text or nothing."""

import threading
from collections.abc import Sequence
from typing import Any

from ....classes.names import name_key
from ....utils.errors import UserError
from ...inputs.label_rows import CANNOT_TELL_LABEL, NONE_OF_THESE_LABEL
from ..answers import CANNOT_TELL, Answer
from ..loop import ReviewLoop
from .refits import Refits

AHEAD = 3  # The questions that the page holds, so that it can load their pictures in time.
HUNTED = 200
TEXTS: dict[Answer, str] = {None: NONE_OF_THESE_LABEL, CANNOT_TELL: CANNOT_TELL_LABEL}
ANSWERS = {text: answer for answer, text in TEXTS.items()}

Change = tuple[int, str | None, str | None]  # An image, the answer that was shown, and the new one.


class Session:
    """All tabs share it. Each says how much of the list of changes it has seen."""

    def __init__(self, review: ReviewLoop, refits: Refits) -> None:
        self.review, self._refits, self._lock = review, refits, threading.Lock()
        self._images = {path: image for image, path in enumerate(review.paths)}
        self._answers: dict[int, str] = {}
        self._changed: list[int] = []

    def sync(self, changes: Sequence[Change] = (), since: int = 0) -> dict[str, Any]:
        """Save the changes, and return where the review stands.

        A change is refused if its tab showed another answer than the saved one, so that no tab
        overwrites an answer that its user has not seen.
        """
        with self._lock:
            self._catch_up()
            saved = self._answers.get
            refused = [image for image, *known in changes if saved(image) not in known]
            self._save({image: new for image, old, new in changes if saved(image) == old != new})
            saved = self._answers.get
            return dict(
                version=len(self._changed),
                changed=[(image, saved(image)) for image in set(self._changed[since:])],
                refused=[(image, saved(image)) for image in refused],
                fit=self._refits.count,
                failure=self._refits.failure,
                questions=list(map(self._question, self.review.ask(AHEAD))),
                progress=self.review.progress()._asdict(),
                classes=self.review.classes,
            )

    def predictions(self) -> dict[str, Any]:
        fit, (labels, confidences) = self._refits.count, self.review.guesses()
        # The model may still have a class whose last answer was just undone.
        names = dict.fromkeys([*self.review.classes, *labels])
        numbers = {name: number for number, name in enumerate(names)}
        return dict(
            fit=fit,
            classes=list(numbers),
            labels=[numbers[label] for label in labels],
            percents=(100 * confidences.astype(float)).round(1).tolist(),
        )

    def quality(self) -> list[dict[str, Any]]:
        def plain(value: Any) -> Any:
            return value._asdict() if isinstance(value, tuple) else value  # type: ignore[attr-defined]

        rows = (row._asdict() for row in self.review.class_quality())
        return [{key: plain(value) for key, value in row.items()} for row in rows]

    def hunt(self, name: str) -> list[int]:
        return [self._images[path] for path in self.review.hunt(name, HUNTED)]

    def check_class(self, name: str) -> str:
        """The name as it would be kept. The class itself comes with its first answer."""
        if name_key(name).strip('()') in (text.strip('()') for text in ANSWERS):
            raise UserError('That answer has its own button.')
        return self.review.check_class(name)

    def _save(self, changes: dict[int, str | None]) -> None:
        by_path = {self.review.paths[image]: text for image, text in changes.items()}
        if given := {path: ANSWERS.get(text, text) for path, text in by_path.items() if text}:
            self.review.answer(given)
        if removed := by_path.keys() - given.keys():
            self.review.withdraw(sorted(removed))
        if changes:
            self._catch_up()

    def _catch_up(self) -> None:
        """Note what has changed, which includes copies and the work of another process."""
        given = self.review.answers().items()
        answers = {self._images[path]: TEXTS.get(answer) or str(answer) for path, answer in given}
        if changed := {image for image, _ in answers.items() ^ self._answers.items()}:
            self._changed += changed
            self._answers = answers
            self._refits.wake()

    def _question(self, path: str) -> dict[str, Any]:
        item = self.review.item(path)
        likely = [name for name, _ in item.guesses]
        percent = round(100 * item.confidence, 1)
        return dict(image=self._images[path], guess=item.label, percent=percent, likely=likely)
