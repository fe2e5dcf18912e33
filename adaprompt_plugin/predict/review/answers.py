"""A user's answers, with undo and redo. A picture is known by its fingerprint."""

import enum
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import EllipsisType

import numpy as np


class Unsure(enum.Enum):
    CANNOT_TELL = 'cannot tell'


CANNOT_TELL = Unsure.CANNOT_TELL

Answer = str | None | Unsure  # None stands for "none of these".
Step = Mapping[str, Answer | EllipsisType]  # An ellipsis withdraws the answer.


class History:
    """`answers` holds the present answer for each picture, the oldest first."""

    def __init__(self) -> None:
        self.answers: dict[str, Answer] = {}
        # Each step is paired with the answers that it replaced.
        self.steps: list[tuple[Step, Mapping[str, Answer]]] = []
        self.undone: list[Step] = []

    def add(self, step: Step) -> None:
        self.undone.clear()
        self._take(step)

    def undo(self) -> None:
        step, replaced = self.steps.pop()
        for picture in step:
            self.answers.pop(picture, None)
        self.answers.update(replaced)
        self.undone.append(step)

    def redo(self) -> None:
        self._take(self.undone.pop())

    def _take(self, step: Step) -> None:
        replaced = {key: self.answers.pop(key) for key in step if key in self.answers}
        self.steps.append((step, replaced))
        self.answers.update({key: answer for key, answer in step.items() if answer is not ...})


class Pictures:
    """The distinct pictures of a folder. A picture's row is its place among them."""

    def __init__(self, fingerprints: Sequence[str]) -> None:
        self.fingerprints = list(dict.fromkeys(fingerprints))
        self.rows = {fingerprint: row for row, fingerprint in enumerate(self.fingerprints)}
        self.of_file = np.array([self.rows[fingerprint] for fingerprint in fingerprints], int)
        _, self.first_file, self.copies = np.unique(
            self.of_file, return_index=True, return_counts=True
        )

    def __len__(self) -> int:
        return len(self.fingerprints)


class Sheet:
    """The answers at one moment, as arrays with a row for each picture of a folder."""

    def __init__(self, pictures: Pictures, answers: Mapping[str, Answer]) -> None:
        self.pictures, self.answers = pictures, dict(answers)
        rows = pictures.rows
        self.by_row = {rows[key]: answer for key, answer in answers.items() if key in rows}
        self.unanswered = np.ones(len(pictures), bool)
        self.unanswered[list(self.by_row)] = False
        self.unsure = np.zeros(len(pictures), bool)
        self.unsure[[row for row, answer in self.by_row.items() if answer is CANNOT_TELL]] = True
        self.checked = ~self.unanswered & ~self.unsure

    @cached_property
    def named(self) -> dict[int, str]:
        """The answers that name a class."""
        return {row: answer for row, answer in self.by_row.items() if isinstance(answer, str)}

    def files(self, mask: np.ndarray) -> int:
        return int(self.pictures.copies[mask].sum())

    def labels(self, guesses: np.ndarray) -> np.ndarray:
        """The model's labels `guesses`, overruled by the answers."""
        labels, rows = guesses.copy(), np.flatnonzero(self.checked)
        labels[rows] = [self.by_row[row] for row in rows.tolist()]
        return labels
