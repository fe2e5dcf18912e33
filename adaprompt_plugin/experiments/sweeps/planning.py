"""From a config to its units, each named by all that decides its result."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from ...backbones.loading.weights import Weights
from ...config.checks import check_config
from ...config.defaults import Settings, plain
from ...config.description import RunDescription, fingerprint
from ...datasets.base import classes_of
from ...datasets.opening import open_dataset
from ...images.catalog import Catalog
from ...registry import DATASETS, MODELS, find_class, parameters
from ...streams.protocol import Protocol
from ...utils.errors import UserError
from ...utils.files import digest, file_digest
from ..sweep_folder import Unit, read_inputs
from .contents import contents_digest
from .user_code import Code, CodeReader


@dataclass(frozen=True)
class PlannedUnit(Unit):
    cfg: dict[str, Any]
    features: str | None  # Units with the same value share stored features.
    domains: int
    images: int
    obstacle: str | None  # Why its data cannot be had.
    code: Code | None  # The user's own, if it runs any.
    code_changed: bool  # Whether other code has had these settings in this folder.
    stands_in: bool  # For a stream of a grid's choice, until that is made. It never runs.


class DataSummary(NamedTuple):
    """A data set's contents, by which it is known wherever it lies."""

    classes: list[str] = []
    fingerprints: dict[str, str] = {}
    sizes: dict[str, int] = {}
    contents: dict[str, str] = {}
    obstacle: str | None = None


class Planner:
    """Collects `units`. With `fetch`, it downloads missing data as a run would."""

    def __init__(self, folder: Path, fetch: bool) -> None:
        self.folder, self.fetch = folder, fetch
        self.units: dict[str, PlannedUnit] = {}
        self._summaries: dict[str, DataSummary] = {}
        self.inputs = read_inputs(folder.parent)
        self._digest = cache(lambda *files: digest([file_digest(file) for file in files]))
        self._reader, self._catalog = CodeReader(), Catalog(stored=fetch)

    def add(
        self, cfg: Config, seeds: Sequence[int], label: str, stand_in: bool = False
    ) -> list[list[str]]:
        """For each seed, the keys of the units that make up that run."""
        run, values = check_config(cfg), cfg.to_dict()
        shared = self._settings(run, cfg)
        data = self._summarise_data(dict(cfg.test_dataloader.dataset), run.protocol)
        method, limit = find_class(MODELS, cfg.model), shared['protocol']['limit']
        merging = run.fast and getattr(method, 'bears_merged_tokens', False)
        encoder = [shared['backbone'], run.amp, run.fast, merging]
        code = self._reader.used_by([method, shared, values['model'], values['test_dataloader']])
        hooks = plain(values.get('custom_hooks') or [])

        def add_unit(seed: int, corruption: str | None) -> str:
            chosen = dict(corruptions=[corruption]) if corruption else {}
            names = [name for name in data.sizes if corruption in (None, name.split('@')[0])]
            images = dict(shared['dataset'] | chosen, data=[data.fingerprints[n] for n in names])
            key = digest(dict(shared, dataset=images, classes=data.classes, seed=seed))
            if stand_in:
                key = digest([key, label])
            # The first inputs and code keep the plain key, which is all that earlier releases knew.
            if not data.obstacle:
                inputs = digest([[data.contents[name] for name in names], hooks])
                if self.inputs.setdefault(key, inputs) != inputs:
                    key = digest([key, inputs])
            changed = False
            if code and Unit(self.folder / key, label).claimed_by not in (
                None,
                code.digest,
            ):
                key, changed = digest([key, code.digest]), True
            if key not in self.units:
                own = copy.deepcopy(values)
                own['test_dataloader']['dataset'].update(chosen)
                own.setdefault('randomness', {})['seed'] = seed
                words = [*label.split(', '), *chosen.get('corruptions', []), f'seed {seed}']
                self.units[key] = PlannedUnit(
                    self.folder / key,
                    ', '.join(dict.fromkeys(words)),
                    own,
                    features=digest([encoder, images]) if _stores_features(own, shared) else None,
                    domains=len(names),
                    images=sum(min(data.sizes[name], limit or data.sizes[name]) for name in names),
                    obstacle=data.obstacle,
                    code=code,
                    code_changed=changed,
                    stands_in=stand_in,
                )
            return key

        streams: Sequence[str | None] = _independent_corruptions(cfg, run) or (None,)
        return [[add_unit(seed, corruption) for corruption in streams] for seed in seeds]

    def domains(self, dataset: dict[str, Any]) -> list[str]:
        data = self._summarise_data(dataset, Protocol())
        if data.obstacle:
            raise UserError(data.obstacle)
        return list(data.sizes)

    def _settings(self, run: RunDescription, cfg: Config) -> Settings:
        """A unit's key is made of these, so a new entry would make finished sweeps run again."""
        backbone = dict(run.backbone)
        if 'name' in backbone:
            weights = Weights.find(backbone['name'], backbone['pretrained'])
            backbone.update(name=weights.name, pretrained=weights.pretrained)
            if files := weights.local_files():  # They go by their contents, not by their place.
                backbone['pretrained' if weights.pretrained else 'name'] = self._digest(*files)
        if backbone.get('checkpoint'):
            backbone['checkpoint'] = self._digest(backbone['checkpoint'])
        hook = cfg.get('default_hooks', {}).get('adaptation') or {}
        return dict(
            {
                key: getattr(run, key)
                for key in ('method', 'dataset', 'shuffle', 'batch_size', 'amp')
            },
            **run.loading,
            **dict(fast=True) if run.fast else {},
            backbone=backbone,
            protocol=run.protocol_settings,
            checkpoint=run.checkpoint and self._digest(run.checkpoint),
            timed=hook.get('store_features') is False,
        )

    def _summarise_data(self, options: dict[str, Any], protocol: Protocol) -> DataSummary:
        key = digest(plain([options, protocol.gradual]))
        if key not in self._summaries:
            try:
                dataset = _open_dataset(options, self.fetch)
                domains = protocol.domains(dataset)
                self._summaries[key] = DataSummary(
                    classes_of(dataset),
                    {domain.name: fingerprint(domain) for domain in domains},
                    {domain.name: len(domain) for domain in domains},
                    {domain.name: contents_digest(domain, self._catalog) for domain in domains},
                )
            except UserError as error:
                self._summaries[key] = DataSummary(obstacle=str(error))
        return self._summaries[key]


def _open_dataset(options: dict[str, Any], fetch: bool) -> Any:
    if not fetch and 'download' in parameters(find_class(DATASETS, options)):
        options = dict(options, download=False)
    return open_dataset(options)


def _independent_corruptions(cfg: Config, run: RunDescription) -> list[str]:
    """The corruptions, if each is a stream of its own, and else nothing."""
    keeps = find_class(MODELS, cfg.model).reset_keeps_parameters
    keeps = keeps or run.method.get('reset_keeps_prompts')
    # A user's sampler counts its indices over all the corruptions.
    separate = run.protocol.separates_domains and not keeps and 'sampler' not in run.loading
    return run.dataset.get('corruptions', []) if separate else []


def _stores_features(cfg: dict[str, Any], settings: Settings) -> bool:
    method = find_class(MODELS, cfg['model'])
    views = settings['method'].get('views', method.views)
    return not (settings['timed'] or method.tunes_image_tower or views > 1)
