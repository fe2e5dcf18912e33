"""An experiment file: parts, in each of which every method runs under every condition."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from more_itertools import always_iterable, collapse, unique_everseen

from ...config.defaults import flatten, protocol_of
from ...config.loading import load_config, prompt_source, read_config, set_prompt_source, shipped
from ...datasets.corruptions import CorruptionDataset
from ...registry import DATASETS, MODELS, arguments, find_class, parameters
from ...utils.errors import UserError, refuse_misspelt, require_choice, require_count
from ..reports.exhibits import EXHIBITS
from ..reports.titles import condition_title
from .grid import Candidate, check_grid, check_validation, combinations

Options = dict[str, Any]  # Arguments of `load_config`.
Names = Sequence[str] | None  # None stands for all.
OPTIONS = [name for name in inspect.signature(load_config).parameters if name != 'seed']
PART_KEYS = ('methods', 'conditions', 'show', 'baseline', 'validation')
CORRUPTION_FLAGS = {'corruptions', 'severity'}


class EntryConfig(NamedTuple):
    """What to run for one method under one condition. `baseline` runs on the same images."""

    method: str
    condition: str
    cfg: Config
    baseline: Config | None
    validation: Sequence[str]  # Domains to leave out of both, and to try the candidates on.
    candidates: list[Candidate]  # If there are any, the best takes the place of `cfg`.


@dataclass
class Part:
    """A table or figure, and the runs behind it."""

    methods: Mapping[str, Options]
    conditions: Sequence[Options] = field(default_factory=lambda: [{}])
    title: str = ''
    show: Sequence[str] = ('summary', 'domains')
    baseline: Options | None = None
    validation: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.methods, Mapping) or not self.methods:
            raise UserError("Write methods = {'A name': dict(config=...), ...}.")
        if not isinstance(self.conditions, list | tuple) or not self.conditions:
            raise UserError('Write conditions = [dict(severity=3), ...].')
        self.show = list(always_iterable(self.show))
        for name in self.show:
            require_choice('table or figure', name, EXHIBITS)
        check_validation(self.validation)
        _check_options(self.baseline or {}, OPTIONS)
        for options in self.methods.values():
            _check_options(options, [*OPTIONS, 'grid'])
        for condition in self.conditions:
            _check_options(condition, [*OPTIONS, 'per_method', 'validation'])
            for name, options in condition.get('per_method', {}).items():
                require_choice('method', name, self.methods)
                _check_options(options, [*OPTIONS, 'grid'])


@dataclass
class Experiment:
    """`flags` win over the file, in every run that they can apply to."""

    path: Path
    parts: dict[str, Part]
    seeds: list[int]
    flags: Options
    _used_flags: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, name: str, seeds: Sequence[int] | None, flags: Options) -> 'Experiment':
        """Read an experiment file, or a shipped one. A plain config counts as a single run."""
        folder = '' if name in shipped() else 'experiments'
        file = read_config(name, folder, 'experiment')
        path, values = Path(file.filename).resolve(), file.to_dict()
        if 'model' in values:
            seed = values.get('randomness', {}).get('seed') or 0
            values = dict(methods={path.stem: dict(config=str(path))}, seeds=[seed])
        refuse_misspelt(name, values, [*PART_KEYS, 'parts', 'seeds'])
        if 'methods' not in values and 'parts' not in values:
            raise UserError(f"{name} names no runs. Write methods = {{'A': dict(config=...)}}.")
        top_level = {key: values[key] for key in (*PART_KEYS, 'title') if key in values}
        parts = values.get('parts') or dict(results=top_level)
        for part in parts:
            if not re.fullmatch(r'\w[\w-]*', str(part)):
                raise UserError(f'The part {part!r} names files: use letters, digits, _ and -.')
        seeds = values.get('seeds', [0]) if seeds is None else seeds
        if not isinstance(seeds, list | tuple | range) or not seeds:
            raise UserError(f'Write seeds as a list such as [0, 1, 2], not {seeds!r}.')
        for seed in seeds:
            require_count('A seed', seed, least=0)
        built = {str(key): Part(**arguments(Part, part)) for key, part in parts.items()}
        for key in top_level.keys() & PART_KEYS:
            if not any(key in part for part in parts.values()):
                raise UserError(f'{name} has parts, so {key} counts only within one. Move it.')
        return cls(path, built, list(dict.fromkeys(seeds)), flags)

    def configs(self, only: Names = None, methods: Names = None) -> dict[str, list[EntryConfig]]:
        """Return the configs of `methods`, for each of the parts in `only`."""
        known = dict.fromkeys(name for part in self.parts.values() for name in part.methods)
        for method in methods or ():
            require_choice('method', method, known)
        configs = {}
        for name in only or self.parts:
            require_choice('part', name, self.parts)
            if entries := list(self._entries(self.parts[name], methods or known)):
                configs[name] = entries
            elif only:
                raise UserError(f'{name} has none of these methods. Check --only and --methods.')
        for key in self.flags.get('overrides', {}).keys() - self._used_flags:
            raise UserError(f'No method here has the setting {key}. Check --cfg-options.')
        for key in (self.flags.keys() & {*CORRUPTION_FLAGS, 'domains'}) - self._used_flags:
            raise UserError(f'No data set here has {key}. Leave out --{key}.')
        return configs

    def _entries(self, part: Part, methods: Collection[str]) -> Iterator[EntryConfig]:
        # Two conditions become one where a flag replaces what set them apart.
        conditions = unique_everseen(part.conditions, key=self._title)
        for condition, name in product(conditions, [n for n in part.methods if n in methods]):
            own = condition.get('per_method', {}).get(name, {})
            cfg, baseline = self._load(_merge(part.methods[name], condition, own)), None
            if part.baseline:
                baseline = self._load(_merge(part.baseline, condition))
                _copy_images(cfg, baseline)
                # Otherwise the gain of better prompts would count as the method's.
                if prompt_source(cfg) and not prompt_source(baseline):
                    set_prompt_source(baseline, prompt_source(cfg))
            validation = condition.get('validation', part.validation)
            candidates = self._candidates(part.methods[name], condition, own)
            if candidates and not validation:
                raise UserError(
                    f'{name} has a grid. Name the domains to choose on: validation = [...].'
                )
            title = self._title(condition)
            yield EntryConfig(str(name), title, cfg, baseline, validation, candidates)

    def _candidates(self, method: Options, condition: Options, own: Options) -> list[Candidate]:
        """A key that the condition or a flag sets is no longer searched."""
        fixed = _merge(condition, own, self.flags)['overrides']
        return [
            Candidate(values, self._load(_merge(method, condition, own, dict(overrides=values))))
            for values in combinations((method | own).get('grid', {}), fixed)
        ]

    def _title(self, condition: Options) -> str:
        """Names the condition's own options, with the values that the flags leave them."""
        merged = _merge(condition, self.flags)
        overrides = {key: merged['overrides'][key] for key in _merge(condition)['overrides']}
        own = {key: merged[key] for key in condition if key in merged}
        if validation := condition.get('validation'):
            own['validation'] = ' + '.join(validation)
        return condition_title(own | dict(overrides=overrides))

    def _load(self, options: Options) -> Config:
        if 'config' not in options:
            raise UserError(f'Every method in {self.path.name} needs config=...')
        for key in ('config', 'prompts'):
            if options.get(key) and (beside := self.path.parent / options[key]).is_file():
                options = options | {key: beside}
        flags = self._flags_for(load_config(**options))
        self._used_flags |= {*flags, *flags['overrides']}
        options = _merge(options, flags)
        if 'randomness.seed' in options['overrides']:
            raise UserError('A sweep sets randomness.seed itself. Use seeds = [...] or --seeds.')
        return load_config(**options)

    def _flags_for(self, cfg: Config) -> Options:
        """The flags that `cfg` can take. For example, ImageNet-R has no severity."""
        flags = dict(self.flags)
        if not issubclass(find_class(DATASETS, cfg.test_dataloader.dataset), CorruptionDataset):
            flags = {key: flags[key] for key in flags.keys() - CORRUPTION_FLAGS}
        if 'domains' not in parameters(find_class(DATASETS, cfg.test_dataloader.dataset)):
            flags.pop('domains', None)
        known = {'type', *parameters(find_class(MODELS, cfg.model))}
        flags['overrides'] = {
            key: value
            for key, value in flags.get('overrides', {}).items()
            if not key.startswith('model.') or key.split('.')[1] in known
        }
        return flags


def _check_options(options: object, known: Sequence[str]) -> None:
    if not isinstance(options, Mapping):
        raise UserError(f'A method or condition is written dict(...), not {options!r}.')
    for key in options:
        require_choice('experiment option', key, known)
    if not isinstance(options.get('overrides', {}), Mapping):
        raise UserError("Write overrides={'model.buffer.capacity': 16, ...}.")
    if not isinstance(options.get('per_method', {}), Mapping):
        raise UserError("Write per_method={'A name': dict(overrides=...), ...}.")
    check_grid(options.get('grid', {}))
    check_validation(options.get('validation', ()))


def _copy_images(source: Config, target: Config) -> None:
    """Have `target` run on the images of `source`. Its resets and batches stay its own."""
    chosen = protocol_of(source)
    images = {name: getattr(chosen, name) for name in ('gradual', 'classes', 'limit', 'unknown')}
    target.merge_from_dict(dict(protocol=images))
    for key in source.test_dataloader.keys() & {'dataset', 'sampler'}:
        target.test_dataloader[key] = source.test_dataloader[key]


def _merge(*layers: Options) -> Options:
    """Later layers win. But protocols add up, and limits and choices of corruptions only narrow."""
    merged: Options = {}
    for layer in layers:
        if 'backbone' in layer and str(layer['backbone']).startswith(('local-dir:', 'hf-hub:')):
            merged.pop('pretrained', None)
        earlier = merged.get('corruptions') or ()
        common = [name for name in layer.get('corruptions') or () if name in earlier]
        merged |= layer | (dict(corruptions=common) if common else {})
    for key in ('per_method', 'grid', 'validation'):  # These are no arguments of `load_config`.
        merged.pop(key, None)
    merged['overrides'] = {
        key: value for layer in layers for key, value in flatten(layer.get('overrides', {})).items()
    }
    if protocols := list(collapse(layer.get('protocol') or () for layer in layers)):
        merged['protocol'] = protocols
    if limits := [layer['limit'] for layer in layers if layer.get('limit') is not None]:
        for limit in limits:
            require_count('limit', limit)
        merged['limit'] = min(limits)
    return merged
