"""A Gaussian process classifier for labels that a person has chosen, and so are no fair sample.

Someone who gives only the mistakes, or only one class, changes how often each answer occurs, but
not what an image of a class looks like. So we fit offsets for that choice and then drop them, as
a case-control study drops its intercept.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.formulas import TINY, ramp

SCALE_DEVIATION = 0.7  # The prior deviation of the factor on the model's own logits, around 1.
LEAST_SCALE = 0.05
MISTAKE_RATE = 0.03  # The share of the labels that are taken to be slips.
FREE = 10.0  # The prior deviation of an offset that may take any value.
SURPRISING = 1.0, 2.5  # So many standard errors between the right answers and those expected.
ONE_SIDED = 0.4, 0.7  # Such a part of the expected right, or wrong, answers is missing.
LOPSIDED = 0.3, 0.7  # So far from the expected mix of classes towards a single class.
NEARLY_ALL = 0.85, 1.0  # So often two of the labels are the same.
MISSED = 1.0, 3.0  # A class without labels was passed over, if it should have had so many.
ITERATIONS = 40


class Selection(NamedTuple):
    """How far the labels seem to be picked by their answers. Every value is from 0 to 1."""

    by_outcome: Tensor  # Only the mistakes, or only the images that were right.
    by_class: Tensor  # Only some of the classes.
    passed_over: Tensor  # (classes,) Those that were left out.
    no_contrast: Tensor  # Only one class or no mistake, which says nothing of where classes end.

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor, shares: Tensor, fair: Tensor) -> 'Selection':
        """`logits` belong to the taught images, and `shares` are the classes' in the folder.

        `fair` says that the taught images cover the folder, so that its classes are theirs.
        """
        confidences, predicted = logits.softmax(dim=-1).max(dim=-1)
        right, expected = (predicted == labels).sum(), confidences.sum()
        errors = (right - expected).abs() / ((confidences * (1 - confidences)).sum() + TINY).sqrt()
        wrong, expected_wrong = len(labels) - right, len(labels) - expected + TINY
        missing = 1 - torch.minimum(right / expected, wrong / expected_wrong)
        by_outcome = ramp(errors, *SURPRISING) * ramp(missing, *ONE_SIDED)

        counts, by_chance = F.one_hot(labels, len(shares)).sum(dim=0), shares @ shares
        matches = (counts / len(labels)).square().sum()
        by_class = ramp((matches - by_chance) / (1 - by_chance + TINY), *LOPSIDED)
        passed_over = (counts == 0) * torch.maximum(ramp(len(labels) * shares, *MISSED), by_class)
        no_contrast = torch.maximum(
            by_class * ramp(matches, *NEARLY_ALL), by_outcome * (wrong == 0)
        )
        by_outcome = torch.where(fair, by_outcome * (1 - by_class), by_outcome.maximum(by_class))
        return cls(by_outcome, *(~fair * part for part in (by_class, passed_over, no_contrast)))


def fit_labels(
    basis: Tensor, logits: Tensor, labels: Tensor, selection: Selection
) -> tuple[Tensor, Tensor]:
    """The most probable `scale` and `weights` of the classifier `scale * logits + basis @ weights`.

    The weights have a standard normal prior, so `basis @ basis.T` is the process's covariance.
    """
    classes = logits.shape[1]
    answers, predicted = (F.one_hot(part, classes) for part in (labels, logits.argmax(dim=-1)))
    # Each of these has one factor, and each class has one offset.
    leeway = SCALE_DEVIATION * (1 - selection.by_outcome)  # Picked labels do not rate the model.
    terms = torch.stack([leeway * logits, FREE * selection.by_outcome * predicted], dim=-1)
    deviations = FREE * torch.maximum(selection.by_class, selection.passed_over)
    unknowns = [logits.new_zeros(size) for size in ((basis.shape[1], classes), 2, classes)]
    weights, factors, offsets = unknowns

    def loss() -> Tensor:
        probabilities = (logits + basis @ weights + terms @ factors + deviations * offsets).softmax(
            -1
        )
        right = (1 - MISTAKE_RATE) * (probabilities * answers).sum(dim=-1, keepdim=True)
        likelihoods = right + MISTAKE_RATE / classes
        slopes = (probabilities - answers) * right / likelihoods
        weights.grad = weights + basis.T @ slopes
        factors.grad = factors + slopes.flatten() @ terms.flatten(0, 1)
        offsets.grad = offsets + deviations * slopes.sum(dim=0)
        return sum(part.square().sum() for part in unknowns) / 2 - likelihoods.log().sum()

    options = dict(max_iter=ITERATIONS, history_size=5, tolerance_change=1e-4)
    torch.optim.LBFGS(unknowns, line_search_fn='strong_wolfe', **options).step(loss)  # type: ignore[arg-type]
    return (1 + leeway * factors[0]).clamp(min=LEAST_SCALE), (1 - selection.no_contrast) * weights
