"""Results arranged for a report: a method under a condition, run once for each seed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from ..evaluation.record import Record, summarise
from ..settings import differences


@dataclass(frozen=True)
class Value:
    """A mean and standard deviation over seeds, or else a remark on why there is none."""

    mean: float | None = None
    std: float | None = None
    remark: str = ''
    style: str = '.2f'

    @classmethod
    def over(cls, seeds: Iterable[float | None], style: str = '.2f') -> 'Value':
        values = pd.Series(list(seeds), dtype=float)
        if not (found := values.count()):
            return cls(remark='missing')
        remark = f'({found} of {len(values)} seeds)' if found < len(values) else ''
        return cls(values.mean(), values.std() if found > 1 else None, remark, style)

    def marked(self, mark: str) -> 'Value':
        return replace(self, remark=f'{self.remark} {mark}'.strip())

    def __str__(self) -> str:
        mean = '' if self.mean is None else format(self.mean, self.style)
        std = '' if self.std is None else f' ± {self.std:{self.style.lstrip("+")}}'
        return f'{mean}{std} {self.remark}'.strip()


@dataclass
class Run:
    """One seed's streams. None stands for one that has no result."""

    streams: list[Record | None]

    @cached_property
    def records(self) -> list[Record]:
        return [record for record in self.streams if record]

    @cached_property
    def domains(self) -> dict[str, Record]:
        return {name: d for record in self.records for name, d in record['domains'].items()}

    def scores(self, domain: str | None = None) -> Record | None:
        """Of one domain, or of the whole run, which must then be whole."""
        if domain is not None:
            return self.domains.get(domain)
        if None in self.streams:
            return None
        peak = max(record['peak_memory'] for record in self.records)
        return dict(summarise(self.domains), peak_memory=peak)


@dataclass
class Cell:
    method: str
    condition: str
    runs: list[Run]
    baseline: 'Cell | None' = None

    @cached_property
    def records(self) -> list[Record]:
        return [record for run in self.runs for record in run.records]

    @cached_property
    def domains(self) -> list[str]:
        fullest = sorted(self.runs, key=lambda run: -len(run.domains))
        return list(dict.fromkeys(name for run in fullest for name in run.domains))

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

    def per_seed(self, measure: Callable[[Record], float], domain: str | None = None) -> pd.Series:
        """NaN where there is no result."""
        scores = [None if self.conflict else run.scores(domain) for run in self.runs]
        return pd.Series([found and measure(found) for found in scores], dtype=float)

    def value(
        self, measure: Callable[[Record], float], domain: str | None = None, style: str = '.2f'
    ) -> Value:
        if self.conflict:
            return Value(remark='unlike runs')
        return Value.over(self.per_seed(measure, domain), style)

    def accuracy(self, domain: str | None = None) -> pd.Series:
        return self.per_seed(lambda scores: scores['accuracy'], domain)

    def gain(self, domain: str | None = None) -> Value:
        """Over the baseline on the same images, seed by seed."""
        if not self.baseline:
            return Value(remark='no baseline')
        return Value.over(self.accuracy(domain) - self.baseline.accuracy(domain), '+.2f')

    @property
    def hardware(self) -> list[str]:
        return list(dict.fromkeys(record['hardware'] for record in self.records))

    def cost(self, measure: Callable[[Record], float], style: str) -> Value:
        if len(self.hardware) > 1:
            return Value(remark='unlike hardware')
        return self.value(measure, style=style)

    @property
    def images_per_domain(self) -> int:
        return max((d['images'] for run in self.runs for d in run.domains.values()), default=0)


@dataclass
class Section:
    """One part of an experiment."""

    name: str
    title: str
    views: list[str]
    cells: list[Cell]

    @property
    def conditions(self) -> dict[str, list[Cell]]:
        grouped: dict[str, list[Cell]] = {}
        for cell in self.cells:
            grouped.setdefault(cell.condition, []).append(cell)
        return grouped

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(cell.method for cell in self.cells))

    def has_fewer_images(self, cell: Cell) -> bool:
        most = max(other.images_per_domain for other in self.conditions[cell.condition])
        return 0 < cell.images_per_domain < most


def milliseconds(scores: Record) -> float:
    """For each image."""
    return 1000 * scores['seconds'] / scores['images']
