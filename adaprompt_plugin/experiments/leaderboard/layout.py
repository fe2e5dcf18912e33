"""What the leaderboard's tables are made of. `tables.py` lists them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal, NamedTuple

from ...datasets.corruptions import BENCHMARK

BASELINE = 'zeroshot'


class Stream(NamedTuple):
    """The images of one run and their order. `source` is written as `Data` takes it."""

    source: str
    limit: int  # The number of images from each domain.
    protocol: str = 'reset'
    severity: int | None = None
    domains: tuple[str, ...] = ()  # In the order in which they are played. Empty for a real set.
    classes: int | None = None  # For the protocol `few_classes`.
    int8: bool = True  # If False, the methods on features encode as precisely as the others.

    def __str__(self) -> str:
        """The stream's name in the records."""
        options = dict(severity=self.severity, classes=self.classes, limit=self.limit)
        words = [f'{name}={value}' for name, value in options.items() if value]
        domains = [] if self.domains == tuple(BENCHMARK) else self.domains
        return ' '.join([self.source, self.protocol, *words, *domains])


class Job(NamedTuple):
    """One run, which makes one record."""

    stream: Stream
    method: str  # A shipped method or one of `VARIANTS`, or else the path of a config.
    seed: int


@dataclass(frozen=True)
class Column:
    """A score of some streams, as the mean over their domains, or over `domains` alone.

    The score 'worst' is the lowest gain on any one domain of any of the streams.
    """

    streams: Sequence[Stream]
    score: Literal['accuracy', 'worst', 'calibration_error', 'auroc', 'ms'] = 'accuracy'
    domains: tuple[str, ...] = ()

    def alone(self) -> 'Column':
        """The same score from streams of just its domains. That needs a reset between them."""
        streams = [s._replace(domains=self.domains or s.domains) for s in self.streams]
        return replace(self, streams=streams)


@dataclass(frozen=True)
class Table:
    """Every method has every cell.

    Args:
        sample: The method and the column of a cell that is cheap to make again.
        tolerance: By how many points that cell may differ on another machine.
        style: An accuracy is shown as it is, as the gain over zero-shot, or with its interval.
        sideways: Whether each method has a column instead of a row.
        deviations: Whether a cell shows the standard deviation over several seeds.
    """

    title: str
    methods: Sequence[str]
    columns: Mapping[str, Column]
    sample: tuple[str, str]
    tolerance: float
    seeds: Sequence[int] = (0,)
    style: Literal['accuracy', 'gain', 'interval'] = 'accuracy'
    sideways: bool = False
    decimals: int = 1
    deviations: bool = True

    def jobs(self, methods: Sequence[str] = ()) -> list[Job]:
        streams = dict.fromkeys(s for column in self.columns.values() for s in column.streams)
        return [Job(*job) for job in product(streams, methods or self.methods, self.seeds)]


@dataclass(frozen=True)
class Variant:
    """A shipped method with other options."""

    title: str
    method: str
    options: Mapping[str, Any]  # As `--cfg-options` takes them, without the `model.` in front.
