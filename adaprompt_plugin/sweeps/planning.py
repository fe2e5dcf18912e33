"""From a config to its units, each named by all that decides its result."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.registry import DefaultScope

from ..backbones.weights import Weights
from ..datasets.base import classes_of
from ..engine.checks import check_config
from ..engine.description import fingerprint
from ..engine.hook import checkpoint_path
from ..errors import UserError, first_line
from ..files import digest, file_digest
from ..registry import DATASETS, MODELS, find_class, parameters
from ..settings import Settings, describe_protocol, plain, protocol_of, resolve, resolve_dataset
from .units import PlannedUnit


class Data(NamedTuple):
    """What a data set holds now, wherever it lies."""

    classes: list[str] = []
    fingerprints: dict[str, str] = {}
    sizes: dict[str, int] = {}
    obstacle: str | None = None


@dataclass
class Planner:
    """Collects `units`. With `fetch`, it downloads missing data as a run would."""

    folder: Path
    fetch: bool
    units: dict[str, PlannedUnit] = field(default_factory=dict)
    _data: dict[str, Data] = field(default_factory=dict)
    _digests: dict[Path, str] = field(default_factory=dict)

    def add(self, cfg: Config, seeds: Sequence[int], label: str) -> list[list[str]]:
        """For each seed, the keys of the units that make up that run."""
        check_config(cfg)
        shared, data = self._settings(cfg), self._open(cfg)
        streams: Sequence[str | None] = _independent_corruptions(cfg, shared) or (None,)
        values = cfg.to_dict()
        return [
            [self._unit(values, shared, data, seed, name, label) for name in streams]
            for seed in seeds
        ]

    def _unit(
        self,
        cfg: dict[str, Any],
        shared: Settings,
        data: Data,
        seed: int,
        corruption: str | None,
        label: str,
    ) -> str:
        chosen = dict(corruptions=[corruption]) if corruption else {}
        names = [name for name in data.sizes if corruption in (None, name.split('@')[0])]
        images = dict(shared['dataset'] | chosen, data=[data.fingerprints[name] for name in names])
        key = digest(dict(shared, dataset=images, classes=data.classes, seed=seed))
        if key not in self.units:
            cfg = copy.deepcopy(cfg)
            cfg['test_dataloader']['dataset'].update(chosen)
            cfg.setdefault('randomness', {})['seed'] = seed
            encoder = [shared['backbone'], shared['amp']]
            limit = shared['protocol']['limit']
            words = [*label.split(', '), *chosen.get('corruptions', []), f'seed {seed}']
            self.units[key] = PlannedUnit(
                self.folder / key,
                ', '.join(dict.fromkeys(words)),
                cfg,
                features=digest([encoder, images]) if _stores_features(cfg, shared) else None,
                domains=len(names),
                images=sum(min(data.sizes[name], limit or data.sizes[name]) for name in names),
                obstacle=data.obstacle,
            )
        return key

    def _settings(self, cfg: Config) -> Settings:
        method, protocol = resolve(MODELS, cfg.model), protocol_of(cfg)
        backbone = method.pop('backbone')
        if 'name' in backbone:
            weights = Weights.find(backbone['name'], backbone['pretrained'])
            backbone.update(name=weights.name, pretrained=weights.pretrained)
            if files := weights.local_files():  # They go by their contents, not by their place.
                backbone['pretrained' if weights.pretrained else 'name'] = self._digest(files)
        checkpoint = checkpoint_path(cfg.get('load_from'))
        hook = cfg.get('default_hooks', {}).get('adaptation') or {}
        return dict(
            method=method,
            backbone=backbone,
            dataset=resolve_dataset(cfg.test_dataloader.dataset),
            protocol=describe_protocol(protocol),
            shuffle=cfg.test_dataloader.get('sampler', {}).get('shuffle', True),
            batch_size=protocol.batch_size or cfg.test_dataloader.get('batch_size', 1),
            amp=bool((cfg.get('test_cfg') or {}).get('fp16')),
            checkpoint=checkpoint and self._digest([Path(checkpoint)]),
            timed=hook.get('store_features') is False,
        )

    def _digest(self, files: Sequence[Path]) -> str:
        self._digests.update({f: file_digest(f) for f in files if f not in self._digests})
        return digest([self._digests[file] for file in files])

    def _open(self, cfg: Config) -> Data:
        options, protocol = dict(cfg.test_dataloader.dataset), protocol_of(cfg)
        key = digest(plain([options, protocol.gradual]))
        if key not in self._data:
            try:
                dataset = open_dataset(options, self.fetch)
                domains = protocol.domains(dataset)
                self._data[key] = Data(
                    classes_of(dataset),
                    {domain.name: fingerprint(domain) for domain in domains},
                    {domain.name: len(domain) for domain in domains},
                )
            except UserError as error:
                self._data[key] = Data(obstacle=str(error))
        return self._data[key]


def open_dataset(options: dict[str, Any], fetch: bool) -> Any:
    if not fetch and 'download' in parameters(find_class(DATASETS, options)):
        options = dict(options, download=False)
    try:
        with DefaultScope.overwrite_default_scope('mmpretrain'):
            return DATASETS.build(options)
    except (OSError, AssertionError, RuntimeError) as error:  # mmpretrain's data sets.
        raise UserError(f'Cannot open the data: {first_line(error)}. Check --data-root.') from error


def _independent_corruptions(cfg: Config, settings: Settings) -> list[str]:
    """The corruptions, if each starts afresh."""
    keeps = find_class(MODELS, cfg.model).reset_keeps_parameters
    keeps = keeps or settings['method'].get('reset_keeps_prompts')
    separate = protocol_of(cfg).separates_domains and not keeps
    return settings['dataset'].get('corruptions', []) if separate else []


def _stores_features(cfg: dict[str, Any], settings: Settings) -> bool:
    method = find_class(MODELS, cfg['model'])
    views = settings['method'].get('views', method.views)
    return not (settings['timed'] or method.tunes_image_tower or views > 1)
