"""Forecasts that decide when to teach and when to audit. The bound holds however wrong they are.

A doubt is the chance that the model's label for a picture is wrong.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, softmax

from .audit import PRIOR, Evidence, stakes_around

LEAST_DOUBT = 0.003  # No model is as sure as it says.
SLOPE_SPREAD, SHIFT_SPREAD = 0.2, 0.7  # How far a model's log-odds may be off, before any answer.
LUCK = 0.1, 0.35, 0.7  # A forecast averages these quantiles. An early audit still finds mistakes.
LEARNING = 0.3  # The mistakes fall with this power of the number of taught labels.
GROUPS, TIMES = 12, 40  # How finely a forecast divides the pictures and the audit.
STAKES = 0.15, 0.3, 0.5, 0.7, 0.85, 0.97
PIVOTS = 1, 0.1, 0.03, 0.01  # Above such a doubt, a picture is drawn sooner than the others.
BOOST = 0.7  # The power of the doubt that a weight follows.
UNIT_WEIGHT = 4


class Calibration:
    """What answers that the model had not seen say about its doubts.

    We take the true log-odds of a mistake to be a slope times the model's, plus a shift, and keep
    a posterior over a grid of the two.
    """

    def __init__(self, doubts: np.ndarray, wrong: np.ndarray, weights: np.ndarray) -> None:
        slopes, shifts = np.meshgrid(np.linspace(-2.5, 2.5, 11), np.linspace(-3, 3, 25))
        prior = -(slopes**2 + shifts**2).reshape(-1) / 2
        self._slopes = np.exp(SLOPE_SPREAD * slopes).reshape(-1, 1)
        self._shifts = SHIFT_SPREAD * shifts.reshape(-1, 1)
        odds = self._slopes * _log_odds(doubts) + self._shifts
        self._posterior = softmax(prior + (wrong * odds - np.logaddexp(0, odds)) @ weights)

    def applied(self, doubts: np.ndarray) -> np.ndarray:
        slope, shift = self._posterior @ self._slopes, self._posterior @ self._shifts
        return expit(slope * _log_odds(doubts) + shift)

    def scenarios(self, doubts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Each group's chance of a mistake (3, groups) if we are lucky, middling and unlucky."""
        chances = expit(self._slopes * _log_odds(doubts) + self._shifts)
        order = (chances @ counts).argsort()
        return chances[order[self._posterior[order].cumsum().searchsorted(LUCK)]]


class Plan(NamedTuple):
    """Teach `lessons` more answers, and then audit. The two take about `answers` together."""

    answers: float
    lessons: int
    stake: float = STAKES[2]
    pivot: float = PIVOTS[0]


def weights_for(doubts: np.ndarray, pivot: float | np.ndarray) -> np.ndarray:
    return np.rint(UNIT_WEIGHT * np.maximum(doubts / pivot, 1) ** BOOST).astype(int)


def best_plan(
    doubts: np.ndarray, calibration: Calibration, allowed: float, risk: float, taught: int
) -> Plan:
    """The cheapest way to show that at most `allowed` of these unanswered pictures are wrong."""
    by_hand = int(min(len(doubts), max(0, np.ceil(len(doubts) - allowed))))
    best, doubts = Plan(by_hand, by_hand), np.sort(doubts)[::-1]
    lessons = 0
    while allowed >= 0 and lessons < best.answers:
        # Lessons settle the most doubtful pictures, and make the model better on the others.
        counts, means = _grouped(doubts[lessons:])
        chances = (
            calibration.scenarios(means, counts)
            * ((taught + 20) / (taught + 20 + lessons)) ** LEARNING
        )
        for pivot in PIVOTS:
            weights = weights_for(means, pivot)
            stakes = np.array([stakes_around(stake) for stake in STAKES])
            start = np.log(PRIOR * risk)
            draws = _draws(counts, chances, weights / weights.min(), allowed, stakes, start)
            if lessons + draws.min() < best.answers:
                best = Plan(lessons + draws.min(), lessons, STAKES[draws.argmin()], pivot)
        lessons += max(10, lessons // 2)
    return best


def draws_left(
    evidence: Evidence, doubts: np.ndarray, calibration: Calibration, allowed: float
) -> float:
    """About how many more draws show that at most `allowed` of an audit's files are wrong.

    `doubts` has one for each place in the audit.
    """
    audit, waiting = evidence.audit, evidence.waiting
    if allowed < 0 or not waiting.any():
        return np.inf
    total = allowed + 1 + evidence.found(evidence.wrong)
    start = audit.log_wealth(evidence.mistakes(evidence.wrong), total)[:, -1] + np.log(audit.risk)
    order = doubts[waiting].argsort()[::-1]
    counts, means = _grouped(doubts[waiting][order])
    _, boosts = _grouped(audit.boosts[waiting][order])
    copies = audit.copies[waiting].mean()
    elapsed = copies * (1 / audit.undrawn[: evidence.draws]).sum()
    chances, stakes = calibration.scenarios(means, counts), stakes_around(audit.stake)[None]
    return _draws(counts, chances, boosts, allowed / copies, stakes, start, elapsed).item()


def _draws(
    counts: np.ndarray,
    chances: np.ndarray,
    boosts: np.ndarray,
    allowed: float,
    stakes: np.ndarray,
    start: np.ndarray,
    elapsed: float = 0,
) -> np.ndarray:
    """For each row of `stakes`, the draws until the expected log-wealth rises from `start` to 0.

    We let each picture be drawn after an exponential time whose rate is its boost. The wealth then
    grows at the stake times the mistakes that the hypothesis leaves undrawn.
    """
    times = np.geomspace(0.3 / (counts @ boosts), 5, TIMES)
    drawn = -np.expm1(-boosts[:, None] * times)
    mistakes = chances * counts  # (scenarios, groups)
    found = mistakes @ drawn  # (scenarios, times)
    waited = mistakes @ (times - drawn / boosts[:, None])
    gain = (allowed + 1 + found) * times - waited + found * elapsed
    costs = np.log1p(-stakes[..., None, None] / boosts)  # (plans, stakes, 1, groups)
    logs = start[:, None, None] + stakes[..., None, None] * gain + (costs * mistakes) @ drawn
    wealth = np.maximum.accumulate(np.logaddexp.reduce(logs, axis=1), axis=-1)
    draws, by_hand = counts @ drawn, max(1, counts.sum() - allowed)
    needed = np.empty(wealth.shape[:2])
    for index in itertools.product(*map(range, needed.shape)):
        needed[index] = min(by_hand, np.interp(0, wealth[index], draws, right=by_hand))
    # An audit that goes badly is given up, which limits the cost of the unlucky scenario.
    return np.minimum(needed, 3 * needed[:, 1:2]).mean(axis=1)


def _grouped(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sizes and means of consecutive groups, of which the first are the smallest."""
    starts = np.unique((len(values) * (np.arange(GROUPS) / GROUPS) ** 2).astype(int))
    counts = np.diff(starts, append=len(values))
    return counts, np.add.reduceat(values, starts) / counts


def _log_odds(doubts: np.ndarray) -> np.ndarray:
    return logit(np.clip(doubts + LEAST_DOUBT, 0, 1 - LEAST_DOUBT))
