"""Whether a method differs from its baseline: a paired t-test over seeds, where one can be made."""

from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from .results import Entry

LEVEL = 0.05
ROUNDING = 1e-9  # Differences that vary by less are the same.


class Verdict(NamedTuple):
    p: float | None = None
    arrow: str = ''  # The direction of the difference, if it is significant.
    obstacle: str = ''  # Why there is no p.


def paired_test(entry: Entry, metric: str, domain: str | None) -> Verdict:
    baseline = entry.tested_against
    if not baseline or not baseline.records:
        return Verdict(obstacle='no baseline')
    ours, theirs = entry.per_seed(metric, domain), baseline.per_seed(metric, domain)
    differences = (ours - theirs).dropna()
    if any(
        _images(entry, run, domain) != _images(baseline, run, domain) for run in differences.index
    ):
        return Verdict(obstacle='other images')
    if len(differences) < 2:
        return Verdict(obstacle='fewer than two seeds')
    if np.ptp(differences) < ROUNDING:
        return Verdict(obstacle='the same difference for every seed')
    p = float(stats.ttest_1samp(differences, 0).pvalue)
    return Verdict(p, '' if p >= LEVEL else '↑' if differences.mean() > 0 else '↓')


def _images(entry: Entry, run: int, domain: str | None) -> dict[str, list[Any]]:
    """For each domain, the settings that decide which images the run saw."""
    return {
        name: [
            scores['images'],
            record['settings']['data'].get(name),
            record['settings']['protocol'].get('classes'),
            *map(record['settings'].get, ('seed', 'order', 'sampler')),
        ]
        for record in filter(None, entry.runs[run])
        for name, scores in record['domains'].items()
        if domain in (name, None)
    }
