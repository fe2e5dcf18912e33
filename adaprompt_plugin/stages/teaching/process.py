"""A Gaussian process classifier on top of a method's logits, for labels that a person has picked.

Someone who gives only the mistakes, or only one class, changes how often each answer occurs, but
not what an image of a class looks like. So we fit offsets for that choice and then drop them, as
a case-control study drops its intercept.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.formulas import ramp
from ...ops.similarity import kernel_basis
from .selection import Selection

AMPLITUDE = 5.0  # The prior deviation of what the labels add to a logit.
SURE_SHARE = 0.7  # A model that is sure of every image takes this share off the amplitude.
ENOUGH, ENOUGH_PER_CLASS = 20, 3  # With fewer labels than both, the amplitude is smaller too.
SCALE_DEVIATION = 0.7  # The prior deviation of the factor on the method's logits, around 1.
LEAST_SCALE = 0.05
FREE = 10.0  # The prior deviation of an offset that may take any value.
MISTAKE_RATE = 0.03  # The share of the labels that are taken to be slips.
BOLDNESS, MOST_PER_CLASS = 0.6, 6
ITERATIONS, ROWS = 40, 4096


def fit_process(
    points: Tensor, logits: Tensor, rows: Tensor, labels: Tensor, selection: Selection
) -> tuple[Tensor, Tensor, Tensor]:
    """A factor on `logits`, what to add to them, and a factor that calibrates each image's sum.

    `rows` are the taught ones among the embeddings `points`.
    """
    classes, confidence = logits.shape[1], logits.softmax(dim=-1).amax(dim=-1).mean()
    per_class, basis = len(labels) / classes, kernel_basis(points[rows])
    most = AMPLITUDE * min(1, max(len(labels) / ENOUGH, (per_class / ENOUGH_PER_CLASS) ** 0.5))
    amplitude = most * (1 - SURE_SHARE * ramp(confidence, 0.5, 1))
    scale, weights = most_probable(amplitude * basis(points[rows]), logits[rows], labels, selection)
    parts = [(part @ weights, part.square().sum(dim=-1)) for part in map(basis, points.split(ROWS))]
    change, explained = map(torch.cat, zip(*parts, strict=True))

    # Among many classes, the most probable fit is too timid near the labels.
    boldness = BOLDNESS * min(per_class, MOST_PER_CLASS) ** 0.5 * (1 - 2 / classes)
    contrast = 1 - selection.no_contrast
    return scale, contrast * amplitude * change, 1 + contrast * boldness * explained[:, None]


def most_probable(
    basis: Tensor, logits: Tensor, labels: Tensor, selection: Selection
) -> tuple[Tensor, Tensor]:
    """The `scale` and `weights` of the classifier `scale * logits + basis @ weights`.

    All the unknowns are scaled to have a standard normal prior.
    """
    classes = logits.shape[1]
    answers, predicted = (F.one_hot(part, classes) for part in (labels, logits.argmax(dim=-1)))
    leeway = SCALE_DEVIATION * (1 - selection.by_outcome)  # Picked labels do not rate the method.
    # Each of these terms has one factor, and each class has one offset.
    terms = torch.stack([leeway * logits, FREE * selection.by_outcome * predicted], dim=-1)
    deviations = FREE * torch.maximum(selection.by_class, selection.passed_over)
    unknowns = [logits.new_zeros(size) for size in ((basis.shape[1], classes), 2, classes)]
    weights, factors, offsets = unknowns

    def loss() -> Tensor:
        total = logits + basis @ weights + terms @ factors + deviations * offsets
        probabilities = total.softmax(dim=-1)
        right = (1 - MISTAKE_RATE) * (probabilities * answers).sum(dim=-1, keepdim=True)
        likelihoods = right + MISTAKE_RATE / classes
        slopes = (probabilities - answers) * right / likelihoods
        weights.grad = weights + basis.T @ slopes
        factors.grad = factors + slopes.flatten() @ terms.flatten(0, 1)
        offsets.grad = offsets + deviations * slopes.sum(dim=0)
        return sum(part.square().sum() for part in unknowns) / 2 - likelihoods.log().sum()

    torch.optim.LBFGS(
        unknowns,
        max_iter=ITERATIONS,
        history_size=5,
        tolerance_change=1e-4,
        line_search_fn='strong_wolfe',
    ).step(loss)
    return (1 + leeway * factors[0]).clamp(min=LEAST_SCALE), weights
