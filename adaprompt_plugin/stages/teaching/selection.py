"""Recognises labels that a person has picked by their answers, and so are no fair sample."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.formulas import TINY, ramp
from ...ops.recognition import label_shares
from ...ops.similarity import kernel_basis

SURPRISING = 1.0, 2.5  # So many standard errors lie between the right answers and those expected.
ONE_SIDED = 0.4, 0.7  # Such a part of the expected right, or wrong, answers is missing.
LOPSIDED = 0.3, 0.7  # So far from the expected mix of classes towards a single class.
NEARLY_ALL = 0.85, 1.0  # So often two of the labels are the same.
MISSED = 1.0, 3.0  # A class without labels was passed over, if it should have had so many.
FEWEST_TO_COVER = 15
REMOTE = 0.2  # This part of a folder, the farthest from the labels, shows whether they cover it.
DRAWS, HANDICAP, SAMPLE = 4, 0.95, 4096  # The random rows, which are a few less, and their judges.
SHIFT_ROUNDS, SHARPNESS = 10, 4


class Selection(NamedTuple):
    """How the labels seem to be picked. Every value is from 0 to 1."""

    by_outcome: Tensor  # Only the mistakes, or only right ones. It is never below `by_class`.
    by_class: Tensor  # Only some of the classes.
    passed_over: Tensor  # (classes,) Those that were left out.
    no_contrast: Tensor  # Only one class or no mistake, which says nothing of where classes end.
    least_shares: Tensor  # (classes,) The part of the images that classes without labels keep.

    @classmethod
    def of(cls, points: Tensor, logits: Tensor, rows: Tensor, labels: Tensor) -> 'Selection':
        """`rows` are the taught ones among the embeddings `points`. `logits` were not taught."""
        confidences, predicted = logits[rows].softmax(dim=-1).max(dim=-1)
        right, expected = (predicted == labels).sum(), confidences.sum()
        errors = (right - expected).abs() / ((confidences * (1 - confidences)).sum() + TINY).sqrt()
        wrong, expected_wrong = len(labels) - right, len(labels) - expected + TINY
        missing = 1 - torch.minimum(right / expected, wrong / expected_wrong)
        by_outcome = ramp(errors, *SURPRISING) * ramp(missing, *ONE_SIDED)

        shares = logits.softmax(dim=-1).mean(dim=0)
        counts, by_chance = F.one_hot(labels, len(shares)).sum(dim=0), shares @ shares
        matches = (counts / len(labels)).square().sum()
        by_class = ramp((matches - by_chance) / (1 - by_chance + TINY), *LOPSIDED)
        passed_over = (counts == 0) * torch.maximum(ramp(len(labels) * shares, *MISSED), by_class)
        no_contrast = (by_class * ramp(matches, *NEARLY_ALL)).maximum(by_outcome * (wrong == 0))

        # If the taught images cover the folder, their classes are simply the folder's.
        fair = covers_folder(points, rows)
        by_outcome = torch.where(fair, by_outcome * (1 - by_class), by_outcome.maximum(by_class))
        by_class, passed_over, no_contrast = (
            ~fair * x for x in (by_class, passed_over, no_contrast)
        )

        # A class without labels keeps its images, unless a fair sample should have met it.
        kept = torch.maximum(passed_over, (counts == 0) * (-len(labels) * shares).exp())
        least_shares = (1 - no_contrast) * kept * label_shares(logits).clamp(max=1 / len(shares))
        return cls(by_outcome, by_class, passed_over, no_contrast, least_shares)

    def keeping_shares(self, logits: Tensor) -> Tensor:
        """The logits, with each class raised until it gets about its least share of the images."""
        least, shift = (self.least_shares * len(logits)).log(), torch.zeros_like(logits[0])
        for _ in range(SHIFT_ROUNDS):
            counts = (SHARPNESS * (logits + shift)).log_softmax(dim=-1).logsumexp(dim=0)
            shift = (shift + (least - counts) / SHARPNESS).clamp(min=0)
        return logits + shift


def covers_folder(points: Tensor, rows: Tensor) -> Tensor:
    """Whether the taught rows reach the folder's remote parts as well as random rows would."""
    if not FEWEST_TO_COVER <= len(rows) < (1 - REMOTE) * len(points):
        return torch.zeros((), dtype=torch.bool, device=points.device)
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(0)).to(rows.device)
    sample, count = points[order[:SAMPLE]], int(HANDICAP * len(rows))

    def reach(centres: Tensor) -> Tensor:
        return kernel_basis(points[centres])(sample).square().sum(dim=-1).quantile(REMOTE)

    by_chance = sum(reach(order.roll(draw * count)[:count]) for draw in range(DRAWS)) / DRAWS
    return reach(rows) >= by_chance
