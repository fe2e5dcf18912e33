#!/usr/bin/env python
"""Measures the tables of docs/measurements/real_images.md, which explains the arguments."""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from more_itertools import chunked
from PIL import Image
from scipy.stats import mannwhitneyu
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from adaprompt_plugin import Method
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.config.loading import read_config
from adaprompt_plugin.methods.core.harm import doubt
from adaprompt_plugin.predict import outliers
from adaprompt_plugin.registry import MODELS
from adaprompt_plugin.stages import Pool, Restraint
from adaprompt_plugin.utils.files import replacing, write_bytes

BACKBONES = dict(
    b32=('ViT-B-32-quickgelu', 'openai'),
    b16=('ViT-B-16-quickgelu', 'openai'),
    siglip2=('ViT-B-16-SigLIP2', 'webli'),
)
FOUR = 'eurosat', 'dtd_72px', 'caltech101', 'pacs_sketch'
SEVEN = (
    *('brain_mri', 'elpv_solar', 'food101', 'gtsrb'),
    *('intel_scenes', 'neu_steel', 'office_webcam_dslr'),
)
SETS = *FOUR, *SEVEN
MOST_LOSS = dict(Full=1.5, Few=2, Tail=2, One=3, Small=3)  # What any set may lose, in points.
SHAPES = tuple(MOST_LOSS)
STAGES = read_config('auto', '_base_/methods').model.stages

Play = Callable[[Method, Tensor], Tensor]
Record = dict[str, Any]


class ImageSet(NamedTuple):
    features: Tensor
    labels: np.ndarray
    classes: tuple[str, ...]


def folders(shape: str, labels: np.ndarray, classes: int) -> Iterator[np.ndarray]:
    """The rows of each folder of this shape."""
    rows = np.arange(len(labels))
    if shape == 'Each':
        yield from (rows[labels == k] for k in np.flatnonzero(np.bincount(labels) >= 15))
        return
    for seed in range(dict(Few=5, Tail=3, One=5).get(shape, 1)):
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
            'Repeated': np.resize(rows[labels == order[0]], 10_000),
        }[shape]


def fit(model: Method, features: Tensor) -> Tensor:
    return model.fit(features)


def step(model: Method, features: Tensor, batch_size: int = 64) -> Tensor:
    return torch.cat([model.step(batch) for batch in features.split(batch_size)])


def right(logits: Tensor, labels: np.ndarray) -> np.ndarray:
    """100 for each image that gets its label, and 0 for the others."""
    return 100.0 * (logits.argmax(dim=-1).numpy() == labels)


def taught_fit(model: Method, features: Tensor, rows: np.ndarray, labels: np.ndarray) -> Tensor:
    model.reset()
    model.teach(features[rows], labels.tolist())
    return model.fit(features)


def chosen_labels(logits: Tensor, labels: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """The rows that people teach, for each of their ways and up to 5, 20 and 100 labels."""
    rows, correct = np.arange(len(labels)), right(logits, labels) > 0
    surest = logits.softmax(dim=-1).amax(dim=-1).argsort(descending=True, stable=True).numpy()
    order = np.random.default_rng(0).permutation(logits.shape[1])
    ways = [
        ('Only mistakes', rows[~correct]),
        ('Only easy ones', surest[correct[surest]]),
        *(('Only one class', rows[labels == label]) for label in order[:2]),
        ('Random', rows),
    ]
    for way, chosen in ways:
        for count in sorted({min(count, len(chosen)) for count in (5, 20, 100)} - {0}):
            yield way, chosen[:count]


class Bench:
    """One backbone's features and models. What it has to encode is kept in `cache`."""

    def __init__(self, real: Path, cache: Path, backbone: str = 'b32') -> None:
        self.real, self.cache, self.name = real, cache, backbone
        self.backbone = OpenCLIP(*BACKBONES[backbone])
        self.backbone.text.stores_features = True
        self._selectors: dict[tuple[str, ...], Any] = {}

    def images(self, name: str) -> ImageSet:
        given = np.load(self.real / f'features/{name}.npz')
        key = 'features' if self.name == 'b32' else self.name
        features = given[key] if key in given else self.encoded(name)
        classes = tuple(map(str, given['classes']))
        return ImageSet(torch.from_numpy(features).float(), given['labels'].astype(int), classes)

    def files(self, name: str) -> list[Path]:
        root = self.real if name in FOUR else self.real / name
        return [root / path for path in np.load(self.real / f'features/{name}.npz')['paths']]

    def encoded(self, name: str) -> np.ndarray:
        if not (
            path := self.cache / f'{name}.{self.name}{"_fast" * self.backbone.fast}.npy'
        ).exists():
            parts = []
            for batch in chunked(self.files(name), 64):
                pictures = (Image.open(file).convert('RGB') for file in batch)
                pixels = [pil_to_tensor(self.backbone.fit(picture)) for picture in pictures]
                parts.append(self.backbone(torch.stack(pixels)))
            with replacing(path) as file:
                np.save(file, torch.cat(parts).numpy())
        return np.load(path)

    def model(self, method: str, classes: tuple[str, ...], **options: Any) -> Method:
        cfg = read_config(method, '_base_/methods').model
        model = MODELS.build(dict(cfg, backbone=self.backbone, **options))
        if method == 'auto' and options.get('broad_templates', True):  # To encode each text once.
            model.selector = self._selectors.setdefault(classes, model.selector)
        model.set_classes(classes)
        return model

    def measure(
        self,
        method: str = 'auto',
        play: Play = fit,
        sets: Sequence[str] = SETS,
        shapes: Sequence[str] = SHAPES,
        **options: Any,
    ) -> Iterator[Record]:
        """For each folder, zero-shot's accuracy, the gain over it, and that of the worst class."""
        for name in sets:
            features, labels, classes = self.images(name)
            model, plain = self.model(method, classes, **options), self.model('zeroshot', classes)
            for shape in shapes:
                for rows in filter(len, folders(shape, labels, len(classes))):
                    model.reset()
                    before = right(plain.predict(features[rows]), labels[rows])
                    gains = right(play(model, features[rows]), labels[rows]) - before
                    by_class = pd.Series(gains).groupby(labels[rows])
                    worst = by_class.mean()[by_class.size() >= 15].min()
                    record = dict(zero_shot=before.mean(), gain=gains.mean(), worst_class=worst)
                    yield dict(set=name, shape=shape, **record)


# Each of these gives a backbone's records for a table.


def main(bench: Bench) -> Iterator[Record]:
    return bench.measure(shapes=[*SHAPES, 'Each'])


def stream(bench: Bench) -> Iterator[Record]:
    return bench.measure(play=step, shapes=[*SHAPES, 'Each', 'Sorted'])


def rivals(bench: Bench) -> Iterator[Record]:
    for method in 'transclip', 'stata':
        yield from (dict(record, row=method) for record in bench.measure(method))


def ablation(bench: Bench) -> Iterator[Record]:
    rows: dict[str, Any] = {'Everything': {}, 'No broad templates': dict(broad_templates=False)}
    for stage in 'ClassShares', 'ClassMeans', 'EvenDiscriminant', 'NeighbourVote', 'Restraint':
        rows[f'No {stage}'] = dict(stages=[other for other in STAGES if other.type != stage])
    for row, options in rows.items():
        yield from (dict(record, row=row) for record in bench.measure(**options))


def later(bench: Bench) -> Iterator[Record]:
    """The classifier that a fit to half of a folder leaves, on the other half of the whole set."""
    for name in SETS:
        features, labels, classes = bench.images(name)
        model, plain = bench.model('auto', classes), bench.model('zeroshot', classes)
        before = right(plain.predict(features[1::2]), labels[1::2]).mean()
        for shape in SHAPES:
            for rows in folders(shape, labels, len(classes)):
                model.reset()
                model.fit(features[rows[rows % 2 == 0]])
                gain = right(model.predict(features[1::2]), labels[1::2]).mean() - before
                yield dict(set=name, shape=shape, gain=gain)


def settings(bench: Bench) -> Iterator[Record]:
    """The gains under other options of `Restraint`, the last stage that changes untaught labels."""
    for name in SETS:
        features, labels, classes = bench.images(name)
        model = bench.model('auto', classes, stages=STAGES[:5])
        text = bench.backbone.logit_scale * model.prompts.untouched[0]
        for shape in *SHAPES, 'Each':
            for rows in filter(len, folders(shape, labels, len(classes))):
                model.reset()
                unit, logits = F.normalize(features[rows]), model.fit(features[rows])
                before = right(unit @ text.T, labels[rows]).mean()
                for options in itertools.product((0.18, 0.23, 0.28, 0.33), (0.05, 0.095, 0.2, 1)):
                    (stage := Restraint(*options)).start(text)
                    stage.fit(pool := Pool(unit, text, model.classify(unit), logits, logits))
                    gain = right(pool.logits, labels[rows]).mean() - before
                    yield dict(set=name, shape=shape, options=str(options), gain=gain)


def teaching(bench: Bench) -> Iterator[Record]:
    """The gain over untaught `auto` on the whole folder, and the accuracy on the other images."""
    for name in SETS:
        features, labels, classes = bench.images(name)
        model, budget = bench.model('auto', classes), max(20, 2 * len(classes))
        suggested, untaught = model.suggest(features, budget).numpy(), model.fit(features)
        trials = [(way, rows, labels[rows]) for way, rows in chosen_labels(untaught, labels)]
        trials.append(('Suggested', suggested, labels[suggested]))
        for generator in map(np.random.default_rng, range(2)):
            slips = generator.permutation(budget) < budget / 10
            given = labels[suggested] + slips * generator.integers(1, len(classes), budget)
            trials.append(('Suggested, a tenth wrong', suggested, given % len(classes)))
        for way, rows, given in trials:
            after = right(taught_fit(model, features, rows, given), labels)
            gain = after.mean() - right(untaught, labels).mean()
            yield dict(set=name, row=way, gain=gain, others=np.delete(after, rows).mean())


def added_classes(bench: Bench) -> Iterator[Record]:
    """A fifth of the classes, and their images, come after the others have been taught."""
    for name in SETS:
        features, labels, classes = bench.images(name)
        if (first := len(classes) - max(1, len(classes) // 5)) < 2:
            continue
        model, early = bench.model('auto', classes), np.flatnonzero(labels < first)
        untaught = right(model.fit(features), labels)
        narrow = bench.model('auto', classes[:first], broad_templates=False)
        suggested = early[narrow.suggest(features[early], 100).numpy()]
        for rows in (suggested[:count] for count in (5, 20, 100)):
            gains = right(taught_fit(model, features, rows, labels[rows]), labels) - untaught
            yield dict(set=name, gain=gains.mean(), added=gains[labels >= first].mean())


def confidence(bench: Bench) -> Iterator[Record]:
    """The mean confidence less the accuracy, and how well confidence sorts right from wrong."""
    for name in SETS:
        features, labels, classes = bench.images(name)
        model, nothing = bench.model('auto', classes), np.arange(0)
        trials = {'No labels': (model.fit(features), nothing)}
        doubted = bool(doubt(model.findings()))
        zero_shot = right(model.predict_untouched(features), labels).mean()
        suggested = model.suggest(features, 40).numpy()
        for row, rows in ('40 suggested', suggested), ('40 random', np.arange(40)):
            trials[row] = taught_fit(model, features, rows, labels[rows]), rows
        bold = bench.model('auto', classes, stages=STAGES[:5])
        trials['No safeguards'] = bold.fit(features), nothing
        for row, (logits, rows) in trials.items():
            correct = np.delete(right(logits, labels), rows)
            sure = np.delete(100 * logits.softmax(dim=-1).amax(dim=-1).numpy(), rows)
            record = dict(excess=sure.mean() - correct.mean(), auroc=auroc(sure, correct > 0))
            yield dict(set=name, row=row, zero_shot=zero_shot, doubted=doubted, **record)


def rejecting(bench: Bench) -> Iterator[Record]:
    """A third of the classes are left off the list, or a fit to this set meets the other sets."""
    for name in SETS:
        features, labels, classes = bench.images(name)
        features, model = F.normalize(features), bench.model('auto', classes)
        model.fit(features[::2])
        logits, fitted = model.text_logits(features), features[::2]
        found = [('Own, no class off', outliers.belonging(features, logits) < outliers.THRESHOLD)]
        for other in SETS:
            new = F.normalize(bench.images(other).features[1:600:2])
            row = 'Foreign, the same set' if other == name else 'Foreign, another set'
            found.append((row, outliers.foreign(new, fitted, model)))
        for seed in range(5 if len(classes) > 2 else 0):
            kept = np.random.default_rng(seed).permutation(len(classes))[round(len(classes) / 3) :]
            score, own = outliers.belonging(features, logits[:, kept]), np.isin(labels, kept)
            yield dict(set=name, row='AUROC', percent=auroc(score.numpy(), own))
            rejected, mask = score < outliers.THRESHOLD, torch.from_numpy(own)
            found += [('Own, a third off', rejected[mask]), ('Outliers', rejected[~mask])]
        for row, mask in found:
            yield dict(set=name, row=row, percent=100 * float(mask.float().mean()))


def fast(bench: Bench) -> Iterator[Record]:
    """What `auto` gains on each whole set from `--fast`."""
    for name in SETS:
        features, labels, classes = bench.images(name)
        exact = right(bench.model('auto', classes).fit(features), labels).mean()
        model = MODELS.build(dict(type='Auto', backbone=bench.backbone))
        model.set_fast(True)
        model.set_classes(classes)
        gain = right(model.fit(torch.from_numpy(bench.encoded(name))), labels).mean() - exact
        model.set_fast(False)
        yield dict(set=name, shape='Full', gain=gain)


def auroc(scores: np.ndarray, high: np.ndarray) -> float:
    if high.all() or not high.any():
        return np.nan
    return 100 * mannwhitneyu(scores[high], scores[~high]).statistic / (high.sum() * (~high).sum())


# These print the records of all the backbones.


def show_gains(records: pd.DataFrame) -> None:
    rows = ['model', 'row'] if 'row' in records else ['model']
    shaped, each = (records[(records['shape'] == 'Each') == wanted] for wanted in (False, True))
    by_set = shaped.pivot_table('gain', [*rows, 'set'], 'shape', sort=False)
    show(by_set.groupby(rows, sort=False).agg(['mean', 'min']))
    if len(each):
        losing = each.assign(lose_10=each.gain <= -10).groupby('model', sort=False)
        show(losing.agg(dict(gain=['size', 'mean', 'min'], lose_10='sum')))
    if 'row' not in records:
        full = records[records['shape'] == 'Full'].set_index(['model', 'set'])
        show(by_set.join(full.filter(['zero_shot', 'worst_class'])))


def show_held_out(records: pd.DataFrame) -> None:
    """Each set's gains with the options that do best on the other ten, where harm counts most."""

    def merit(tried: pd.DataFrame) -> float:
        gains = tried.pivot_table('gain', ['model', 'set'], 'shape')[list(SHAPES)]
        each = tried.gain[tried['shape'] == 'Each']
        too_much = -(gains + pd.Series(MOST_LOSS)).clip(upper=0).sum(axis=None)
        return (
            gains.mean(axis=None) - too_much / 5 - (each <= -25).sum() - 20 * (each <= -10).mean()
        )

    chosen = []
    for name in records['set'].unique():
        best = records[records['set'] != name].groupby('options').apply(merit).idxmax()
        print(f'Without {name}, evidence and allowance are {best}.')
        chosen.append(records[(records['set'] == name) & (records['options'] == best)])
    show_gains(pd.concat(chosen))


def show_by_set(records: pd.DataFrame) -> None:
    rows = ['row', 'model'] if 'row' in records else ['model']
    for column in records.columns.drop([*rows, 'set']):
        table = records.astype({column: float}).pivot_table(column, rows, 'set', sort=False)
        trials = records.groupby(rows)[column]
        means = dict(seven=table[list(table.columns.intersection(SEVEN))].mean(axis=1))
        means |= dict(mean=table.mean(axis=1), lowest=trials.min(), highest=trials.max())
        print(f'\n{column}', end='')
        show(table.rename(columns=lambda name: name[:7]).assign(**means))


def show(table: pd.DataFrame) -> None:
    print(f'\n{table.round(1).to_string()}', flush=True)


TABLES = {
    **{table: show_gains for table in (main, stream, later, rivals, ablation, fast)},
    **{table: show_by_set for table in (teaching, added_classes, confidence, rejecting)},
    settings: show_held_out,
}

if __name__ == '__main__':
    by_name = {table.__name__: table for table in TABLES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('real', type=Path, metavar='REAL')
    parser.add_argument('tables', nargs='+', choices=by_name)
    parser.add_argument('--backbones', nargs='+', choices=BACKBONES, default=list(BACKBONES))
    parser.add_argument('--cache', type=Path, default=Path('work_dirs/auto_figures'))
    args = parser.parse_args()
    bench_of = functools.cache(functools.partial(Bench, args.real, args.cache))
    for table in map(by_name.__getitem__, args.tables):
        print(f'\n# {table.__name__}')
        paths = {name: args.cache / f'{table.__name__}.{name}.csv' for name in args.backbones}
        for name in (name for name, path in paths.items() if not path.exists()):
            records = pd.DataFrame(table(bench_of(name))).assign(model=name)
            write_bytes(paths[name], records.to_csv(index=False).encode())
        TABLES[table](pd.concat(map(pd.read_csv, paths.values()), ignore_index=True))
