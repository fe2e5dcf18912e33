"""`adaprompt predict --target`: the labels that a review wrote, and their bound."""

from typing import Any

import numpy as np

from ..utils.errors import UserError
from .inputs.true_labels import UNLABELLED, class_finder
from .outputs.report import commonest
from .predictions import Predictions
from .review.loop import check_target
from .review.table import ReviewTable, read_review_table


def reviewed_table(path: str | None, target: float) -> ReviewTable:
    check_target(target)
    if not (table := read_review_table(path) if path else None):
        raise UserError(
            '--target reports the bound of a review. Give --teach the labels.csv from the project '
            'folder of adaprompt review.'
        )
    return table


def keep_reviewed_labels(table: ReviewTable, predictions: Predictions) -> None:
    """The bound holds for the review's labels, and not for those of a model that is fitted anew."""
    find_class = class_finder(predictions.classes)
    for row, name in table.verdict(predictions.fingerprints).labels.items():
        if name is not None:
            predictions.kept[row] = find_class(name)


def review_figures(table: ReviewTable, target: float, predictions: Predictions) -> dict[str, Any]:
    """The report's entry `review`. The predictions must have the user's answers by now."""
    rows = predictions.rows()
    verdict = table.verdict([predictions.fingerprints[row] for row in rows])
    answers = predictions.taught[rows]
    labels = np.where(answers == UNLABELLED, predictions.labels[rows, 0], answers)
    return dict(
        target=target,
        bound=verdict.bound,
        reached=verdict.bound >= target,
        unreviewed=len(rows) - len(verdict.labels),
        commonest=commonest(labels, verdict.bound, predictions.classes),
        classes=[
            dict(label=name, images=images, checked=checked, precision=precision, recall=recall)
            for name, images, checked, precision, recall in verdict.classes
        ],
    )
