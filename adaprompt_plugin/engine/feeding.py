"""The loader that a method needs: its backbone's preprocessing, its views, features or pixels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..datasets import Domain
from ..datasets.loader import BatchLoader
from ..datasets.reader import BatchReader, extra_steps
from ..datasets.store import FeatureStore
from ..methods import Method


def images_per_batch(model: Method, batch_size: int) -> int:
    """Views count towards the batch size. Methods that use them treat each image alone."""
    return max(1, batch_size // model.views)


def store_obstacle(model: Method, dataset: Any = None) -> str | None:
    """Why features cannot be stored, if they cannot."""
    if model.tunes_image_tower:
        return f'{type(model).__name__} tunes the image tower'
    if model.views > 1:
        return f'{type(model).__name__} draws new views for every seed'
    if extra_steps(dataset):
        return "the data set's pipeline changes the images"
    return None


def make_loader(
    model: Method,
    domains: Sequence[Domain],
    batches: Sequence[np.ndarray],
    seed: int,
    store_root: Path | None = None,
    dataset: Any = None,
    workers: int | None = None,
) -> BatchLoader:
    backbone, dim = model.backbone, model.prompts.untouched.shape[-1]
    reader = BatchReader(
        domains,
        backbone.fit,
        model.views,
        model.augmix,
        seed,
        steps=extra_steps(dataset),
        store=FeatureStore(store_root, backbone.feature_key(), dim) if store_root else None,
        shelf=f'{type(dataset).__name__}/{getattr(dataset, "severity", "")}',
    )
    encode = None if model.tunes_image_tower else backbone
    return BatchLoader(reader, batches, encode, backbone.device, workers, dataset)
