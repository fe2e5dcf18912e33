"""Choosing the images that are most worth a label."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...ops.formulas import TINY
from ...ops.neighbours import distinct, last_copies
from ...ops.similarity import LABEL_NOISE, Clusters, kernel
from ...utils.errors import require_count
from .guard import guarded
from .state import State
from .teaching import Teacher

if TYPE_CHECKING:
    from .base import Method

CANDIDATES = 3000  # A larger set is sampled, since each choice takes quadratic time.
POWER_PER_LABEL = 0.04
BLIND_SPOTS = 0.4  # A model can be wrong where it is sure, so no image counts as certain.
MOST_CHOSEN = 500  # Further suggestions are simply the most uncertain images.


def suggest(
    model: 'Method', inputs: Tensor, count: int, fingerprints: Sequence[str] = ()
) -> Tensor:
    """The rows of `inputs` that are most worth labelling, best first. The model is unchanged."""

    def choose(inputs: Tensor) -> Tensor:
        saved, features = State(model).get(), model.plain_view(inputs)
        # Fitting a method that tunes the image tower would take as long as a run.
        fits = model.fits_at_once and not model.tunes_image_tower
        logits = model.fit(inputs) if fits else model.predict(inputs)
        unique, rows = distinct(features)  # Copies would be neighbours, and hide the clusters.
        points = Clusters(unique, model.text_logits(unique)).points[rows]
        State(model).set(saved)
        known = Teacher(model).labels_of(inputs, fingerprints).to(features.device) >= 0
        return most_worth_a_label(points, logits, known, count)

    require_count('count', count, least=0)
    if not len(inputs):
        return torch.empty(0, dtype=torch.long)
    return guarded(model, choose, inputs, learn=False).cpu()


def most_worth_a_label(points: Tensor, logits: Tensor, known: Tensor, count: int) -> Tensor:
    """Greedily pick close calls whose labels most reduce the variance of uncertain images.

    `points` are the images' `Clusters.points`, and `known` says which have been taught.
    """
    rows = torch.arange(len(points), device=points.device)
    unique = (last := last_copies(points)) == rows
    probabilities = logits.softmax(dim=-1)
    uncertainty = 1 + BLIND_SPOTS - probabilities.square().sum(dim=-1)
    top = probabilities.topk(2).values
    closeness = 1 - top[:, 0] + top[:, 1] + BLIND_SPOTS
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).to(rows.device)
    candidates = order[(unique & ~known)[order]][:CANDIDATES]
    asked, answered = points[candidates], points[last[known].unique()][:CANDIDATES]

    noise = LABEL_NOISE * torch.eye(len(answered), device=rows.device)
    across = kernel(answered, asked)
    explained = across.T @ torch.linalg.solve(kernel(answered, answered) + noise, across)
    covariance, chosen = kernel(asked, asked) - explained, rows[:0]
    for _ in range(min(count, MOST_CHOSEN, len(candidates))):
        variances = covariance.diagonal() + LABEL_NOISE
        influence = uncertainty[candidates] @ covariance.square() / variances
        # The first labels have to explore the folder. Later ones mostly put their own image right.
        power = POWER_PER_LABEL * (len(answered) + len(chosen))
        worth = (influence + TINY).log() + power * closeness[candidates].log()
        worth = worth.index_fill(0, chosen, -torch.inf)
        chosen = torch.cat([chosen, (best := worth.argmax())[None]])
        covariance -= torch.outer(covariance[best], covariance[best] / variances[best])

    chosen = candidates[chosen]
    rest = (closeness + 2 * unique).index_fill(0, chosen, -1).masked_fill(known, -1)
    ranked = rest.argsort(descending=True, stable=True)[: int((rest >= 0).sum())]
    return torch.cat([chosen, ranked])[:count]
