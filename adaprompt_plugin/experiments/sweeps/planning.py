"""Splits a config into units, and describes each by everything that decides its result."""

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
from ..sweep_folder import UNITS_FOLDER, Unit
from .contents import contents_digest
from .keys import UnitKeys
from .user_code import Code, CodeReader


@dataclass(frozen=True)
class PlannedUnit(Unit):
    cfg: dict[str, Any]
    features: str | None  # Units with the same value share cached features.
    domains: int
    images: int
    obstacle: str | None  # Why its data is unavailable.
    code: Code | None  # The user's code that it runs.
    placeholder: bool  # It holds the place of a grid's choice until that is made, and never runs.


class DataSummary(NamedTuple):
    """A data set's contents, which identify it wherever its files are."""

    classes: list[str] = []
    fingerprints: dict[str, str] = {}
    sizes: dict[str, int] = {}
    contents: dict[str, str] = {}
    obstacle: str | None = None


class Planner:
    """Collects `units`. With `fetch`, it downloads missing data as a run would."""

    def __init__(self, folder: Path, fetch: bool) -> None:
        self.folder, self.fetch = folder, fetch
        self.keys = UnitKeys(folder)
        self.units: dict[str, PlannedUnit] = {}
        self._summaries: dict[str, DataSummary] = {}
        self._digest = cache(lambda *files: digest([file_digest(file) for file in files]))
        self._reader, self._catalog = CodeReader(), Catalog(cached=fetch)

    def add(
        self, cfg: Config, seeds: Sequence[int], label: str, placeholder: bool = False
    ) -> list[list[str]]:
        """Return, for each seed, the keys of the units that make up its run."""
        run, method = check_config(cfg), find_class(MODELS, cfg.model)
        if form := self.keys.form_so_far(cfg.model, method.__name__):
            (cfg := copy.deepcopy(cfg)).model.update(form)
            run = check_config(cfg)
        values, limit = cfg.to_dict(), run.protocol.limit
        shared = run.settings | self._files_by_content(run)
        data = self._summarise_data(dict(cfg.test_dataloader.dataset), run.protocol)
        merging = run.fast and getattr(method, 'bears_merged_tokens', False)
        encoder = [shared['backbone'], run.amp, run.fast, merging]
        code = self._reader.used_by([method, shared, values['model'], values['test_dataloader']])
        hook = cfg.get('default_hooks', {}).get('adaptation') or {}
        shared |= dict(
            classes=digest(data.classes),
            timed=hook.get('store_features') is False,
            hooks=plain(values.get('custom_hooks') or []),
            code=code and code.digest,
        )

        def add_unit(seed: int, corruption: str | None) -> str:
            chosen = dict(corruptions=[corruption]) if corruption else {}
            names = [name for name in data.sizes if corruption in (None, name.split('@')[0])]
            images = dict(
                dataset=shared['dataset'] | chosen,
                fingerprints=[data.fingerprints[name] for name in names],
                contents=[data.contents[name] for name in names],
            )
            settings = dict(shared, **images, seed=seed)
            key = digest([settings, label]) if placeholder else self.keys.of(settings, data.classes)
            if key not in self.units:
                own = copy.deepcopy(values)
                own['test_dataloader']['dataset'].update(chosen)
                own.setdefault('randomness', {})['seed'] = seed
                words = [*label.split(', '), *chosen.get('corruptions', []), f'seed {seed}']
                self.units[key] = PlannedUnit(
                    self.folder / UNITS_FOLDER / key,
                    ', '.join(dict.fromkeys(words)),
                    own,
                    features=digest([encoder, images]) if _caches_features(own, shared) else None,
                    domains=len(names),
                    images=sum(min(data.sizes[name], limit or data.sizes[name]) for name in names),
                    obstacle=data.obstacle,
                    code=code,
                    placeholder=placeholder,
                )
            return key

        streams: Sequence[str | None] = _independent_corruptions(cfg, run) or (None,)
        return [[add_unit(seed, corruption) for corruption in streams] for seed in seeds]

    def domains(self, dataset: dict[str, Any]) -> list[str]:
        data = self._summarise_data(dataset, Protocol())
        if data.obstacle:
            raise UserError(data.obstacle)
        return list(data.sizes)

    def _files_by_content(self, run: RunDescription) -> Settings:
        """Replace the paths of the weights by digests, so that moving them repeats nothing."""
        backbone = dict(run.backbone)
        if 'name' in backbone:
            weights = Weights.find(backbone['name'], backbone['pretrained'])
            backbone.update(name=weights.name, pretrained=weights.pretrained)
            if files := weights.local_files():
                backbone['pretrained' if weights.pretrained else 'name'] = self._digest(*files)
        if backbone.get('checkpoint'):
            backbone['checkpoint'] = self._digest(backbone['checkpoint'])
        return dict(backbone=backbone, checkpoint=run.checkpoint and self._digest(run.checkpoint))

    def _summarise_data(self, options: dict[str, Any], protocol: Protocol) -> DataSummary:
        key = digest(plain([options, protocol.gradual, protocol.unknown]))
        if key not in self._summaries:
            try:
                dataset = _open_dataset(options, self.fetch)
                domains = protocol.domains(dataset)
                self._summaries[key] = DataSummary(
                    protocol.known(classes_of(dataset)),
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
    """Return the corruptions if each is a stream of its own, and otherwise an empty list."""
    keeps = find_class(MODELS, cfg.model).reset_keeps_parameters
    keeps = keeps or run.method.get('reset_keeps_prompts')
    # A user's sampler counts its indices over all the corruptions.
    separate = run.protocol.separates_domains and not keeps and not run.sampler
    return run.dataset.get('corruptions', []) if separate else []


def _caches_features(cfg: dict[str, Any], settings: Settings) -> bool:
    method = find_class(MODELS, cfg['model'])
    views = settings['method'].get('views', method.views)
    return not (settings['timed'] or method.tunes_image_tower or views > 1)
