#!/usr/bin/env python
"""Measures the tables of docs/measurements/real_images.md, which explains the arguments."""

import argparse
import functools
import itertools
import runpy
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from adaprompt_plugin import Method
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.config.loading import read_config
from adaprompt_plugin.evaluation.metrics import calibration_error, reliability
from adaprompt_plugin.predict import outliers
from adaprompt_plugin.registry import MODELS
from adaprompt_plugin.utils.devices import peak_memory

BACKBONES = dict(b32='ViT-B-32-quickgelu', b16='ViT-B-16-quickgelu', rn50='RN50-quickgelu')
IMAGES = dict(b16=700, rn50=800)  # Images per set, for backbones without given features.
SETS = 'eurosat', 'dtd_72px', 'caltech101', 'pacs_sketch'
DOMAINS = 'pacs_art_painting', 'pacs_photo'
CORRUPTIONS = 'gaussian_noise', 'motion_blur', 'fog', 'contrast', 'jpeg_compression'
CIFAR_IMAGES = {5: 1000, 3: 2000}  # By severity.
SHAPES = 'Full', 'Few', 'Tail', 'One', 'Small'

Play = Callable[[Method, Tensor], Tensor]


class ImageSet(NamedTuple):
    features: Tensor
    labels: np.ndarray
    classes: tuple[str, ...]


def folders(shape: str, labels: np.ndarray, classes: int) -> Iterator[np.ndarray]:
    """The rows of each folder of this shape."""
    rows = np.arange(len(labels))
    for seed in range(dict(Few=5, Tail=3, One=5, Repeated=2, Three=2).get(shape, 1)):
        generator = np.random.default_rng(seed)
        order = generator.permutation(classes)
        yield {
            'Full': rows,
            'Few': rows[np.isin(labels, order[: max(2, round(0.3 * classes))])],
            'Tail': rows[generator.random(len(rows)) < 0.02 ** (order[labels] / (classes - 1))],
            'One': rows[labels == order[0]],
            'Small': rows[:100],
            'Thin': np.unique(labels, return_index=True)[1],
            'Sorted': labels.argsort(kind='stable'),
            'Three': rows[np.isin(labels, order[:3])],
            'Repeated': np.resize(rows[labels == order[0]], 10_000),
        }[shape]


def fit(model: Method, features: Tensor) -> Tensor:
    return model.fit(features)


def step(model: Method, features: Tensor, batch_size: int = 64) -> Tensor:
    return torch.cat([model.step(batch) for batch in features.split(batch_size)])


def fit_other_half(model: Method, features: Tensor) -> Tensor:
    """Each image is predicted by a model that was fitted without it."""
    logits = torch.empty(len(features), len(model.classes))
    for half in 0, 1:
        model.reset()
        model.fit(features[1 - half :: 2])
        logits[half::2] = model.predict(features[half::2])
    return logits


def scores(logits: Tensor, labels: np.ndarray) -> tuple[float, float]:
    """The accuracy and the calibration error."""
    confidences, predicted = (part.numpy() for part in logits.softmax(dim=-1).max(dim=-1))
    correct = predicted == labels
    return 100 * correct.mean(), calibration_error(reliability(confidences, correct))


class Bench:
    """One backbone's features and models. What it has to encode is kept in `cache`."""

    def __init__(self, real: Path, reference: Path, cache: Path, backbone: str = 'b32') -> None:
        self.real, self.reference, self.cache, self.name = real, reference, cache, backbone
        self.backbone = OpenCLIP(BACKBONES[backbone], 'openai')
        self._contests: dict[tuple[str, ...], Any] = {}

    def images(self, name: str) -> ImageSet:
        given = self.name == 'b32' and name in SETS
        path = (
            self.real / f'features/{name}.npz' if given else self.cache / f'{self.name}_{name}.npz'
        )
        if not path.exists():
            pictures, labels, classes = self._pictures(name)
            self.cache.mkdir(parents=True, exist_ok=True)
            np.savez(path, features=self._encode(pictures), labels=labels, classes=classes)
        file = np.load(path)
        features = torch.from_numpy(file['features']).float()
        return ImageSet(features, file['labels'].astype(int), tuple(map(str, file['classes'])))

    def model(self, method: str, classes: tuple[str, ...], **options: Any) -> Method:
        cfg = read_config(method, '_base_/methods').model
        model = MODELS.build(dict(cfg, backbone=self.backbone, **options))
        if method == 'auto' and options.get('broad_templates', True):  # To encode each text once.
            model.selector = self._contests.setdefault(classes, model.selector)
        model.set_classes(classes)
        return model

    def measure(
        self,
        method: str = 'auto',
        play: Play = fit,
        sets: Sequence[str] = SETS,
        shapes: Sequence[str] = SHAPES,
        **options: Any,
    ) -> pd.DataFrame:
        """For each set and shape, the mean gain over zero-shot and both calibration errors."""
        records = []
        for name in sets:
            features, labels, classes = self.images(name)
            model, plain = self.model(method, classes, **options), self.model('zeroshot', classes)
            for shape in shapes:
                for rows in filter(len, folders(shape, labels, len(classes))):
                    model.reset()
                    accuracy, error = scores(play(model, features[rows]), labels[rows])
                    before, error_before = scores(plain.predict(features[rows]), labels[rows])
                    records.append((name, shape, accuracy - before, error, before, error_before))
        columns = ['set', 'shape', 'gain', 'error', 'zero-shot', 'its error']
        return pd.DataFrame(records, columns=columns).groupby(['set', 'shape'], sort=False).mean()

    def _pictures(self, name: str) -> tuple[list[Image.Image], np.ndarray, np.ndarray]:
        if name.startswith('cifar'):
            source, severity, corruption = name.split('_', 2)
            count = CIFAR_IMAGES[int(severity)]
            clean = np.load(self.reference / f'{source}_test.npz')
            maker = runpy.run_path(str(self.reference / 'make_cifar_c.py'))
            arrays = maker['corrupt'](clean['images'][:count], maker[corruption], int(severity))
            return list(map(Image.fromarray, arrays)), clean['labels'][:count], clean['classes']
        given = np.load(self.real / f'features/{name if name in SETS else "pacs_sketch"}.npz')
        if name in SETS:
            paths = [self.real / path for path in given['paths'][: IMAGES[self.name]]]
        else:
            paths = sorted((self.real / name.replace('_', '/', 1)).glob('*/*'))
            paths = [paths[row] for row in np.random.default_rng(0).permutation(len(paths))]
        labels = np.array([list(given['classes']).index(path.parent.name) for path in paths])
        return [Image.open(path).convert('RGB') for path in paths], labels, given['classes']

    def _encode(self, pictures: list[Image.Image]) -> np.ndarray:
        pixels = torch.stack([pil_to_tensor(self.backbone.fit(picture)) for picture in pictures])
        self.backbone.set_amp(True)
        features = self.backbone(pixels)
        self.backbone.set_amp(False)
        return features.half().numpy()


def show(title: str, results: pd.DataFrame, each_set: bool = False) -> None:
    table = results.groupby('shape', sort=False).mean().T
    gains = results['gain'].unstack(sort=False)
    table.loc['worst set'] = gains.min()
    table = pd.concat([table, gains]) if each_set else table
    print(f'\n{title}\n{table.round(1).to_string()}', flush=True)


def main_table(bench: Bench) -> None:
    show('auto, fit', bench.measure(), each_set=True)
    show('auto, step', bench.measure(play=step), each_set=True)
    show('auto, new images', bench.measure(play=fit_other_half))


def rivals(bench: Bench) -> None:
    for method in 'transclip', 'stata':
        show(method, bench.measure(method))


def safety(bench: Bench) -> None:
    show('One image a class', bench.measure(shapes=['Thin']), each_set=True)
    show('Streams', bench.measure(play=step, shapes=['Sorted', 'Repeated']), each_set=True)
    one_by_one = functools.partial(step, batch_size=1)
    show('Batch size 1', bench.measure(play=one_by_one, shapes=[*SHAPES, 'Sorted']), each_set=True)


def after_one_class(bench: Bench) -> None:
    """The first 512 images of other classes, after 10,000 of one class."""
    for name in SETS:
        features, labels, classes = bench.images(name)
        model, plain = bench.model('auto', classes), bench.model('zeroshot', classes)
        for rows in folders('Repeated', labels, len(classes)):
            later = np.flatnonzero(labels != labels[rows[0]])[:512]
            model.reset()
            step(model, features[rows])
            logits = model.predict(features[later]), step(model, features[later])
            before = scores(plain.predict(features[later]), labels[later])[0]
            gains = [scores(part, labels[later])[0] - before for part in logits]
            print('After one class of {}: predict {:+.1f}, step {:+.1f}'.format(name, *gains))


def teaching(bench: Bench) -> None:
    """Accuracy on the untaught images. The label budget is max(20, 2 x classes)."""
    records = []
    for name in SETS:
        features, labels, classes = bench.images(name)
        model, budget = bench.model('auto', classes), max(20, 2 * len(classes))
        suggested = model.suggest(features, 4 * budget).numpy()
        trials = [('None', suggested[:0], 0)]
        trials += [(f'Suggested x{n}', suggested[: int(n * budget)], 0) for n in (0.5, 1, 2, 4)]
        for generator in map(np.random.default_rng, range(3)):
            drawn = generator.permutation(len(labels))
            trials += [(f'Random x{n}', drawn[: n * budget], 0) for n in (1, 4)]
            mistakes = generator.integers(1, len(classes), budget) * (
                generator.permutation(budget) < budget / 10
            )
            trials.append(('Suggested x1, a tenth wrong', suggested[:budget], mistakes))  # type: ignore[arg-type]
        for trial, rows, wrong in trials:
            model.reset()
            model.teach(features[rows], (labels[rows] + wrong) % len(classes))
            others = np.setdiff1d(np.arange(len(labels)), rows)
            records.append((trial, name, *scores(model.fit(features)[others], labels[others])))
    _by_set(records, ['accuracy', 'calibration error'])


def rejecting(bench: Bench) -> None:
    """Measure rejection with a third of the classes unlisted (five seeds), and with none."""
    records = []
    for name in SETS:
        features, labels, classes = bench.images(name)
        features, model = F.normalize(features), bench.model('auto', classes)
        for seed in [*range(5), None]:
            order = np.random.default_rng(seed).permutation(len(classes))
            kept = np.sort(order[0 if seed is None else round(len(classes) / 3) :])
            model.set_classes([classes[label] for label in kept])
            model.choose_templates(features)
            score = outliers.belonging(features, model.text_logits(features)).numpy()
            own, others = score[np.isin(labels, kept)], score[~np.isin(labels, kept)]
            found = {
                f'Own rejected, {"none" if seed is None else "a third"} off': own
                < outliers.THRESHOLD
            }
            if len(others):
                found |= {
                    'AUROC': others[:, None] < own,
                    'Outliers rejected': others < outliers.THRESHOLD,
                }
            records += [(figure, name, 100 * hits.mean()) for figure, hits in found.items()]
    _by_set(records, ['percent'])


def _by_set(records: Sequence[Any], columns: list[str]) -> None:
    frame = pd.DataFrame(records, columns=['row', 'set', *columns])
    for column in columns:
        table = frame.pivot_table(column, 'row', 'set', sort=False)
        print(f'\n{column}\n{table.assign(mean=table.mean(axis=1)).round(1).to_string()}')


def domains(bench: Bench) -> None:
    for play in fit, step:
        show(f'Other domains, {play.__name__}', bench.measure(play=play, sets=DOMAINS), True)


def cifar(bench: Bench) -> None:
    for source in 'cifar10_5', 'cifar10_3', 'cifar100_5':
        sets = [f'{source}_{corruption}' for corruption in CORRUPTIONS]
        for method in 'auto', 'adaprompt_plus':
            results = bench.measure(method, step, sets, ['Full', 'Sorted', 'Three'])
            show(f'{source}, {method}', results)


def ablation(bench: Bench) -> None:
    stages = read_config('auto', '_base_/methods').model.stages
    show('Templates alone', bench.measure(stages=[]))
    show('Stages alone', bench.measure(broad_templates=False))
    for stage in stages[:-1]:
        show(f'No {stage.type}', bench.measure(stages=[s for s in stages if s is not stage]))
    show('No LocalPrior', bench.measure(play=step, shapes=['Full', 'Sorted'], stages=stages[:-1]))


def held_out(bench: Bench) -> None:
    """Each set's gain with the options that do best on the other three, over all shapes."""
    gains = {}
    for options in itertools.product((0.25, 0.5, 0.75), (0.12, 0.25, 0.5), (5, 10, 20)):
        stages = read_config('auto', '_base_/methods').model.stages
        stages[0].debias, stages[1].strength, stages[3].neighbours = options
        gains[options] = bench.measure(stages=stages)
    chosen = []
    for name in SETS:
        best = max(gains, key=lambda options: gains[options]['gain'].drop(name).mean())
        print(f'Without {name}: debias, strength and neighbours are {best}')
        chosen.append(gains[best].loc[[name]])
    show('Chosen without the set', pd.concat(chosen), each_set=True)


def scale(bench: Bench) -> None:
    """100,000 images, made from Caltech101's features and noise."""
    features, _, classes = bench.images('caltech101')
    features = torch.nn.functional.normalize(features).repeat(67, 1)[:100_000]
    features += 0.02 * torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    model, started = bench.model('auto', classes), time.process_time()
    model.fit(features)
    fitted = time.process_time()
    bench.backbone(torch.zeros(100, 3, 224, 224, dtype=torch.uint8))
    encoding = 1000 * (time.process_time() - fitted)
    memory = peak_memory(torch.device('cpu')) / 2**30
    print(f'CPU seconds: {fitted - started:.0f} to fit, {encoding:.0f} to encode. {memory:.1f} GiB')


TABLES = dict(
    main=main_table,
    rivals=rivals,
    safety=safety,
    after_one_class=after_one_class,
    domains=domains,
    teaching=teaching,
    rejecting=rejecting,
    cifar=cifar,
    ablation=ablation,
    held_out=held_out,
    scale=scale,
)

if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('real', type=Path, metavar='REAL')
    parser.add_argument('reference', type=Path, metavar='REFERENCE')
    parser.add_argument('tables', nargs='+', choices=TABLES)
    parser.add_argument('--backbone', choices=BACKBONES, default='b32')
    parser.add_argument('--cache', type=Path, default=Path('work_dirs/auto_figures'))
    args = parser.parse_args()
    bench = Bench(args.real, args.reference, args.cache, args.backbone)
    for table in args.tables:
        TABLES[table](bench)
