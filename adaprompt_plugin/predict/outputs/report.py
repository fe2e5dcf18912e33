"""The figures of a run: what was predicted, what adapting changed, and whether that helped."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import binomtest

from ...evaluation.metrics import accuracy, no_better_than_commonest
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
    answers = np.where(taught.checked, taught.labels[: len(done)], predictions.taught)
    if clips := predictions.clips(answers):
        report['clips'] = [
            dict(
                path=clip,
                label=None if label is None else classes[label],
                share=share,
                frames=frames,
            )
            for clip, (label, share, frames) in clips.items()
        ]
    if taught.to_teach:
        report['taught'] = len(taught.to_teach)
    if taught.new_classes:
        report['new_classes'] = taught.new_classes
    if predictions.belonging is not None:
        report['rejected'] = int(np.sum(predictions.rejected & ~taught.checked))
    if sample := [row for row in taught.sample if done[row]]:
        guesses = predictions.zero_shot[sample], predictions.labels[sample, 0]
        report['sample'] = _score_sample(taught.labels[sample], *guesses, classes)
    if taught.after_gap:
        report['sample_after_gap'] = taught.after_gap
    if labels and (known := ((labels.values != UNLABELLED) & ~taught.given)[done]).any():
        truth = labels.values[done][known]
        report['accuracy'] = _score(truth, before[known], after[known], classes)
    return report


def wilson_interval(right: int, images: int) -> list[float]:
    """The 95% confidence interval of the accuracy, in percent."""
    return [100 * float(end) for end in binomtest(right, images).proportion_ci(method='wilson')]


def commonest(labels: np.ndarray, accuracy: float, classes: Sequence[str]) -> dict[str, Any] | None:
    """What giving every image the commonest class would score, beside `accuracy`."""
    if not (counts := np.bincount(labels[labels >= 0])).any():
        return None
    share = 100 * int(counts.max()) / len(labels)
    as_good = no_better_than_commonest(accuracy, share)
    return dict(label=classes[int(counts.argmax())], share=share, does_as_well=as_good)


def _score_sample(
    truth: np.ndarray, before: np.ndarray, after: np.ndarray, classes: Sequence[str]
) -> dict[str, Any]:
    """An answer that names no class counts as a mistake of the model."""
    right = after == truth

    def share(among: np.ndarray) -> dict[str, float] | None:
        if not among.any():
            return None
        low, high = wilson_interval(int(right[among].sum()), int(among.sum()))
        return dict(estimate=accuracy(after[among], truth[among]), low=low, high=high)

    return dict(
        images=len(truth),
        right=int(right.sum()),
        right_zero_shot=int(np.sum(before == truth)),
        without_class=int(np.sum(truth < 0)),
        interval=wilson_interval(int(right.sum()), len(truth)),
        commonest=commonest(truth, accuracy(after, truth), classes),
        classes=[
            dict(
                label=classes[label],
                checked=int(np.sum(truth == label)),
                precision=share(after == label),
                recall=share(truth == label),
            )
            for label in np.union1d(truth[truth >= 0], after)
        ],
    )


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
        commonest=commonest(truth, accuracy(after, truth), classes),
        corrected=int(np.sum((before != truth) & (after == truth))),
        spoilt=int(np.sum((before == truth) & (after != truth))),
        classes=[dict(label=classes[c], **accuracies(truth == c)) for c in np.unique(truth)],
        confusion=[
            dict(label=classes[true], predicted=classes[predicted], images=images)
            for (true, predicted), images in sorted(pairs.items())
        ],
    )
