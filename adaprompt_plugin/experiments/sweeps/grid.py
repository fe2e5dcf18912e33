"""A grid's candidates, and the split of a data set into validation domains and reported ones.

The two sides are streams of their own, so nothing passes from one to the other, whatever the
protocol.
"""

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from mmengine.config import Config
from more_itertools import unique_everseen

from ...config.defaults import flatten, resolve_dataset
from ...datasets.corruptions import CorruptionDataset
from ...registry import DATASETS, find_class, parameters
from ...utils.errors import UserError, abridge, require_choice

MOST_CANDIDATES = 256
# A grid over these would choose the easiest images, and not the best method.
IMAGE_KEYS = ('test_dataloader.dataset', 'protocol.limit', 'protocol.classes', 'protocol.gradual')
PIPELINE = 'test_dataloader.dataset.pipeline'


class Candidate(NamedTuple):
    values: dict[str, Any]
    cfg: Config


def check_grid(grid: object) -> None:
    if not isinstance(grid, Mapping):
        raise UserError("Write grid={'model.buffer.capacity': [16, 64], ...}.")
    for key, values in flatten(grid).items():
        if not isinstance(values, list | tuple | range) or not values:
            raise UserError(f'The grid needs a list of values for {key}, not {values!r:.60}.')
        for name in (name for value in values[:MOST_CANDIDATES] for name in flatten({key: value})):
            if name.startswith(IMAGE_KEYS) and not name.startswith(PIPELINE):
                raise UserError(f'A grid over {name} would choose the images. Use conditions.')
    if (size := math.prod(map(len, flatten(grid).values()))) > MOST_CANDIDATES:
        raise UserError(
            f'A grid has {size:,} candidates, and the most is {MOST_CANDIDATES}. '
            'List fewer values, or search one key at a time.'
        )


def check_validation(names: object) -> None:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise UserError(f"Write validation as a list such as ['spatter'], not {names!r:.60}.")


def combinations(grid: Mapping[str, Any], fixed: Collection[str]) -> list[dict[str, Any]]:
    """Combine the values of the keys that are not `fixed`. If all are fixed, return none."""
    axes = {key: unique_everseen(v) for key, v in flatten(grid).items() if key not in fixed}
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values()) if values]


class Split(NamedTuple):
    option: str  # The option of the data set that selects its domains.
    validation: list[str]
    reported: list[str]

    @classmethod
    def of(
        cls, cfg: Config, validation: Sequence[str], domains_of: Callable[[Any], list[str]]
    ) -> 'Split':
        """`domains_of` opens a data set, given its options."""
        options = dict(cfg.test_dataloader.dataset)
        kind = find_class(DATASETS, options)
        if issubclass(kind, CorruptionDataset):
            option, asked = 'corruptions', resolve_dataset(options).get('corruptions')
            asked = asked or kind.default_corruptions
            known = [*kind.default_corruptions, *kind.extra_corruptions]
        elif 'domains' in parameters(kind):
            option, asked = 'domains', domains_of(options)
            known = domains_of({key: options[key] for key in options.keys() - {option}})
        else:
            raise UserError(
                f'{kind.__name__} has no option `domains`, so validation domains cannot be kept '
                'out of its streams. Leave out validation, or choose another data set.'
            )
        for name in validation:
            require_choice('validation domain', name, known)
        if not (reported := [name for name in asked if name not in validation]):
            raise UserError(
                f'With validation on {abridge(validation)}, no domain is left to report. '
                'Validate on fewer, or run on more.'
            )
        return cls(option, list(dict.fromkeys(validation)), reported)

    def to_validate(self, cfg: Config) -> Config:
        return self._on(self.validation, cfg)

    def to_report(self, cfg: Config) -> Config:
        return self._on(self.reported, cfg)

    def _on(self, domains: list[str], cfg: Config) -> Config:
        cfg = copy.deepcopy(cfg)
        cfg.test_dataloader.dataset[self.option] = list(domains)
        return cfg
