#!/usr/bin/env python
"""Measures the tables of docs/measurements/review.md, which explains the arguments."""

import argparse
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from scipy.stats import hypergeom
from torch import Tensor

from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.config.loading import read_config
from adaprompt_plugin.predict.review.answers import Pictures, Sheet
from adaprompt_plugin.predict.review.audit import RISK
from adaprompt_plugin.predict.review.learner import Fit, MethodLearner
from adaprompt_plugin.predict.review.loop import ReviewLoop
from adaprompt_plugin.registry import MODELS
from adaprompt_plugin.utils.files import write_json

SEVEN = (
    *('brain_mri', 'elpv_solar', 'food101', 'gtsrb'),
    *('intel_scenes', 'neu_steel', 'office_webcam_dslr'),
)
FOUR = 'eurosat', 'dtd_72px', 'caltech101', 'pacs_sketch'
# By the name of the stored features. The four larger sets have only those of ViT-B/32.
BACKBONES = dict(siglip2=('ViT-B-16-SigLIP2', 'webli'), features=('ViT-B-32-quickgelu', 'openai'))
ROUND, MARKS, TARGETS = 20, (20, 60, 100, 200), (90, 95, 98)
SEEDS, SCRIPT_SEEDS, PLAIN_SEEDS = 24, 5, 2
SCHEDULES = (40, 60), (100, 60), (100, 150)  # The plain way's answers to teach, and to check.

Record = dict[str, Any]


class RememberingLearner(MethodLearner):
    """The reviews of a set share their fits, since they are alike until their first draw."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.fits: dict[frozenset[int], Fit] = {}

    def fit(self, classes: Sequence[str], sheet: Sheet, suggestions: int) -> Fit:
        if (key := frozenset(sheet.by_row)) not in self.fits:
            self.fits[key] = super().fit(classes, sheet, 2 * ROUND)
        return self.fits[key]


class ImageSet:
    """Stored features, with the authors' labels as the user. An image's path is its number."""

    def __init__(self, real: Path, name: str) -> None:
        file, kind = (
            np.load(real / f'features/{name}.npz'),
            'siglip2' if name in SEVEN else 'features',
        )
        self.features = F.normalize(torch.from_numpy(file[kind]).float())
        self.classes, self.labels = file['classes'].tolist(), file['labels'].astype(int)
        self.truth = {str(row): self.classes[label] for row, label in enumerate(self.labels)}
        self.pictures = Pictures(list(self.truth))
        model = MODELS.build(
            dict(read_config('auto', '_base_/methods').model, backbone=backbone(kind))
        )
        model.set_classes(self.classes)
        self.learner = RememberingLearner(model, self.features, self.pictures)

    def review(self, target: float | None = None, seed: int = 0) -> ReviewLoop:
        return ReviewLoop(self.learner, list(self.truth), self.pictures, target, seed)

    def answer(self, review: ReviewLoop, paths: Sequence[str]) -> None:
        review.answer({path: self.truth[path] for path in paths})

    def accuracy(self, review: ReviewLoop) -> float:
        return 100 * float(
            np.mean([self.truth[p] == label for p, label in review.labels().items()])
        )


@functools.cache
def backbone(kind: str) -> OpenCLIP:
    model = OpenCLIP(*BACKBONES[kind])
    model.text.stores_features = True
    return model


def curve(images: ImageSet) -> Iterator[Record]:
    review = images.review()
    for answers in range(ROUND, MARKS[-1] + 1, ROUND):
        images.answer(review, review.ask(ROUND))
        yield dict(way='Review', answers=answers, accuracy=images.accuracy(review))
    for seed in range(SCRIPT_SEEDS):
        yield from script(images, seed)


def script(images: ImageSet, seed: int) -> Iterator[Record]:
    """What an engineer would write: a linear head, and the smallest margins first."""
    features = F.normalize(images.features - images.features.mean(dim=0))
    labels = torch.from_numpy(images.labels)
    asked = torch.from_numpy(np.random.default_rng(seed).permutation(len(labels))[:ROUND])
    while len(asked) <= MARKS[-1]:
        logits = features @ linear_head(features[asked], labels[asked], len(images.classes))
        right = (logits.argmax(dim=1) == labels).index_fill(0, asked, True)
        yield dict(way='script', answers=len(asked), accuracy=100 * right.float().mean().item())
        first, second = logits.softmax(dim=1).topk(2).values.T
        asked = torch.cat([asked, (first - second).index_fill(0, asked, 2).argsort()[:ROUND]])


def linear_head(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    weights = torch.zeros(features.shape[1], classes, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=50, history_size=10, line_search_fn='strong_wolfe'
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(features @ weights, labels, reduction='sum')
        (value := value + 0.02 * weights.square().sum()).backward()
        return value

    optimizer.step(loss)
    return weights.detach()


def reviews(images: ImageSet) -> Iterator[Record]:
    """The user takes rounds of 20 questions, but stops at the first answer that is enough."""
    for target, seed in itertools.product(TARGETS, range(SEEDS)):
        review, answers, foreseen = images.review(target, seed), 0, {}
        while not review.done:
            asked, progress = review.ask(ROUND), review.progress()
            foreseen[answers] = progress.remaining
            for path in asked:
                images.answer(review, [path])
                answers += 1
                if review.done:
                    break
        halfway = min(foreseen, key=lambda given: abs(given - answers / 2))
        yield dict(
            target=target,
            answers=answers,
            accuracy=images.accuracy(review),
            bound=review.accuracy_bound,
            forecast=(foreseen[halfway] or 0) / (answers - halfway),
        )


def plain(images: ImageSet) -> Iterator[Record]:
    """Teach, freeze, check a random sample, and repeat. The samples are taught too.

    With `shared`, check k has the risk 5% / (k (k + 1)), so that the risks sum to 5% like ours.
    Otherwise each has the whole 5%, which promises less.
    """
    size = len(images.truth)
    for (taught, checked), seed in itertools.product(SCHEDULES, range(PLAIN_SEEDS)):
        review, generator = images.review(), np.random.default_rng(seed)
        unmet, check = set(itertools.product(TARGETS, (True, False))), 0
        while unmet:
            for _ in range(taught // ROUND):
                images.answer(review, review.ask(ROUND))
            labels, answered, check = review.labels(), review.answers(), check + 1
            rest = [path for path in labels if path not in answered]
            sample = generator.permutation(rest)[:checked].tolist()
            found = sum(labels[path] != images.truth[path] for path in sample)
            images.answer(review, sample)
            for target, shared in sorted(unmet):
                allowed, answers = size * (100 - target) // 100, len(answered) + len(sample)
                chance = hypergeom.cdf(found, len(rest), allowed + 1 + found, len(sample))
                if size - answers <= allowed or chance <= RISK / (
                    check * (check + 1) if shared else 1
                ):
                    unmet.remove((target, shared))
                    # A user would stop in mid-round once all but the allowed images are checked.
                    answers = min(answers, size - allowed)
                    yield dict(
                        target=target,
                        shared=shared,
                        schedule=f'{taught}+{checked}',
                        answers=answers,
                    )


def curve_table(records: pd.DataFrame) -> pd.DataFrame:
    marked = records[records.answers.isin(MARKS)]
    table = marked.pivot_table('accuracy', 'set', ['way', 'answers'], sort=False)
    table.loc['mean of the seven'] = table[table.index.isin(SEVEN)].mean()
    return table


def bound_tables(ours: pd.DataFrame, theirs: pd.DataFrame) -> Iterator[pd.DataFrame]:
    ours = ours.assign(below=ours.accuracy < ours.target, false=ours.accuracy < ours.bound)
    counts = dict(reviews=('below', 'size'), below=('below', 'sum'), false=('false', 'sum'))
    yield ours.groupby('target').agg(**counts, accuracy=('accuracy', 'mean'))
    yield ours.forecast.quantile([0.1, 0.5, 0.9]).to_frame('foreseen over needed, halfway')
    tables = {'Review': ours.pivot_table('answers', 'set', 'target', sort=False)}
    for name, shared in ('plain', True), ('plain, 5% each', False):
        own = theirs[theirs.shared == shared]
        # For each target, the plain way gets the schedule that proved best over all the sets.
        best = own.pivot_table('answers', 'schedule', 'target').idxmin()
        yield best.to_frame(name)
        own = own[own.schedule == own.target.map(best)]
        tables[name] = own.pivot_table('answers', 'set', 'target', sort=False)
    table = pd.concat(tables, axis=1)
    table.loc['mean'] = table.mean()
    yield table


PARTS = dict(curve=curve, reviews=reviews, plain=plain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('real', type=Path, help='the folder of the real image sets')
    parser.add_argument('results', type=Path, help='a folder for results, from which a run resumes')
    parser.add_argument('--sets', nargs='+', choices=SEVEN + FOUR, default=SEVEN)
    parser.add_argument('--only', nargs='+', choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    load = functools.lru_cache(1)(functools.partial(ImageSet, args.real))
    records: dict[str, list[Record]] = {part: [] for part in args.only}
    for name, part in itertools.product(args.sets, args.only):
        if not (path := args.results / f'{name}.{part}.json').exists():
            write_json(path, list(PARTS[part](load(name))))
        records[part] += [dict(record, set=name) for record in json.loads(path.read_text())]
    frames = {part: pd.DataFrame(own) for part, own in records.items()}
    tables = [curve_table(frames['curve'])] if 'curve' in frames else []
    if {'reviews', 'plain'} <= frames.keys():
        tables += bound_tables(frames['reviews'], frames['plain'])
    print(*(table.round(2).to_string() for table in tables), sep='\n\n')


if __name__ == '__main__':
    main()
