"""Stream protocols: which images come, in which order, and where the method starts afresh."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import UserError, require_choice, require_count, require_flags
from ..log import warn
from .base import Domain, domains_of
from .corruptions import SEVERITIES, CorruptionDataset

DIRICHLET_ATTEMPTS = 100


def generator(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def domain_order(name: str, size: int, seed: int, shuffle: bool) -> np.ndarray:
    """It depends on the seed and the domain alone, not on what else is in the run."""
    return generator(seed, name).permutation(size) if shuffle else np.arange(size)


@dataclass(frozen=True)
class Protocol:
    """The `protocol` of a config. Its options combine.

    Args:
        reset: Whether the method is reset between domains.
        gradual: Play each corruption at severities 1, 2, 3, 4, 5, 4, 3, 2, 1.
        mixed: Pool the domains and shuffle them as one.
        order: 'as_is', 'class_sorted', or 'dirichlet' for label shift.
        concentration: Of that Dirichlet distribution. Lower is more skewed.
        classes: Only these are present: their names, or how many to draw by the seed.
        limit: The most images of each domain.
        batch_size: Takes the place of the data loader's.
    """

    reset: bool = True
    gradual: bool = False
    mixed: bool = False
    order: str = 'as_is'
    concentration: float = 0.1
    classes: int | Sequence[str] | None = None
    limit: int | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        require_choice('protocol.order', self.order, ['as_is', 'class_sorted', 'dirichlet'])
        for name in ('limit', 'batch_size'):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        require_flags(reset=self.reset, gradual=self.gradual, mixed=self.mixed)
        if not isinstance(self.classes, Sequence | None):
            require_count('protocol.classes', self.classes)
        if not isinstance(self.concentration, int | float) or not 0 < self.concentration < np.inf:
            raise UserError(f'protocol.concentration must be above 0, not {self.concentration!r}.')

    @property
    def name(self) -> str:
        """Made from the options, so that it cannot disagree with them."""
        parts = {
            'gradual': self.gradual,
            'mixed': self.mixed,
            'continual': not (self.reset or self.gradual or self.mixed),
            'reset': self.reset and self.gradual,
            self.order: self.order != 'as_is',
            'few_classes': self.classes is not None,
            f'batch_size_{self.batch_size}': self.batch_size is not None,
        }
        return '+'.join(part for part, applies in parts.items() if applies) or 'reset'

    @property
    def separates_domains(self) -> bool:
        return self.reset and not self.mixed

    def domains(self, dataset: Any) -> list[Domain]:
        if not self.gradual:
            return domains_of(dataset)
        if not isinstance(dataset, CorruptionDataset):
            warn(f'{type(dataset).__name__} has no severities, so it is played once.')
            return domains_of(dataset)
        played = []
        for name in dataset.corruptions:
            rising = [replace(dataset.domain(name, s), name=f'{name}@{s}') for s in SEVERITIES]
            played += rising + [replace(d, name=f'{d.name}_down') for d in rising[-2::-1]]
        return played

    def segments(
        self, domains: list[Domain], classes: Sequence[str], seed: int, shuffle: bool
    ) -> dict[str, np.ndarray]:
        """Named stretches that no batch spans, each an array of (domain, row, label)."""
        present = self._present(classes, seed)
        segments = {}
        for index, domain in enumerate(domains):
            for label in np.setdiff1d(domain.labels, range(len(classes)))[:1]:
                raise UserError(
                    f'{domain.name} has the label {label}, but there are {len(classes)} class '
                    "names. Check the data set's `classes`."
                )
            rows = domain_order(domain.name, len(domain), seed, shuffle)
            rows = rows[np.isin(domain.labels[rows], present)][: self.limit]
            if not len(rows):
                raise UserError(f'{domain.name} has no image of the chosen classes. Choose others.')
            segments[domain.name] = np.c_[np.full_like(rows, index), rows, domain.labels[rows]]
        if self.mixed:
            pool = np.concatenate(list(segments.values()))
            segments = dict(mixed=generator(seed, 'mixed').permutation(pool))
        return {name: self._reorder(samples, name, seed) for name, samples in segments.items()}

    def _present(self, classes: Sequence[str], seed: int) -> np.ndarray:
        if self.classes is None:
            return np.arange(len(classes))
        if isinstance(self.classes, int):
            if self.classes > len(classes):
                raise UserError(
                    f'protocol.classes is {self.classes}, but there are only {len(classes)}. '
                    'Lower it.'
                )
            return generator(seed, 'classes').permutation(len(classes))[: self.classes]
        names = [self.classes] if isinstance(self.classes, str) else self.classes
        for name in names:
            require_choice('class', name, classes)
        return np.flatnonzero(np.isin(classes, names))

    def _reorder(self, samples: np.ndarray, name: str, seed: int) -> np.ndarray:
        labels = samples[:, 2]
        if self.order == 'class_sorted':
            return samples[labels.argsort(kind='stable')]
        if self.order == 'dirichlet':
            rng = generator(seed, f'dirichlet {name}')
            return samples[_dirichlet_order(labels, self.concentration, rng)]
        return samples


def _dirichlet_order(
    labels: np.ndarray, concentration: float, rng: np.random.Generator
) -> np.ndarray:
    """Label shift as in Marsden, Döbler and Yang (WACV 2024): as many chunks as classes."""
    classes, dense = np.unique(labels, return_inverse=True)
    count = len(classes)
    chunk_of = np.empty(len(labels), dtype=int)
    # A short stream may never give every chunk its 10 images. Then the last draw stands.
    for _ in range(DIRICHLET_ATTEMPTS):
        sizes = np.zeros(count, dtype=int)
        for label in range(count):
            members = rng.permutation(np.flatnonzero(dense == label))
            has_room = sizes < len(labels) / count
            shares = (rng.dirichlet(np.full(count, concentration)) + 1e-300) * has_room
            cuts = (np.cumsum(shares / shares.sum()) * len(members)).astype(int)[:-1]
            pieces = np.diff(cuts, prepend=0, append=len(members))
            chunk_of[members] = np.repeat(np.arange(count), pieces)
            sizes += pieces
        if sizes.min() >= 10:
            break
    turn = rng.random((count, count))[chunk_of, dense]
    return np.lexsort((turn, chunk_of))
