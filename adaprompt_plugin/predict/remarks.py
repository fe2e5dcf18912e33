"""The lines that close a run of `adaprompt predict`: its doubts, and what it has left out."""

from collections.abc import Iterator

import numpy as np

from ..methods import Method
from ..methods.core.harm import doubt
from ..utils.errors import abridge
from .inputs.true_labels import UNLABELLED
from .job import Job, Plan
from .outputs.report import Report
from .predictions import Predictions
from .review.sample import random_sample


def doubts(job: Job, plan: Plan, model: Method, predictions: Predictions) -> Iterator[str]:
    """Reasons to trust the predictions, or their measured accuracy, less."""
    labels = predictions.zero_shot[predictions.done]
    if not job.keep_order:  # The method saw the images shuffled.
        labels = np.random.default_rng(0).permutation(labels)
    if model.backbone.random_weights:
        yield 'THESE PREDICTIONS COME FROM RANDOM WEIGHTS. Set --pretrained.'
    if not job.no_adapt and not model.updates and (advice := model.idle_advice()):
        yield f'This run never adapted: {advice}'
    if not job.no_adapt and model.updates and (advice := model.harm_advice(labels)):
        yield f'Warning: {advice}'
    if not job.no_adapt and (advice := doubt(model.findings())):
        yield f'Warning: {advice}, with `adaprompt review` or --teach.'
    checked = plan.taught.sample
    if checked and checked != random_sample(predictions, plan.taught)[: len(checked)]:
        yield 'The checked sample was drawn from other files, and says nothing of new ones.'


def omissions(
    job: Job, plan: Plan, model: Method, report: Report, done: np.ndarray
) -> Iterator[str]:
    """What the run was given and did not use. `done` marks the predicted rows."""
    if job.second_pass and not (model.cumulative or model.fits_at_once):
        name = type(model).__name__
        yield f'The second pass was skipped: {name} carries nothing from one image to the next.'
    if others := plan.inputs.passed_over:
        yield f'Passed over as not images: {others.total():,} ({abridge(others)}).'
    if plan.labels and (unlabelled := int((plan.labels.values[done] == UNLABELLED).sum())):
        yield f'Images without a label, left out of the accuracy: {unlabelled:,}.'
    if plan.labels and (unused := plan.labels.unused):
        yield f'Rows of {job.labels} that name none of the images: {abridge(unused, 3)}.'
    replaced = dict.fromkeys(plan.taught.replaced)
    if absent := [row.path or row.place for row in plan.taught.absent if row.path not in replaced]:
        yield f'Rows of {job.teach} that name no image: {abridge(absent, 3)}.'
    if replaced:
        yield f'Changed since {job.teach} labelled them, and so not taught: {abridge(replaced, 3)}.'
    if unreadable := report['unreadable']:
        yield f'Unreadable, and missing from {job.out}: {abridge(unreadable, 3)}.'
