"""The settings of a run that is under way, as its snapshots and its record state them."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..datasets import Domain
from ..datasets.protocol import Protocol
from ..files import file_digest
from ..methods import Method
from ..registry import MODELS
from ..settings import Settings, describe_protocol, plain, resolve, resolve_dataset

SAMPLED_IMAGES = 8


def describe_run(
    cfg: Any,
    model: Method,
    dataset: Any,
    domains: Sequence[Domain],
    protocol: Protocol,
    checkpoint: str | None,
    **stream: Any,
) -> Settings:
    """A Runner that was given built objects has no config of them, and they go by their types."""
    method: Settings = dict(type=type(model).__name__)
    if 'model' in cfg:
        method = resolve(MODELS, cfg.model)
    method.pop('backbone', None)
    method.setdefault('prompts', {})['templates'] = model.prompts.templates
    dataset_cfg = cfg.get('test_dataloader', {}).get('dataset')
    settings = dict(
        method=method,
        backbone=dict(model.backbone.identity, preprocess=model.backbone.preprocess_cfg),
        dataset=resolve_dataset(dataset_cfg) if dataset_cfg else dict(type=type(dataset).__name__),
        protocol=describe_protocol(protocol),
        **stream,
        precision=model.backbone.precision,
        checkpoint=checkpoint and file_digest(checkpoint),
        classes=model.classes,
        data={domain.name: fingerprint(domain) for domain in domains},
    )
    return plain(settings)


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
