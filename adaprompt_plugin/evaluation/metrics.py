"""Scores of predictions, all in percent."""

import math

import numpy as np

BINS = 15
CURVE_POINTS = 50


def accuracy(predicted: np.ndarray, labels: np.ndarray) -> float:
    return 100 * float(np.mean(predicted == labels))


def mean_class_accuracy(predicted: np.ndarray, labels: np.ndarray) -> float:
    """Average the accuracy over the classes that are present."""
    counts = np.bincount(labels)
    hits = np.bincount(labels, weights=predicted == labels)
    return 100 * float(np.mean(hits[counts > 0] / counts[counts > 0]))


def auroc(confidences: np.ndarray, known: np.ndarray) -> float:
    """How often an image of a known class is more confident than another. Ties count half."""
    ours, others = confidences[known], np.sort(confidences[~known])
    beaten = others.searchsorted(ours, 'left') + others.searchsorted(ours, 'right')
    return 100 * float(beaten.mean()) / 2 / len(others)


def no_better_than_commonest(accuracy: float, share: float) -> bool:
    """Whether giving every image the commonest class, which has this share, does about as well.

    An accuracy must lead by five points, or else remove a fifth of that answer's errors.
    """
    return accuracy - share <= min(5, (100 - share) / 5)


def reliability(confidences: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """For each confidence bin, return its size, its summed confidence and its number of hits."""
    bins = np.clip(np.ceil(confidences * BINS).astype(int) - 1, 0, BINS - 1)
    weights = (None, confidences, correct)
    return np.stack([np.bincount(bins, weight, BINS) for weight in weights], axis=1)


def calibration_error(bins: np.ndarray) -> float:
    """The expected calibration error, from `reliability`."""
    images, confidence, correct = bins.T
    return 100 * float(np.abs(confidence - correct).sum() / images.sum())


def running_accuracy(correct: np.ndarray) -> list[tuple[int, float]]:
    """Return (images so far, accuracy so far) at even steps."""
    seen = _steps(len(correct))
    so_far = 100 * np.cumsum(correct)[seen - 1] / seen
    return list(zip(seen.tolist(), so_far.round(3).tolist(), strict=True))


def window_sums(counts: np.ndarray) -> list[list[int]]:
    """At even steps, return the images so far and each column's sum since the last step."""
    seen = _steps(len(counts))
    return np.c_[seen, np.add.reduceat(counts, [0, *seen[:-1]], dtype=int)].tolist()


def _steps(images: int) -> np.ndarray:
    return np.unique(np.ceil(np.linspace(0, images, CURVE_POINTS + 1)[1:]).astype(int))


def at_chance(percent: float, images: int, classes: int) -> bool:
    """Whether guessing could reach this accuracy. With few images the answer is always no."""
    chance = 1 / classes
    margin = 3 * math.sqrt(chance * (1 - chance) / images)
    return images >= 100 and percent / 100 <= chance + margin
