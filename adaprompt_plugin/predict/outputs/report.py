"""The figures of a run: what was predicted, what adapting changed, and whether that helped."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import binomtest

from ...evaluation.metrics import accuracy
from ..inputs.taught import Taught
from ..inputs.true_labels import UNLABELLED, Labels
from ..predictions import Predictions

FORMAT = 1

Report = dict[str, Any]


def make_report(
    predictions: Predictions, labels: Labels | None, updates: int, taught: Taught
) -> Report:
    """The figures of a run. No accuracy counts an image whose label was taught."""
    done, classes = predictions.done, predictions.classes
    before, after = predictions.zero_shot[done], predictions.labels[done, 0]
    counts_before, counts_after = Counter(before.tolist()), Counter(after.tolist())
    report: Report = dict(
        format=FORMAT,
        images=len(after),
        unreadable=[predictions.paths[row] for row in np.flatnonzero(~done).tolist()],
        updates=updates,
        changed=int(np.sum(before != after)),
        predicted=[
            dict(label=name, zero_shot=counts_before[label], adapted=counts_after[label])
            for label, name in enumerate(classes)
        ],
    )
    if taught.to_teach:
        report['taught'] = len(taught.to_teach)
    if predictions.belonging is not None:
        report['rejected'] = int(np.sum(predictions.rejected & ~taught.given))
    if sample := [row for row in taught.sample if done[row]]:
        right = int(np.sum(predictions.labels[sample, 0] == taught.labels[sample]))
        at_first = int(np.sum(predictions.zero_shot[sample] == taught.labels[sample]))
        report['sample'] = dict(images=len(sample), right=right, right_zero_shot=at_first)
        report['sample']['interval'] = wilson_interval(right, len(sample))
    if labels and (known := ((labels.values != UNLABELLED) & ~taught.given)[done]).any():
        truth = labels.values[done][known]
        report['accuracy'] = _score(truth, before[known], after[known], classes)
    return report


def wilson_interval(right: int, images: int) -> list[float]:
    """The 95% confidence interval of the accuracy, in percent."""
    return [100 * float(end) for end in binomtest(right, images).proportion_ci(method='wilson')]


def _score(
    truth: np.ndarray, before: np.ndarray, after: np.ndarray, classes: Sequence[str]
) -> dict[str, Any]:
    def accuracies(rows: np.ndarray | slice) -> dict[str, float]:
        return dict(
            images=len(truth[rows]),
            zero_shot=accuracy(before[rows], truth[rows]),
            adapted=accuracy(after[rows], truth[rows]),
        )

    pairs = Counter(zip(truth.tolist(), after.tolist(), strict=True))
    return dict(
        accuracies(slice(None)),
        interval=wilson_interval(int(np.sum(after == truth)), len(truth)),
        corrected=int(np.sum((before != truth) & (after == truth))),
        spoilt=int(np.sum((before == truth) & (after != truth))),
        classes=[dict(label=classes[c], **accuracies(truth == c)) for c in np.unique(truth)],
        confusion=[
            dict(label=classes[true], predicted=classes[predicted], images=images)
            for (true, predicted), images in sorted(pairs.items())
        ],
    )
