#!/usr/bin/env python
"""Measures AutoTower's tables in docs/measurements/. A stopped run resumes from its cache."""

import argparse
import functools
import io
import json
import runpy
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from adaprompt_plugin import Method
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.config.loading import read_config
from adaprompt_plugin.datasets.corruptions import BENCHMARK
from adaprompt_plugin.methods.auto.filters import FILTERS
from adaprompt_plugin.methods.auto.own_size import at_height
from adaprompt_plugin.registry import MODELS
from adaprompt_plugin.utils.files import write_json

BACKBONES = dict(b32='ViT-B-32-quickgelu', b16='ViT-B-16-quickgelu', rn50='RN50-quickgelu')
DESIGN = 'gaussian_noise', 'impulse_noise', 'motion_blur', 'fog', 'jpeg_compression'
SETS = 'eurosat', 'dtd_72px', 'caltech101', 'pacs_sketch'
BATCH = 64
ZERO_SHOT_EVERY = 4  # Zero-shot does the same work on each batch, so we time only a few.
METHODS: dict[str, tuple[str, dict[str, Any]]] = dict(
    zeroshot=('zeroshot', {}),
    auto=('auto_unrestrained', {}),
    auto_tower=('auto_tower', {}),
    cheapest=('auto_tower', dict(budget=0.4)),
    filter_only=('auto_tower', dict(budget=1.025)),
    mint=('mint', {}),
    filtered_mint=('mint', {}),
)


class Stream(NamedTuple):
    source: str  # cifar10, cifar100 or a real set
    shift: str = 'clean'  # A corruption, 'continual' for all in turn, or one of `DEGRADATIONS`.
    order: str = 'shuffled'  # Or sorted, three or one, of its classes.


def add_noise(image: Image.Image, seed: int) -> Image.Image:
    noise = np.random.default_rng(seed).normal(0, 40, (image.height, image.width, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def recode(image: Image.Image, _seed: int) -> Image.Image:
    image.save(file := io.BytesIO(), 'JPEG', quality=5)
    return Image.open(file)


DEGRADATIONS: dict[str, Callable[[Image.Image, int], Image.Image]] = dict(
    noise=add_noise,
    blur=lambda image, _: image.filter(ImageFilter.GaussianBlur(min(image.size) / 64)),
    jpeg=recode,
)


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.count = args, args.images
        self.maker = runpy.run_path(str(args.reference / 'make_cifar_c.py'))
        self.features = functools.lru_cache(maxsize=1)(self._features)

    def table(self, streams: Sequence[Stream], methods: Sequence[str]) -> pd.DataFrame:
        rows = {}
        for stream in streams:
            results = {name: self.result(stream, name) for name in self.args.methods or methods}
            row = {name: result['accuracy'] for name, result in results.items()}
            print(*stream, row, results.get('auto_tower', {}).get('tower', ''), flush=True)
            rows[' '.join(stream)] = row
        table = pd.DataFrame(rows)
        return table.assign(mean=table.mean(axis=1)).T

    def timing(self, streams: Sequence[Stream], methods: Sequence[str]) -> pd.DataFrame:
        """The methods take turns at each batch, so that a busy machine slows them alike."""
        [stream] = streams
        images, labels, classes = self._images(stream)
        models = {name: self._model(name, classes) for name in self.args.methods or methods}
        plain, rows = self._model('zeroshot', classes), []
        for index, batch in enumerate(self._batches(images, plain, BATCH)):
            turns = models if index % ZERO_SHOT_EVERY else dict(models, zeroshot=plain)
            for name, model in turns.items():
                started = time.process_time()
                predicted = model.step(model.prepare(batch)).argmax(dim=-1).numpy()
                seconds = time.process_time() - started
                right = np.sum(predicted == labels[index * BATCH :][:BATCH])
                rows.append(dict(method=name, seconds=seconds, right=right, images=len(batch)))
        for name, model in models.items():
            print(name, model.findings().get('tower', ''))
        sums = pd.DataFrame(rows).groupby('method').sum()
        each = sums.div(sums.images, axis='index')
        ratio = each.seconds / each.seconds['zeroshot']
        return pd.DataFrame(dict(ms=1000 * each.seconds, ratio=ratio, accuracy=100 * each.right))

    def result(self, stream: Stream, name: str) -> dict[str, Any]:
        path = self.args.cache / f'{self.args.backbone}_{self.count}_{"_".join(stream)}_{name}.json'
        if not path.exists():
            write_json(path, self._play(stream, name))
        return json.loads(path.read_text())

    def _play(self, stream: Stream, name: str) -> dict[str, Any]:
        images, labels, classes = self._images(stream)
        model = self._model(name, classes)
        batches = self._batches(images, model, 20 if 'mint' in name else BATCH)
        if name == 'filtered_mint' and (
            kind := self.result(stream, 'filter_only')['tower']['filter']
        ):
            batches = (at_height(32, FILTERS[kind], b.float()).round().byte() for b in batches)
        inputs = batches if model.tunes_image_tower else self.features(stream)
        predicted = torch.cat([model.step(batch).argmax(dim=-1) for batch in inputs]).numpy()
        return dict(model.findings(), accuracy=round(100 * np.mean(predicted == labels), 2))

    def _features(self, stream: Stream) -> list[Tensor]:
        images, _, classes = self._images(stream)
        model = self._model('zeroshot', classes)
        return [model.prepare(batch) for batch in self._batches(images, model, BATCH)]

    def _model(self, name: str, classes: Sequence[str]) -> Method:
        config, options = METHODS[name]
        backbone = OpenCLIP(BACKBONES[self.args.backbone], 'openai')
        model = MODELS.build(
            dict(read_config(config, '_base_/methods').model, backbone=backbone, **options)
        )
        model.backbone.set_amp(self.args.amp)
        model.set_classes(classes)
        return model

    @staticmethod
    def _batches(images: list[Image.Image], model: Method, size: int) -> Iterator[Tensor]:
        for start in range(0, len(images), size):
            yield torch.stack([pil_to_tensor(model.backbone.fit(i)) for i in images[start:][:size]])

    def _images(self, stream: Stream) -> tuple[list[Image.Image], np.ndarray, list[str]]:
        cifar = stream.source.startswith('cifar')
        folder = self.args.reference if cifar else self.args.real / 'features'
        file = np.load(folder / f'{stream.source}{"_test" * cifar}.npz')
        labels, classes = file['labels'], list(map(str, file['classes']))
        kept = np.random.default_rng(0).permutation(len(classes))
        kept = kept[: dict(three=3, one=1).get(stream.order)]
        rows = np.flatnonzero(np.isin(labels, kept))[: self.count]
        rows = rows[labels[rows].argsort(kind='stable')] if stream.order == 'sorted' else rows
        if not cifar:
            images = [Image.open(self.args.real / p).convert('RGB') for p in file['paths'][rows]]
            degrade = DEGRADATIONS.get(stream.shift, lambda image, _: image)
            return list(map(degrade, images, rows)), labels[rows], classes
        parts = [clean := file['images'][rows]]
        if stream.shift != 'clean':
            shifts = BENCHMARK if stream.shift == 'continual' else [stream.shift]
            parts = [self.maker['corrupt'](clean, self.maker[shift], 5) for shift in shifts]
        images = list(map(Image.fromarray, np.concatenate(parts)))
        return images, np.tile(labels[rows], len(parts)), classes


OURS = 'zeroshot', 'auto', 'auto_tower'
TABLES = dict(
    main=([Stream('cifar10', shift) for shift in BENCHMARK], [*OURS, 'cheapest', 'mint']),
    parts=([Stream('cifar10', s) for s in DESIGN], [*OURS, 'filter_only', 'mint', 'filtered_mint']),
    cifar100=([Stream('cifar100', shift) for shift in DESIGN], [*OURS, 'mint']),
    safety=(
        [
            *map(Stream, ('cifar10', *SETS)),
            *(Stream('cifar10', 'motion_blur', order) for order in ('sorted', 'three', 'one')),
        ],
        OURS,
    ),
    photos=([Stream('caltech101', shift) for shift in DEGRADATIONS], OURS),
    continual=([Stream('cifar10', 'continual')], OURS),
    time=([Stream('cifar10', 'gaussian_noise')], ['auto_tower', 'cheapest']),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('real', type=Path, metavar='REAL')
    parser.add_argument('reference', type=Path, metavar='REFERENCE')
    parser.add_argument('table', choices=TABLES)
    parser.add_argument('--images', type=int, default=2000, help='of each stream')
    parser.add_argument('--only', nargs='+', help='sets, shifts or orders')
    parser.add_argument('--methods', nargs='+', choices=METHODS)
    parser.add_argument('--backbone', choices=BACKBONES, default='b32')
    parser.add_argument('--amp', action='store_true')
    parser.add_argument('--cache', type=Path, default=Path('work_dirs/tower_figures'))
    args = parser.parse_args()
    streams, methods = TABLES[args.table]
    if not (streams := [s for s in streams if not args.only or set(s) & set(args.only)]):
        parser.error(f'The table {args.table} has none of these streams. Check --only.')
    bench = Bench(args)
    measure = bench.timing if args.table == 'time' else bench.table
    print(measure(streams, methods).round(2).to_string())


if __name__ == '__main__':
    main()
