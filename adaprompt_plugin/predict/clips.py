"""A label for each video, from the labels of its frames."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..images.sources import Source, clip_of


class ClipLabel(NamedTuple):
    label: int | None  # None if every frame belongs to no class.
    share: float  # Of the frames that have this label.
    frames: int


def label_clips(votes: Iterable[tuple[Source, int | None, float]]) -> dict[str, ClipLabel]:
    """Each frame votes for its label with its confidence. Other images are ignored."""
    weights = defaultdict[str, defaultdict[int, float]](lambda: defaultdict(float))
    counts = defaultdict[str, Counter[int | None]](Counter)
    for image, label, confidence in votes:
        if clip := clip_of(image):
            counts[clip][label] += 1
            if label is not None:
                weights[clip][label] += confidence
    labels = {}
    for clip, own in counts.items():
        best = max(sorted(weights[clip]), key=weights[clip].__getitem__, default=None)
        labels[clip] = ClipLabel(best, own[best] / own.total(), own.total())
    return labels
