"""The one description of a run: all that decides its result, with every default filled in.

Records, snapshots, the keys of a sweep's units and `predict` all read it.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..backbones.loading.weights import Weights
from ..datasets import Domain
from ..registry import MODELS
from ..streams.loading import STOCK_COLLATES, StreamLoader
from ..streams.protocol import Protocol
from ..utils.errors import UserError
from ..utils.files import file_digest
from .defaults import Settings, plain, protocol_of, resolve, resolve_dataset
from .loading import config_files

SAMPLED_IMAGES = 8
STOCK_TYPES = ('StreamSampler', 'DefaultSampler', *STOCK_COLLATES)


@dataclass(frozen=True)
class RunDescription:
    method: Settings
    backbone: Settings
    dataset: Settings
    protocol: Protocol
    shuffle: bool
    batch_size: int
    amp: bool
    checkpoint: str | None
    loading: Settings  # A `sampler`, `collate_fn` or `data_preprocessor` of the user's own.
    fast: bool = False
    prompt_file: str | None = None  # Its path. What it holds is in `method`.

    @classmethod
    def of(cls, cfg: Mapping[str, Any]) -> 'RunDescription':
        """Unknown types and options are refused. A Runner of built objects has an empty config."""
        if cfg.get('prompt_source'):  # `read_config` would have moved it.
            raise UserError(
                'Here prompt_source counts only as model.prompts.source. In the model, write '
                "prompts=dict(source=_base_.pop('prompt_source'))."
            )
        method = resolve(MODELS, cfg['model']) if 'model' in cfg else {}
        loader, protocol = cfg.get('test_dataloader') or {}, protocol_of(cfg)
        parts = plain({key: loader.get(key) for key in ('sampler', 'collate_fn')})
        parts['data_preprocessor'] = plain(cfg.get('data_preprocessor'))
        source = ((cfg.get('model') or {}).get('prompts') or {}).get('source') or {}
        return cls(
            backbone=method.pop('backbone', {}),
            method=method,
            dataset=resolve_dataset(loader['dataset']) if 'dataset' in loader else {},
            protocol=protocol,
            shuffle=(loader.get('sampler') or {}).get('shuffle', True),
            batch_size=protocol.batch_size or loader.get('batch_size', 1),
            amp=bool((cfg.get('test_cfg') or {}).get('fp16')),
            checkpoint=checkpoint_path(cfg.get('load_from')),
            loading={key: part for key, part in parts.items() if part and not _is_stock(part)},
            fast=asks_for_fast(cfg),
            prompt_file=source.get('descriptions') or source.get('coop'),
        )

    @property
    def protocol_settings(self) -> Settings:
        return plain(dict(name=self.protocol.name, **asdict(self.protocol)))

    def input_files(self) -> list[tuple[str, Any]]:
        """The user's own files that the model is read from, each with its role."""
        backbone = self.backbone
        named = 'name' in backbone and Weights.find(backbone['name'], backbone['pretrained'])
        paths = [*(named.local_files() if named else ()), backbone.get('checkpoint')]
        paths += [self.checkpoint, self.prompt_file]
        configs = [('the config', path) for path in config_files()]
        return [*(('a file of the model', path) for path in paths), *configs]

    def settings(self, loader: StreamLoader, checkpoint: str | None) -> Settings:
        """With what only the loaded weights and data can tell, as `results.json` has it."""
        model = loader.model
        method = {'type': type(model).__name__, **self.method}
        method['prompts'] = {**method.get('prompts', {}), 'templates': model.prompts.templates}
        settings = dict(
            method=method,
            backbone=dict(model.backbone.identity, preprocess=model.backbone.preprocess_cfg),
            dataset=self.dataset or dict(type=type(loader.dataset).__name__),
            protocol=self.protocol_settings,
            order=loader.order_name,
            seed=loader.seed,
            batch_size=loader.batch_size,
            **self.loading,
            precision=model.backbone.precision,
            **model.backbone.speed_settings,
            checkpoint=checkpoint and file_digest(checkpoint),
            classes=model.classes,
            data={domain.name: fingerprint(domain) for domain in loader.samples.domains},
        )
        return plain(settings)


def asks_for_fast(cfg: Mapping[str, Any]) -> bool:
    return ((cfg.get('default_hooks') or {}).get('adaptation') or {}).get('fast', False)


def _is_stock(part: Any) -> bool:
    name = part.get('type', '') if isinstance(part, dict) else part
    return name.rpartition('.')[2] in STOCK_TYPES


def checkpoint_path(load_from: str | None) -> str | None:
    """mmpretrain's scripts demand a checkpoint, so the word 'none' stands for none."""
    return None if str(load_from).lower() in ('none', '') else load_from


def fingerprint(domain: Domain) -> str:
    """Of all the labels and a few images: enough to tell one copy of a data set from another."""
    checksum = hashlib.sha256(domain.labels.astype('<i8').tobytes())
    for row in np.linspace(0, len(domain) - 1, SAMPLED_IMAGES).astype(int):
        image = domain.images[row]
        if isinstance(image, np.ndarray):
            checksum.update(image.tobytes())
        elif Path(image).is_file():
            checksum.update(Path(image).read_bytes())
    return checksum.hexdigest()[:16]
