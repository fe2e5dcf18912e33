"""Signs that a method may harm a stream, or does not know its classes. They need no labels."""

from typing import Any

import numpy as np

FEWEST_IMAGES = 64  # Among fewer images, either sign may be chance.
MOST_RUNS = 0.1  # How much more often than by chance an image may follow one of its class.
LEAST_RECOGNITION = 0.4


def doubt(findings: dict[str, Any]) -> str | None:
    if findings.get('recognition', 1) >= LEAST_RECOGNITION:
        return None
    return (
        'nothing shows that the model can tell these classes apart by their names, so the '
        'confidences are low and many predictions may be wrong. Teach it a few dozen labels'
    )


def advice(*signs: str | None) -> str | None:
    if not (shown := ' and '.join(filter(None, signs))):
        return None
    return f'the images seem {shown}. Tuning can harm such a folder: use the method auto.'


def skew(labels: np.ndarray, classes: int) -> str | None:
    """Describe the skew if the labels effectively cover only half of the classes or fewer."""
    if len(labels) < FEWEST_IMAGES or (chance := _chance_of_a_match(labels)) * len(labels) < 1:
        return None  # There are too few same-class pairs to tell.
    if (present := 1 / chance) > (classes + 1) / 2:
        return None
    return f'to fall into about {present:.0f} of the {classes:,} classes'


def runs(labels: np.ndarray) -> str | None:
    if len(labels) < FEWEST_IMAGES:
        return None
    # The margin is at least two standard errors.
    by_chance = _chance_of_a_match(labels) + 1 / np.sqrt(len(labels))
    in_runs = np.mean(labels[1:] == labels[:-1]) > by_chance + MOST_RUNS
    return 'to come sorted by class' if in_runs else None


def _chance_of_a_match(labels: np.ndarray) -> float:
    """The chance that two of the images have the same label."""
    counts = np.bincount(labels)
    return int(counts @ (counts - 1)) / (len(labels) * (len(labels) - 1))
