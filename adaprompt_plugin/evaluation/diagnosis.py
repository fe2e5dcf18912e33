"""Why a method scored as it did: which classes it gets wrong, and what it does along a stream."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ..datasets.base import UNKNOWN
from ..utils.errors import UserError
from .record import PREDICTIONS, PREDICTIONS_FORMAT, PURITY_COUNTS, Record

COLUMNS = ('domain', 'label', 'before', 'predicted')


def read_stream(record: Record) -> pd.DataFrame:
    """Read a run's images in order. Each window's `purity` counts are in its last row."""
    path = Path(record['folder'], PREDICTIONS)
    try:
        with path.open('rb') as file, np.load(file) as archive:
            if archive['format'] > PREDICTIONS_FORMAT:
                raise ValueError
            images = pd.DataFrame({name: archive[name].astype(np.int32) for name in COLUMNS})
            names = archive['domains'].tolist()
        counts = np.zeros((len(images), len(PURITY_COUNTS)), np.int32)
        for name, scores in record['domains'].items():
            places = np.flatnonzero(images.domain == names.index(name))
            for seen, *window in scores.get('purity', ()):
                counts[places[seen - 1]] = window
    except Exception as error:  # What zipfile raises depends on where the damage lies.
        raise UserError(f'{path} is damaged, or of a later release.') from error
    images['domain'] = pd.Categorical.from_codes(images.domain, names)
    return images.join(pd.DataFrame(counts, columns=PURITY_COUNTS))


def class_accuracy(images: pd.DataFrame, column: str = 'predicted') -> pd.Series:
    """Return the accuracy of each class that is present."""
    images = images[images.label != UNKNOWN]
    return 100 * (images[column] == images.label).groupby(images.label).mean()


def confusions(images: pd.DataFrame, most: int) -> pd.DataFrame:
    """Return the confusion matrix in percent, for the `most` classes that are confused most.

    The column -1 is for all the other classes, if any of them is predicted.
    """
    images = images[images.label != UNKNOWN]
    pairs = images.value_counts(['label', 'predicted'], sort=False).sort_index()
    pairs = pairs.sort_values(ascending=False, kind='stable')
    mistakes_first = sorted(pairs.index, key=lambda pair: pair[0] == pair[1])
    shown = sorted(pd.unique(np.ravel(mistakes_first))[:most])
    own = images[images.label.isin(shown)]
    predicted = own.predicted.where(own.predicted.isin(shown), -1)
    table = 100 * pd.crosstab(own.label, predicted, normalize='index')
    return table.reindex(columns=shown + [-1] * (-1 in table), fill_value=0)


def in_windows(images: pd.DataFrame, count: int) -> np.ndarray:
    """Split a stream into `count` windows, and give each image the position of its centre."""
    count = min(count, len(images))
    return (np.arange(len(images)) * count // len(images) + 0.5) * len(images) / count


def class_shares(classes: pd.Series, windows: np.ndarray) -> pd.DataFrame:
    """Return each class's share (columns) of each window (rows), in percent."""
    counts = classes.groupby([windows, classes]).size().unstack(fill_value=0)
    return 100 * counts.div(counts.sum(axis=1), axis=0)


def largest_classes(shares: Iterable[pd.DataFrame], most: int) -> Sequence[int]:
    """Return the classes that have the largest share of any one of these streams."""
    means = pd.concat([table.mean() for table in shares], axis=1)
    return sorted(means.max(axis=1).drop(UNKNOWN, errors='ignore').nlargest(most).index)


def purity(images: pd.DataFrame, windows: np.ndarray) -> pd.DataFrame:
    """Return the share of right labels in each window. It is NaN for an empty buffer."""
    right = images[['before', 'predicted']].eq(images.label, axis=0).groupby(windows).mean()
    sums = images[list(PURITY_COUNTS)].groupby(windows).sum()
    return 100 * right.assign(taken=sums.taken_right / sums.taken, held=sums.held_right / sums.held)
