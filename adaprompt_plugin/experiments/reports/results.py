"""Results arranged for a report: a section holds entries, and an entry one run for each seed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
from more_itertools import map_reduce

from ...evaluation.record import Record, summarise
from ...settings import differences

FEWER_IMAGES = '†'
Run = list[Record | None]  # The streams of one seed. None stands for one without a result.


@dataclass(frozen=True)
class Statistic:
    """A mean and standard deviation over seeds, or else a remark on why there is none."""

    mean: float | None = None
    std: float | None = None
    remark: str = ''
    style: str = '.2f'

    @classmethod
    def over(cls, seeds: pd.Series, style: str = '.2f') -> 'Statistic':
        if not (found := seeds.count()):
            return cls(remark='missing')
        remark = f'({found} of {len(seeds)} seeds)' if found < len(seeds) else ''
        return cls(seeds.mean(), seeds.std() if found > 1 else None, remark, style)

    def __str__(self) -> str:
        mean = '' if self.mean is None else format(self.mean, self.style)
        std = '' if self.std is None else f' ± {self.std:{self.style.lstrip("+")}}'
        return f'{mean}{std} {self.remark}'.strip()


@dataclass
class Entry:
    """The results of one method under one condition."""

    method: str
    condition: str
    runs: list[Run]
    baseline: 'Entry | None' = None
    method_number: int = 0  # Set by its section, like the next.
    has_fewer_images: bool = False
    grid: 'Grid | None' = None  # If a grid chose its options.

    def __post_init__(self) -> None:
        self.records = [record for run in self.runs for record in run if record]
        self.hardware = {record['hardware'] for record in self.records}
        self.domains_by_seed = [_domains_of(run) for run in self.runs]
        self.totals_by_seed = [_totals_of(run) for run in self.runs]
        sizes = (scores['images'] for run in self.domains_by_seed for scores in run.values())
        self.images_per_domain = max(sizes, default=0)

    @property
    def label(self) -> str:
        return f'{self.method} {FEWER_IMAGES}' if self.has_fewer_images else self.method

    @cached_property
    def conflict(self) -> str | None:
        """A setting in which its runs differ, although only seed and corruption may."""
        seen: dict[str, str] = {}
        for record in self.records:
            for key in differences(self.records[0]['settings'], record['settings']):
                if key not in ('seed', 'dataset.corruptions') and not key.startswith('data.'):
                    return key
            for domain, fingerprint in record['settings']['data'].items():
                if seen.setdefault(domain, fingerprint) != fingerprint:
                    return f'the images of {domain}'
        return None

    def per_seed(self, metric: str = 'accuracy', domain: str | None = None) -> pd.Series:
        """On one domain, or on the whole run. NaN where there is no result."""
        found = [run.get(domain) for run in self.domains_by_seed] if domain else self.totals_by_seed
        return pd.Series([None if self.conflict else s and s[metric] for s in found], dtype=float)

    def statistic(self, metric: str, domain: str | None = None, style: str = '.2f') -> Statistic:
        """`metric` is a key of the scores, or 'gain' for the accuracy over the baseline's."""
        if metric == 'gain':
            if not self.baseline:
                return Statistic(remark='no baseline')
            gains = self.per_seed(domain=domain) - self.baseline.per_seed(domain=domain)
            return Statistic.over(gains, '+.2f')
        if metric in ('seconds', 'milliseconds', 'peak_gib') and len(self.hardware) > 1:
            return Statistic(remark='unlike hardware')
        if self.conflict:
            return Statistic(remark='unlike runs')
        return Statistic.over(self.per_seed(metric, domain), style)


@dataclass
class Grid:
    """Each candidate's results on the validation domains. Its `method` names its values."""

    validation: list[str]
    candidates: list[Entry]
    chosen: int | None


@dataclass
class Section:
    """The entries of one part of an experiment, and the tables and figures to show of them."""

    name: str
    title: str
    show: Sequence[str]
    entries: list[Entry]

    def __post_init__(self) -> None:
        self.by_condition = map_reduce(self.entries, lambda entry: entry.condition)
        methods = list(dict.fromkeys(entry.method for entry in self.entries))
        for entry in self.entries:
            most = max(peer.images_per_domain for peer in self.by_condition[entry.condition])
            entry.has_fewer_images = 0 < entry.images_per_domain < most
            entry.method_number = methods.index(entry.method)


def domain_names(entries: Iterable[Entry]) -> list[str]:
    """In the order of the run that has the most."""
    runs = [run for entry in entries for run in entry.domains_by_seed]
    return list(dict.fromkeys(name for run in sorted(runs, key=len, reverse=True) for name in run))


def _domains_of(run: Run) -> dict[str, Record]:
    return {name: scores for record in run if record for name, scores in record['domains'].items()}


def _totals_of(run: Run) -> Record | None:
    """None if a stream is missing, since a mean over the others would mislead."""
    if None in run:
        return None
    totals = summarise(_domains_of(run))
    peak = max(record['peak_memory'] for record in run if record) / 2**30
    return dict(totals, milliseconds=1000 * totals['seconds'] / totals['images'], peak_gib=peak)
