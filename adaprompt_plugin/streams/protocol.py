"""Stream protocols: which images come, in which order, and where the method starts afresh."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from ..datasets.base import UNKNOWN, Domain, classes_of, domains_of
from ..datasets.corruptions import SEVERITIES, CorruptionDataset
from ..utils.errors import UserError, require_choice, require_count, require_flags
from ..utils.log import warn
from .sampler import generator

DIRICHLET_ATTEMPTS = 100


@dataclass(frozen=True)
class Protocol:
    """The `protocol` of a config. Its options combine.

    Args:
        reset: Whether the method is reset between domains.
        gradual: Play each corruption at severities 1, 2, 3, 4, 5, 4, 3, 2, 1.
        mixed: Pool the domains and shuffle them as one.
        order: 'as_is', 'class_sorted', or 'dirichlet' for label shift.
        concentration: The parameter of the Dirichlet distribution. Lower is more skewed.
        classes: The classes to keep, as names or as a number to draw with the seed.
        limit: The maximum number of images from each domain.
        batch_size: If given, it overrides the data loader's batch size.
        unknown: The classes that the model is not told of, as names or as a share of all. Their
            images stay in the stream, with the label -1.
    """

    reset: bool = True
    gradual: bool = False
    mixed: bool = False
    order: str = 'as_is'
    concentration: float = 0.1
    classes: int | Sequence[str] | None = None
    limit: int | None = None
    batch_size: int | None = None
    unknown: float | Sequence[str] | None = None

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
        share = isinstance(self.unknown, float) and 0 < self.unknown < 1
        if not (share or isinstance(self.unknown, Sequence | None)):
            raise UserError(
                f'protocol.unknown is a share between 0 and 1, or names, not {self.unknown!r}.'
            )

    @property
    def name(self) -> str:
        """The name is derived from the options, so that it cannot disagree with them."""
        parts = {
            'gradual': self.gradual,
            'mixed': self.mixed,
            'continual': not (self.reset or self.gradual or self.mixed),
            'reset': self.reset and self.gradual,
            self.order: self.order != 'as_is',
            'few_classes': self.classes is not None,
            'open_set': bool(self.unknown),
            f'batch_size_{self.batch_size}': self.batch_size is not None,
        }
        return '+'.join(part for part, applies in parts.items() if applies) or 'reset'

    @property
    def separates_domains(self) -> bool:
        return self.reset and not self.mixed

    def known(self, classes: Sequence[str]) -> list[str]:
        """The classes that the model chooses among."""
        return list(compress(classes, self._is_known(classes)))

    def domains(self, dataset: Any) -> list[Domain]:
        """The domains to play. Their labels are numbers of the `known` classes."""
        domains, known = self._at_each_step(dataset), self._is_known(classes_of(dataset))
        for domain in domains:
            for label in np.setdiff1d(domain.labels, range(len(known)))[:1]:
                raise UserError(
                    f'{domain.name} has the label {label}, but there are {len(known)} class '
                    "names. Check the data set's `classes`."
                )
        numbers = np.where(known, known.cumsum() - 1, UNKNOWN)
        return [replace(domain, labels=numbers[domain.labels]) for domain in domains]

    def _is_known(self, classes: Sequence[str]) -> np.ndarray:
        """The draw ignores the run's seed, so that all seeds are scored on the same images."""
        if not self.unknown:
            return np.ones(len(classes), bool)
        if isinstance(self.unknown, Sequence):
            known = ~_among(classes, self.unknown)
        else:
            ranks = generator(0, 'unknown').permutation(len(classes))
            known = ranks >= max(1, round(self.unknown * len(classes)))
        if known.sum() < 2:
            raise UserError('protocol.unknown leaves fewer than two classes. Withhold fewer.')
        return known

    def _at_each_step(self, dataset: Any) -> list[Domain]:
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
        self, domains: Sequence[Domain], classes: Sequence[str], seed: int, order: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The named segments, each an array of (domain, row, label). No batch spans two.

        `order` holds the (domain, row) of each image, in the sampler's order.
        """
        present, kept = self._present(classes, seed), np.zeros(len(order), bool)
        samples = np.c_[order, np.zeros(len(order), int)]
        for index in np.unique(order[:, 0]):
            domain, own = domains[index], np.flatnonzero(order[:, 0] == index)
            samples[own, 2] = domain.labels[order[own, 1]]
            kept[own[np.isin(samples[own, 2], [*present, UNKNOWN])][: self.limit]] = True
            if not (kept[own] & (samples[own, 2] != UNKNOWN)).any():
                raise UserError(f'{domain.name} has no image of the chosen classes. Choose others.')
        samples = samples[kept]
        runs = np.split(samples, np.flatnonzero(np.diff(samples[:, 0])) + 1)
        segments = {domains[run[0, 0]].name: run for run in runs}
        if self.mixed:
            segments = dict(mixed=generator(seed, 'mixed').permutation(samples))
        elif len(segments) < len(runs):
            if self.reset:
                warn('The sampler interleaves the domains, so there is no reset between them.')
            segments = dict(interleaved=samples)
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
        return np.flatnonzero(_among(classes, self.classes))

    def _reorder(self, samples: np.ndarray, name: str, seed: int) -> np.ndarray:
        labels = samples[:, 2]
        if self.order == 'class_sorted':
            return samples[labels.argsort(kind='stable')]
        if self.order == 'dirichlet':
            rng = generator(seed, f'dirichlet {name}')
            return samples[_dirichlet_order(labels, self.concentration, rng)]
        return samples


def _among(classes: Sequence[str], chosen: Sequence[str]) -> np.ndarray:
    names = [chosen] if isinstance(chosen, str) else chosen
    for name in names:
        require_choice('class', name, classes)
    return np.isin(classes, names)


def _dirichlet_order(
    labels: np.ndarray, concentration: float, rng: np.random.Generator
) -> np.ndarray:
    """Label shift as in Marsden, Döbler and Yang (WACV 2024): as many chunks as classes."""
    classes, dense = np.unique(labels, return_inverse=True)
    count = len(classes)
    chunk_of = np.empty(len(labels), dtype=int)
    # A short stream may never give every chunk 10 images. We then keep the last draw.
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
