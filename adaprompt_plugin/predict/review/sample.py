"""The random sample of a review, whose labels tell the accuracy."""

from more_itertools import unique_everseen

from ...upgrades.old_files import former_sample_order
from ..inputs.taught import Taught
from ..predictions import Predictions

SAMPLE = 100  # Of a small folder, a fifth.


def random_sample(predictions: Predictions, taught: Taught) -> list[int]:
    """In the order of their fingerprints, so that the next page asks for the same pictures."""
    content = predictions.fingerprints.__getitem__
    rows = sorted(set(predictions.rows()).difference(taught.to_teach))
    ordered = sorted(unique_everseen(rows, content), key=content)
    if (checked := taught.sample) != ordered[: len(checked)]:
        # A sample that an earlier release drew goes on in its own order.
        by_name = former_sample_order(rows, predictions.paths)
        ordered = by_name if checked == by_name[: len(checked)] else ordered
    return ordered[: min(SAMPLE, int(predictions.done.sum()) // 5)]
