"""An audit: frozen labels, checked in a random order. docs/methods/bound.md has the argument."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from .answers import Pictures, Sheet

RISK = 0.05  # All the audits of a review share this chance of a false bound.
PRIOR = np.array([0.15, 0.6, 0.17, 0.08])  # The share of the first unit of wealth at each stake.


def stakes_around(stake: float) -> np.ndarray:
    """The planned stake, with a bolder one and two more careful ones in case the plan is wrong."""
    return np.array([(1 + stake) / 2, stake, stake / 2, stake / 5])


@dataclass(frozen=True, eq=False)
class Audit:
    """The pictures that were unanswered when the labels were frozen, in the order of drawing.

    Args:
        weights: Whole numbers. A picture's chance to come next goes with weight times copies.
        risk: This audit's part of `RISK`.
        stake: From 0 to just under 1. It is the share of the wealth that a mistake can cost.
    """

    fingerprints: list[str]
    labels: np.ndarray
    copies: np.ndarray
    weights: np.ndarray
    risk: float
    stake: float

    @classmethod
    def shuffled(cls, unordered: Self, generator: np.random.Generator) -> Self:
        """Sorting by exponential waiting times draws without replacement at the given rates."""
        rates = unordered.weights * unordered.copies
        order = (generator.exponential(size=len(rates)) / rates).argsort()
        arrays = (part[order] for part in (unordered.labels, unordered.copies, unordered.weights))
        labels, copies, weights = arrays
        fingerprints = [unordered.fingerprints[place] for place in order]
        return cls(fingerprints, labels, copies, weights, unordered.risk, unordered.stake)

    @cached_property
    def places(self) -> dict[str, int]:
        return {fingerprint: place for place, fingerprint in enumerate(self.fingerprints)}

    @cached_property
    def classes(self) -> set[str]:
        return set(self.labels)

    @cached_property
    def boosts(self) -> np.ndarray:
        """The weights, scaled so that the least is 1."""
        return self.weights / self.weights.min()

    @cached_property
    def undrawn(self) -> np.ndarray:
        """The total of boost times copies that is left before each draw."""
        return (self.boosts * self.copies)[::-1].cumsum()[::-1]

    def log_wealth(self, mistakes: np.ndarray, total: float) -> np.ndarray:
        """The result (stakes, draws + 1) of betting against `total` or more wrong files.

        `mistakes` says which of the first draws were wrong.
        """
        first, stakes = slice(len(mistakes)), stakes_around(self.stake)[:, None]
        wrong = mistakes * self.copies[first]
        left = np.maximum(total - (wrong.cumsum() - wrong), 0)
        share = np.minimum(left / self.undrawn[first], 1)
        steps = np.log1p(-stakes * mistakes / self.boosts[first]) - np.log1p(-stakes * share)
        return np.hstack([np.log(PRIOR)[:, None], steps]).cumsum(axis=1)

    def most_wrong(self, mistakes: np.ndarray) -> int:
        """The largest number of wrong files that the first draws have never ruled out."""

        def is_ruled_out(total: int) -> bool:
            wealth = np.logaddexp.reduce(self.log_wealth(mistakes, total))
            return bool(wealth.max() >= -np.log(self.risk))

        return bisect_left(range(self.copies.sum() + 1), True, key=is_ruled_out) - 1


class Placement:
    """Where an audit's pictures are in a folder, which may have changed since the audit began."""

    def __init__(self, audit: Audit, pictures: Pictures) -> None:
        self.audit = audit
        self.rows = np.array([pictures.rows.get(key, -1) for key in audit.fingerprints], int)
        there = self.rows >= 0
        self.labels = np.full(len(pictures), None, object)
        self.labels[self.rows[there]] = audit.labels[there]
        self.copies = np.zeros(len(pictures), int)  # Later copies are not vouched for.
        self.copies[self.rows[there]] = audit.copies[there]
        self.copies = np.minimum(self.copies, pictures.copies)

    def frozen(self, guesses: np.ndarray) -> np.ndarray:
        """The frozen labels, and `guesses` for the pictures that have none."""
        return np.where(self.copies > 0, self.labels, guesses)


class Evidence:
    """What the answers so far say about an audit's labels."""

    def __init__(self, placement: Placement, sheet: Sheet) -> None:
        self.placement, self.sheet, self.audit = placement, sheet, placement.audit
        places = self.audit.places
        given = {places[key]: answer for key, answer in sheet.answers.items() if key in places}
        self.places = np.array(list(given), int)
        self.answers, self.labels = (
            np.array(list(given.values()), object),
            self.audit.labels[self.places],
        )
        self.wrong = self.answers != self.labels
        # A picture that left the folder unanswered cannot be checked, and counts as a mistake.
        self.lost = placement.rows < 0
        self.lost[self.places] = False
        self.waiting = ~self.lost
        self.waiting[self.places] = False
        # Only the unbroken run of answered draws is a random sample.
        self.draws = int(np.append(self.waiting, True).argmax())

    def mistakes(self, counted: np.ndarray) -> np.ndarray:
        """Which draws were mistakes, if `counted` says so for each of the answered pictures."""
        mistakes = self.lost.copy()
        mistakes[self.places] = counted
        return mistakes[: self.draws]

    def found(self, counted: np.ndarray) -> int:
        return int(self.audit.copies[self.places[counted]].sum())

    def most_unfound(self, counted: np.ndarray) -> int:
        """A bound on the unanswered files whose frozen label is a mistake of the counted kind."""
        return max(0, self.audit.most_wrong(self.mistakes(counted)) - self.found(counted))

    @cached_property
    def most_wrong(self) -> int:
        return self.most_unfound(self.wrong)

    def covered(self, guesses: np.ndarray) -> np.ndarray:
        """For each picture, how many unanswered files still have their frozen label."""
        return self.placement.copies * (self.sheet.unanswered & (guesses == self.placement.labels))


def accuracy_bound(sheet: Sheet, guesses: np.ndarray, evidence: Evidence | None) -> float:
    """In percent. A file counts as wrong unless it is checked or an audit vouches for it."""
    right = sheet.files(sheet.checked)
    if evidence:
        right += max(0, int(evidence.covered(guesses).sum()) - evidence.most_wrong)
    return 100 * right / len(sheet.pictures.of_file)
