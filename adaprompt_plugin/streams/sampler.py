"""The order of a data set's images, before a protocol filters, mixes or sorts them."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from mmengine.dataset import DefaultSampler
from mmengine.registry import DATA_SAMPLERS  # mmpretrain's vis_tsne.py looks in this registry.
from torch.utils.data import Sampler, SequentialSampler

from ..datasets.base import Domain, domains_of, offsets
from ..utils.errors import UserError
from ..utils.files import digest


def generator(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


@DATA_SAMPLERS.register_module()
class StreamSampler(Sampler):
    """One domain after another, each in an order that depends on the seed and its name alone.

    A stream is never split between ranks, and never padded.
    """

    def __init__(self, dataset: Any, shuffle: bool = True, seed: int | None = None) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed or 0

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[int]:
        domains = domains_of(self.dataset)
        index, row = self.order(domains).T
        return iter((offsets(domains)[index] + row).tolist())

    def order(self, domains: Sequence[Domain]) -> np.ndarray:
        """Return the (domain, row) of each image."""
        parts = []
        for index, domain in enumerate(domains):
            rows = np.arange(len(domain))
            rows = generator(self.seed, domain.name).permutation(rows) if self.shuffle else rows
            parts.append(np.c_[np.full_like(rows, index), rows])
        return np.concatenate(parts)


def is_stock_order(sampler: Any) -> bool:
    """mmengine's and torch's default samplers are replaced by `StreamSampler`."""
    return type(sampler) in (StreamSampler, DefaultSampler, SequentialSampler)


def sampled_order(sampler: Any, domains: Sequence[Domain], seed: int) -> tuple[np.ndarray, str]:
    """Return the (domain, row) of each image in the sampler's order, and a name for the order."""
    if is_stock_order(sampler):
        shuffle = getattr(sampler, 'shuffle', False)
        return StreamSampler(None, shuffle, seed).order(domains), 'shuffled' if shuffle else 'file'
    name, starts = type(sampler).__name__, offsets(domains)
    indices = np.fromiter(islice(sampler, len(sampler)), int)  # Some samplers never end.
    if not len(indices) or indices.min() < 0 or indices.max() >= starts[-1]:
        raise UserError(f'{name} must give some indices, all from 0 to {starts[-1] - 1}.')
    index = starts.searchsorted(indices, side='right') - 1
    return np.c_[index, indices - starts[index]], f'{name} {digest(indices.tolist())}'
