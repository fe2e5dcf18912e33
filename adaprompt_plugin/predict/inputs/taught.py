"""The table of `--teach`: labels to learn from, and a random sample that the user has checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile

import numpy as np
from more_itertools import map_reduce

from ...utils.errors import UserError
from .label_rows import LabelRow
from .matching import Match
from .true_labels import OTHER_ANSWERS, UNLABELLED, UNSURE, ClassReader


@dataclass
class Taught:
    """Rows past those of the inputs belong to `elsewhere`: files that only the table names."""

    labels: np.ndarray  # A class's index, UNLABELLED, NO_CLASS or UNSURE.
    places: dict[int, int]  # The rows of the random sample, each with its place in it.
    elsewhere: list[LabelRow]
    absent: list[LabelRow]  # The rows that name no file.
    replaced: list[str]  # The paths of rows that now lead to another, unlabelled picture.
    new_classes: list[str] = field(default_factory=list)  # The table added them to the run's.

    @classmethod
    def nothing(cls, images: int) -> 'Taught':
        return cls(np.full(images, UNLABELLED), {}, [], [], [])

    @property
    def given(self) -> np.ndarray:
        """Which of the inputs the user has answered."""
        return self.labels[: len(self.labels) - len(self.elsewhere)] != UNLABELLED

    @property
    def checked(self) -> np.ndarray:
        """Which of the inputs the user has answered, and could judge."""
        given = self.given
        return given & (self.labels[: len(given)] != UNSURE)

    @property
    def to_teach(self) -> list[int]:
        """The labelled rows but for the random sample, which must stay unseen to be a fair test."""
        rows = np.flatnonzero(self.labels >= 0).tolist()
        return [row for row in rows if row not in self.places]

    @property
    def sample(self) -> list[int]:
        """The checked sample up to its first gap, since a user who skips about biases it."""
        answered = self._by_place()
        return [answered[place] for place in takewhile(answered.__contains__, count(1))]

    @property
    def after_gap(self) -> int:
        """How many answers to the random sample do not count yet."""
        return len(self._by_place()) - len(self.sample)

    def answer(self, row: int, classes: Sequence[str]) -> str | None:
        """The row's answer as a table spells it, or None if it has none."""
        if (label := self.labels[row]) >= 0:
            return classes[label]
        return next((text for text, number in OTHER_ANSWERS.items() if number == label), None)

    def _by_place(self) -> dict[int, int]:
        rows = np.flatnonzero(self.given).tolist()
        return {self.places[row]: row for row in reversed(rows) if row in self.places}


def taught_by(matches: Sequence[Match], fingerprints: Sequence[str], read: ClassReader) -> Taught:
    """A label holds for every copy of its picture. `fingerprints` are those of the inputs."""
    taught, labels = Taught.nothing(len(fingerprints)), dict[int, tuple[int, LabelRow]]()
    copies = dict(map_reduce(range(len(fingerprints)), fingerprints.__getitem__))
    copies.pop('', None)
    for match in matches:
        row = match.row._replace(fingerprint=match.fingerprint)
        if not match.found:
            taught.absent.append(row)
            continue
        images = copies.get(match.fingerprint, list(match.images))
        if match.outside and max(images, default=-1) < len(fingerprints):
            images = [*images, len(fingerprints) + len(taught.elsewhere)]
            taught.elsewhere.append(row._replace(path=match.outside))
            copies |= {match.fingerprint: images} if match.fingerprint else {}
        label = read(row)
        for image in images:
            if (earlier := labels.setdefault(image, (label, row)))[0] != label:
                raise UserError(
                    f'{row.place}: {row.path} is the same picture as {earlier[1].path}, which has '
                    f'the label {earlier[1].label!r}. Keep one.'
                )
            if row.sample_order is not None:
                taught.places[image] = row.sample_order
    taught.labels = np.full(len(fingerprints) + len(taught.elsewhere), UNLABELLED)
    taught.labels[list(labels)] = [label for label, _ in labels.values()]
    taught.replaced = [m.row.path for m in matches if set(m.namesakes) - labels.keys()]
    return taught
