"""Very many images whose features are cached. Encoding them would take a CPU hours or days."""

import itertools
import zipfile
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ...images.catalog import Catalog
from ...methods import Method
from ...predict.folder import Folder
from ...predict.inputs.paths import Inputs
from ...streams.driver import drive

SCATTER = 3  # The length of the noise around a class's unit text feature.
PER_SHARD, BATCH = 10_000, 1024


def write_encoded_images(model: Method, folder: Path, count: int) -> None:
    """Write shards of one-pixel images, and cache made-up features for them."""
    folder.mkdir()
    for first in range(0, count, PER_SHARD):
        with zipfile.ZipFile(folder / f'{first:08}.zip', 'w') as shard:
            for number in range(first, min(first + PER_SHARD, count)):
                shard.writestr(f'{number:08}.ppm', b'P6 1 1 255\n' + number.to_bytes(3))
    texts, numbers = model.prompts.untouched.mean(dim=0), itertools.count()

    def made_up(pixels: Tensor) -> Tensor:
        own = texts[[next(numbers) % len(texts) for _ in pixels]]
        return F.normalize(own + SCATTER * F.normalize(torch.randn_like(own)))

    # A model with changed methods would not use the cache, so we change only its loader.
    loader = opened(model, folder).loader
    loader.prepare, loader.reader = made_up, replace(loader.reader, fit=lambda image: image)
    drive(loader, lambda batch: None)


def opened(model: Method, folder: Path) -> Folder:
    paths, catalog = Inputs(shards_in(folder)).paths, Catalog(cached=True)
    catalog.survey(paths)
    return Folder(model, paths, catalog, BATCH, workers=0)


def shards_in(folder: Path) -> list[Path]:
    return sorted(folder.glob('*.zip'))


def label_of(model: Method, path: str) -> str:
    """The class that an image's feature was made from."""
    return model.classes[int(Path(path).stem) % len(model.classes)]
