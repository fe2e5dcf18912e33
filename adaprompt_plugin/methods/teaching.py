"""A user's labels: taking them, and choosing the images that are most worth one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..likeness import LABEL_NOISE, kernel, places
from ..neighbours import last_copies
from ..stages.chain import StageChain

CANDIDATES = 3000  # Of a larger set, a random sample: each choice takes their number squared.
MOST_CHOSEN = 500  # Further suggestions are simply the most doubtful images.


def cannot_be_taught(name: str) -> UserError:
    return UserError(f'{name} cannot learn from labels. Use the method auto, which can.')


def require_teachable(model: Any) -> StageChain:
    chain = model.stage_chain
    fixed_features = not model.tunes_image_tower and model.views == 1
    if not (chain and chain.lessons and fixed_features and model.keeps_what_it_learns):
        raise cannot_be_taught(type(model).__name__)
    return chain


def teach(model: Any, labels: Any, fingerprints: Sequence[str], features: Tensor) -> Tensor:
    chain, classes = require_teachable(model), len(model.classes)
    try:
        labels = torch.as_tensor(labels, device=features.device)
    except (TypeError, ValueError, RuntimeError):
        labels = torch.empty(0)
    whole = not labels.is_floating_point() and labels.dtype != torch.bool
    if (
        not whole
        or labels.shape != features.shape[:1]
        or ((labels < 0) | (labels >= classes)).any()
    ):
        raise UserError(
            f'Give one class number from 0 to {classes - 1} for each of the {len(features)} images.'
        )
    given: dict[str, int] = {}
    for row, (fingerprint, label) in enumerate(zip(fingerprints, labels.tolist(), strict=False)):
        if fingerprint and given.setdefault(fingerprint, label) != label:
            raise UserError(
                f'Image {row} is a copy of an earlier one with another label. Keep one.'
            )
    assert chain.lessons
    chain.lessons.add(features, labels.long(), fingerprints or [''] * len(features))
    model.updates += 1
    return model.refit_stages()


def most_worth_a_label(
    features: Tensor, text_logits: Tensor, logits: Tensor, known: Tensor, count: int
) -> Tensor:
    """Rows, each the one whose label would most lower the variance of the doubtful images.

    `known` says which of the images have been taught.
    """
    rows = torch.arange(len(features), device=features.device)
    unique = last_copies(features) == rows
    doubt = 1 - (logits / 2).softmax(dim=-1).square().sum(dim=-1)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).to(rows.device)
    candidates = order[(unique & ~known)[order]][:CANDIDATES]
    points = places(features, text_logits)
    asked, answered = points[candidates], points[known][:CANDIDATES]

    noise = LABEL_NOISE * torch.eye(len(answered), device=rows.device)
    across = kernel(answered, asked)
    explained = across.T @ torch.linalg.solve(kernel(answered, answered) + noise, across)
    covariance, chosen = kernel(asked, asked) - explained, rows[:0]
    for _ in range(min(count, MOST_CHOSEN, len(candidates))):
        variances = covariance.diagonal() + LABEL_NOISE
        worth = (doubt[candidates] @ covariance.square() / variances).index_fill(0, chosen, -1)
        chosen = torch.cat([chosen, (best := worth.argmax())[None]])
        covariance -= torch.outer(covariance[best], covariance[best] / variances[best])

    chosen = candidates[chosen]
    rest = (doubt + unique).index_fill(0, chosen, -1).masked_fill(known, -1)
    ranked = rest.argsort(descending=True, stable=True)[: int((rest >= 0).sum())]
    return torch.cat([chosen, ranked])[:count]
