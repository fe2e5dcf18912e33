"""The table of `--teach`: labels to learn from, and a random sample that the user has checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np
from more_itertools import map_reduce

from ...utils.errors import UserError
from .label_rows import LabelRow
from .matching import Match
from .true_labels import UNLABELLED, ClassReader


@dataclass
class Taught:
    """Rows past those of the inputs belong to `elsewhere`: files that only the table names."""

    labels: np.ndarray
    places: dict[int, int]  # The rows of the random sample, each with its place in it.
    elsewhere: list[LabelRow]
    absent: list[LabelRow]  # The rows that name no file.
    replaced: list[str]  # The paths of rows that now lead to another, unlabelled picture.

    @classmethod
    def nothing(cls, images: int) -> 'Taught':
        return cls(np.full(images, UNLABELLED), {}, [], [], [])

    @property
    def given(self) -> np.ndarray:
        """Which of the inputs have the user's own label."""
        return self.labels[: len(self.labels) - len(self.elsewhere)] != UNLABELLED

    @property
    def to_teach(self) -> list[int]:
        """The labelled rows but for the random sample, which must stay unseen to be a fair test."""
        rows = np.flatnonzero(self.labels != UNLABELLED).tolist()
        return [row for row in rows if row not in self.places]

    @property
    def sample(self) -> list[int]:
        """The checked sample up to its first gap, since a user who skips about biases it."""
        rows = np.flatnonzero(self.given).tolist()
        checked = {self.places[row]: row for row in reversed(rows) if row in self.places}
        return [checked[place] for place in takewhile(checked.__contains__, count(1))]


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
