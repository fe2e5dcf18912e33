"""What the benchmark runs: noise the size of CIFAR's images, under real class names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.config import Config
from torch import Tensor

from ...config.loading import load_config
from ...datasets.base import WHOLE, Domain, DomainDataset
from ...datasets.cifar_c import CIFAR10C, CIFAR100C
from ...datasets.wordnet import class_names
from ...methods import Method
from ...registry import DATASETS
from ...utils.errors import UserError

BATCH = 64
SCATTER = 0.1


@DATASETS.register_module()
class BenchmarkNoise(DomainDataset):
    """One batch of images over and over, so that a long stream takes next to no memory."""

    def __init__(self, classes: int, batches: int) -> None:
        super().__init__()
        self.classes = names_of(classes)
        noise = np.random.default_rng(0).integers(0, 256, (BATCH, 32, 32, 3), np.uint8)
        self.domains = [Domain(WHOLE, list(noise) * batches, np.arange(batches * BATCH) % classes)]


def names_of(count: int) -> list[str]:
    """The names of the benchmark with so many classes, or else ImageNet's first."""
    imagenet = list(class_names('imagenet', 'lemma'))
    if not 2 <= count <= len(imagenet):
        raise UserError(f'The benchmark takes 2 to {len(imagenet)} classes, not {count}.')
    known = [CIFAR10C.classes, CIFAR100C.classes, class_names('tiny', 'lemma')]
    return next((list(names) for names in known if len(names) == count), imagenet[:count])


def fill_memory(model: Method, features: Tensor) -> None:
    """Stages are slowest with a full memory, and real features would take minutes to fill it.

    We scatter synthetic features around real ones. With random features, the selected templates
    would change at every fit.
    """
    if chain := model.stage_chain:
        near = F.normalize(features)[torch.arange(chain.memory) % len(features)]
        chain.features = F.normalize(near + SCATTER * F.normalize(torch.randn_like(near)))


@dataclass(frozen=True)
class Workload:
    backbone: Mapping[str, Any]
    method: str = 'adaprompt'
    classes: int = 10
    amp: bool = False
    cached: bool = False
    fast: bool = False

    def config(self, batches: int, work_dir: str) -> Config:
        options: dict[str, Any] = dict(amp=self.amp, store_features=self.cached, fast=self.fast)
        cfg = load_config(f'{self.method}_cifar10c', **options)
        cfg.model.backbone = dict(self.backbone)
        if 'buffer' in cfg.model:  # The buffer fills at once, so every batch makes an update.
            cfg.model.buffer.update(capacity=BATCH, threshold=0.0)
        noise = dict(type='BenchmarkNoise', classes=self.classes, batches=batches)
        cfg.test_dataloader.batch_size, cfg.test_dataloader.dataset = BATCH, noise
        cfg.custom_imports.imports.append(__name__)
        cfg.work_dir, cfg.log_level = work_dir, 'ERROR'
        return cfg
