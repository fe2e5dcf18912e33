"""The one description of a run: everything that decides its result, with every default filled in.

A sweep's keys are made from `RunDescription.settings`. A record and a snapshot store the same
settings, made exact by the loaded model and data. Saved state stores the model's part of them.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..backbones.loading.weights import Weights
from ..datasets import Domain
from ..methods.core.description import describe_model
from ..registry import DATASETS, MODELS
from ..streams.loading import STOCK_COLLATES, StreamLoader
from ..streams.protocol import Protocol
from ..upgrades.old_files import upgrade_method
from ..utils.errors import UserError
from ..utils.files import file_digest
from .defaults import Settings, fill_defaults, plain, protocol_of, resolve, resolve_dataset
from .loading import config_files

SAMPLED_IMAGES = 8
STOCK_TYPES = ('StreamSampler', 'DefaultSampler', *STOCK_COLLATES)


@dataclass(frozen=True)
class RunDescription:
    """What a config says about a run. A new field's default must be the behaviour without it."""

    method: Settings = field(default_factory=dict)
    backbone: Settings = field(default_factory=dict)
    prompt_file: str | None = None  # Only the path. The prompts themselves are in `method`.
    dataset: Settings = field(default_factory=dict)
    protocol: Protocol = field(default_factory=Protocol)
    shuffle: bool = True
    batch_size: int = 1
    amp: bool = False
    fast: bool = False
    checkpoint: str | None = None
    # These three are None unless the user has replaced the stock component.
    sampler: Any = None
    collate_fn: Any = None
    data_preprocessor: Any = None

    @classmethod
    def of(cls, cfg: Mapping[str, Any]) -> 'RunDescription':
        """Unknown types and options are refused. A Runner of built objects has an empty config."""
        if cfg.get('prompt_source'):  # `read_config` would have moved this key into the model.
            raise UserError(
                'Here prompt_source counts only as model.prompts.source. In the model, write '
                "prompts=dict(source=_base_.pop('prompt_source'))."
            )
        model = cls.of_model(cfg['model']) if 'model' in cfg else cls()
        loader, protocol = cfg.get('test_dataloader') or {}, protocol_of(cfg)
        return replace(
            model,
            dataset=resolve_dataset(loader['dataset']) if 'dataset' in loader else {},
            protocol=protocol,
            shuffle=(loader.get('sampler') or {}).get('shuffle', True),
            batch_size=protocol.batch_size or loader.get('batch_size', 1),
            amp=bool((cfg.get('test_cfg') or {}).get('fp16')),
            fast=asks_for_fast(cfg),
            checkpoint=checkpoint_path(cfg.get('load_from')),
            sampler=_unless_stock(loader.get('sampler')),
            collate_fn=_unless_stock(loader.get('collate_fn')),
            data_preprocessor=_unless_stock(cfg.get('data_preprocessor')),
        )

    @classmethod
    def of_model(cls, model: Mapping[str, Any], **fields: Any) -> 'RunDescription':
        """Describe a run from the `model` section of a config, and any other `fields`."""
        method = resolve(MODELS, model)
        backbone, source = method.pop('backbone', {}), (model.get('prompts') or {}).get('source')
        prompt_file = source.get('descriptions') or source.get('coop') if source else None
        return cls(method, backbone, prompt_file, **fields)

    @property
    def settings(self) -> Settings:
        """The settings as far as they are known before any weights or data are loaded."""
        return dict(
            method=self.method,
            backbone=self.backbone,
            dataset=self.dataset,
            protocol=plain(dict(name=self.protocol.name, **asdict(self.protocol))),
            order='shuffled' if self.shuffle else 'file',
            batch_size=self.batch_size,
            sampler=self.sampler,
            collate_fn=self.collate_fn,
            data_preprocessor=self.data_preprocessor,
            precision='mixed' if self.amp else 'float32',
            fast=self.fast or None,
            checkpoint=self.checkpoint,
        )

    def loaded_settings(self, loader: StreamLoader, checkpoint: str | None) -> Settings:
        """`settings`, made exact by the loaded model and data. `results.json` stores these."""
        model, backbone = describe_model(loader.model), loader.model.backbone
        prompts = {**self.method.get('prompts', {}), 'templates': model['templates']}
        loaded = dict(
            method={'type': model['method'], **self.method, 'prompts': prompts},
            backbone=dict(model['backbone'], preprocess=backbone.preprocess_cfg),
            dataset=self.dataset or dict(type=type(loader.dataset).__name__),
            order=loader.order_name,
            batch_size=loader.batch_size,
            precision=backbone.precision,
            fast=backbone.speed_settings.get('fast'),
            checkpoint=checkpoint and file_digest(checkpoint),
            seed=loader.seed,
            classes=model['classes'],
            data={domain.name: fingerprint(domain) for domain in loader.samples.domains},
        )
        return plain(self.settings | loaded)

    def input_files(self) -> list[tuple[str, Any]]:
        """List the user's files that the model is read from, each with its role."""
        backbone = self.backbone
        named = 'name' in backbone and Weights.find(backbone['name'], backbone['pretrained'])
        paths = [*(named.local_files() if named else ()), backbone.get('checkpoint')]
        paths += [self.checkpoint, self.prompt_file]
        configs = [('the config', path) for path in config_files()]
        return [*(('a file of the model', path) for path in paths), *configs]


def with_defaults(stored: Settings) -> Settings:
    """Return settings from a file, plus the defaults of the options that were added since."""
    defaults = RunDescription().settings
    settings = stored | {key: value for key, value in defaults.items() if key not in stored}
    settings['method'] = upgrade_method(settings['method'])
    for key, registry in dict(method=MODELS, backbone=MODELS, dataset=DATASETS).items():
        settings[key] = fill_defaults(registry, settings[key])
    return settings | dict(protocol=defaults['protocol'] | settings['protocol'])


def asks_for_fast(cfg: Mapping[str, Any]) -> bool:
    return ((cfg.get('default_hooks') or {}).get('adaptation') or {}).get('fast', False)


def _unless_stock(component: Any) -> Any:
    if not (component := plain(component)):
        return None
    name = component.get('type', '') if isinstance(component, dict) else component
    return None if name.rpartition('.')[2] in STOCK_TYPES else component


def checkpoint_path(load_from: str | None) -> str | None:
    """mmpretrain's scripts demand a checkpoint, so the word 'none' stands for none."""
    return None if str(load_from).lower() in ('none', '') else load_from


def fingerprint(domain: Domain) -> str:
    """Hash all the labels and a few images, which tells one version of a data set from another."""
    checksum = hashlib.sha256(domain.labels.astype('<i8').tobytes())
    for row in np.linspace(0, len(domain) - 1, SAMPLED_IMAGES).astype(int):
        image = domain.images[row]
        if isinstance(image, np.ndarray):
            checksum.update(image.tobytes())
        elif Path(image).is_file():
            checksum.update(Path(image).read_bytes())
    return checksum.hexdigest()[:16]
