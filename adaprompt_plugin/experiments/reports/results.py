"""Results arranged for a report: a section holds entries, and an entry one run for each seed."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure
from more_itertools import first, map_reduce

from ...config.defaults import differences
from ...evaluation.record import Record, summarise
from .timing import Timing
from .titles import ZERO_SHOT, method_title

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

    @property
    def printed(self) -> str:
        return '' if self.mean is None else format(self.mean, self.style)

    def __str__(self) -> str:
        std = '' if self.std is None else f' ± {self.std:{self.style.lstrip("+")}}'
        return f'{self.printed}{std} {self.remark}'.strip()


@dataclass(frozen=True)
class Compared(Statistic):
    """A statistic with its rank in its column, and its significance test against a baseline."""

    rank: int = 0  # 1 for the best, 2 for the second.
    p: float | None = None
    arrow: str = ''

    def __str__(self) -> str:
        return f'{super().__str__()} {self.arrow}'.strip()


class Piece(NamedTuple):
    """One table or figure."""

    name: str  # Ends the name of its files.
    caption: str
    content: pd.DataFrame | Figure
    notes: list[str]
    whole: pd.DataFrame | None = None  # For the CSV file, where the table shows only some rows.


@dataclass
class Entry:
    """The results of one method under one condition."""

    method: str
    condition: str
    runs: list[Run]
    baseline: 'Entry | None' = None
    method_number: int = 0  # The section sets this field and the following ones.
    has_fewer_images: bool = False
    title: str = ''  # The method's name in a paper's table.
    tested_against: 'Entry | None' = None
    grid: 'Grid | None' = None  # The grid that chose its options, if any did.

    def __post_init__(self) -> None:
        self.records = [record for run in self.runs for record in run if record]
        self.hardware = {record['hardware'] for record in self.records}
        self.domains_by_seed = [_domains_of(run) for run in self.runs]
        self.set_timing(Timing(self.records))
        sizes = (scores['images'] for run in self.domains_by_seed for scores in run.values())
        self.images_per_domain = max(sizes, default=0)

    def set_timing(self, timing: Timing) -> None:
        self.timing = timing
        self.totals_by_seed = [_totals_of(run, timing) for run in self.runs]

    @property
    def is_timed(self) -> bool:
        return all(self.timing.seconds(record) is not None for record in self.records)

    @property
    def is_open_set(self) -> bool:
        return any('auroc' in record for record in self.records)

    @property
    def label(self) -> str:
        return f'{self.method} {FEWER_IMAGES}' if self.has_fewer_images else self.method

    @property
    def titled_label(self) -> str:
        return self.label.replace(self.method, self.title, 1)

    @cached_property
    def conflict(self) -> str | None:
        """A setting in which its runs differ, although only seed and corruption may."""
        seen: dict[str, str] = {}
        for record in self.records:
            if key := _difference(self.records[0], record):
                return key
            for domain, fingerprint in record['settings']['data'].items():
                if seen.setdefault(domain, fingerprint) != fingerprint:
                    return f'the images of {domain}'
        return None

    def is_same_as(self, other: 'Entry') -> bool:
        """Whether the two entries have the same settings, apart from the number of images."""
        both = self.records[:1] + other.records[:1]
        return len(both) == 2 and not _difference(both[0], both[1], 'protocol.limit')

    def per_seed(self, metric: str = 'accuracy', domain: str | None = None) -> pd.Series:
        """Return each seed's score on one domain or the whole run. A missing result is NaN."""
        found = [run.get(domain) for run in self.domains_by_seed] if domain else self.totals_by_seed
        return pd.Series(
            [None if self.conflict else s and s.get(metric) for s in found], dtype=float
        )

    def statistic(self, metric: str, domain: str | None = None, style: str = '.2f') -> Statistic:
        """`metric` is a key of the scores, or 'gain' for the accuracy over the baseline's."""
        if metric == 'gain':
            if not self.baseline:
                return Statistic(remark='no baseline')
            gains = self.per_seed(domain=domain) - self.baseline.per_seed(domain=domain)
            return Statistic.over(gains, '+.2f')
        if metric in ('seconds', 'milliseconds', 'peak_gib') and len(self.hardware) > 1:
            return Statistic(remark='unlike hardware')
        if metric in ('seconds', 'milliseconds') and not self.is_timed:
            return Statistic(remark='not timed')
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
    named_by_type: bool = False  # Else the user has named the methods.

    def __post_init__(self) -> None:
        self.by_condition = map_reduce(self.entries, lambda entry: entry.condition)
        methods = list(dict.fromkeys(entry.method for entry in self.entries))
        baselines = [entry.baseline for entry in self.entries if entry.baseline]
        timing = Timing([record for entry in self.entries + baselines for record in entry.records])
        for entry in self.entries:
            entry.set_timing(timing)
            most = max(peer.images_per_domain for peer in self.by_condition[entry.condition])
            entry.has_fewer_images = 0 < entry.images_per_domain < most
            entry.method_number = methods.index(entry.method)
        titles = self._titles() if self.named_by_type else {}
        for entry in self.entries:
            entry.title = titles.get(entry.method, entry.method)
        self.test_against(None)

    def test_against(self, name: str | None) -> None:
        """Compare with the named method, or else with the part's baseline, or else zero-shot."""
        for peers in self.by_condition.values():
            chosen = first((peer for peer in peers if name in (peer.method, peer.title)), None)
            zero_shot = first(filter(_is_zero_shot, peers), None)
            for entry in peers:
                entry.tested_against = chosen or entry.baseline or zero_shot
                # The baseline may be that very method, on the entry's own images.
                if chosen and entry.baseline and entry.baseline.is_same_as(chosen):
                    entry.tested_against = entry.baseline

    def _titles(self) -> dict[str, str]:
        """Name the methods as their papers do. Namesakes keep the settings that differ."""
        titles = {e.method: method_title(e.records[0]) for e in self.entries if e.records}
        uses = Counter(titles.values())
        return {
            name: title + ''.join(name.partition(', ')[1:]) * (uses[title] > 1)
            for name, title in titles.items()
        }


def domain_names(entries: Iterable[Entry]) -> list[str]:
    """In the order of the run that has the most."""
    runs = [run for entry in entries for run in entry.domains_by_seed]
    return list(dict.fromkeys(name for run in sorted(runs, key=len, reverse=True) for name in run))


def _is_zero_shot(entry: Entry) -> bool:
    return bool(entry.records) and method_title(entry.records[0]) == ZERO_SHOT


def _difference(one: Record, other: Record, *ignored: str) -> str | None:
    """Return a setting in which two records differ, other than the seed and the domain."""
    free = ('seed', 'dataset.corruptions', *ignored)
    keys = differences(one['settings'], other['settings'])
    return first((key for key in keys if key not in free and not key.startswith('data.')), None)


def _domains_of(run: Run) -> dict[str, Record]:
    return {name: scores for record in run if record for name, scores in record['domains'].items()}


def _totals_of(run: Run, timing: Timing) -> Record | None:
    """None if a stream is missing, since a mean over the others would mislead."""
    if None in run:
        return None
    totals = summarise(_domains_of(run))
    peak = max(record['peak_memory'] for record in run if record) / 2**30
    times = [timing.seconds(record) for record in run if record]
    seconds = math.nan if None in times else sum(filter(None, times))
    milliseconds = 1000 * seconds / totals['images']
    return dict(totals, seconds=seconds, milliseconds=milliseconds, peak_gib=peak)
