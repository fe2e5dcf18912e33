"""What docs/measurements/real_images.md promises, on OpenAI's ViT-B/32 and real images."""

import runpy

import numpy as np
import pytest
import torch
from small import REPOSITORY

from adaprompt_plugin.predict.outliers import THRESHOLD, belonging

pytestmark = pytest.mark.slow

FIGURES = runpy.run_path(str(REPOSITORY / 'tools/auto_figures.py'))


@pytest.fixture(scope='module')
def bench(yardstick, tmp_path_factory):
    return FIGURES['Bench'](yardstick.parent / 'real', yardstick, tmp_path_factory.mktemp('bench'))


@pytest.mark.parametrize(('play', 'least'), [('fit', [7, 8, 6, 5, 6]), ('step', [5, 5, 4, 3, 2])])
def test_it_gains_on_every_shape_of_folder_and_is_no_worse_calibrated(bench, play, least):
    results = bench.measure(play=FIGURES[play])
    means = results.groupby('shape', sort=False).mean()
    assert (means['gain'] >= least).all(), means
    assert (means['error'] <= means['its error']).all(), means
    assert results['gain'].min() >= -1


def test_it_loses_nothing_on_a_sorted_stream_or_with_one_image_a_class(bench):
    assert bench.measure(play=FIGURES['step'], shapes=['Sorted'])['gain'].min() >= -1
    assert bench.measure(shapes=['Thin'])['gain'].min() >= -1


def test_a_long_stream_of_one_class_harms_neither_itself_nor_the_classes_after_it(bench):
    features, labels, classes = bench.images('dtd_72px')
    model, plain = bench.model('auto', classes), bench.model('zeroshot', classes)
    one = next(FIGURES['folders']('Repeated', labels, len(classes)))
    for rows in one, np.flatnonzero(labels != labels[one[0]])[:512]:
        logits = FIGURES['step'](model, features[rows]), plain.predict(features[rows])
        ours, before = (FIGURES['scores'](part, labels[rows])[0] for part in logits)
        assert ours >= before - 1


def test_suggested_labels_reach_their_target_and_beat_random_ones(bench):
    found = []
    for name in FIGURES['SETS']:
        features, labels, classes = bench.images(name)
        model, count = bench.model('auto', classes), max(20, 2 * len(classes))
        for rows in model.suggest(features, count).numpy(), np.arange(count):
            model.reset()
            model.teach(features[rows], labels[rows])
            right = model.fit(features).argmax(dim=-1).numpy() == labels
            found.append(100 * np.delete(right, rows).mean())
    suggested, random = np.reshape(found, (-1, 2)).mean(axis=0)
    assert suggested >= max(77, random + 4)


@pytest.mark.parametrize('name', ['caltech101', 'pacs_sketch'])
def test_outliers_are_rejected_and_few_others(bench, name):
    features, labels, classes = bench.images(name)
    features, kept = torch.nn.functional.normalize(features), 2 * len(classes) // 3
    logits = bench.model('zeroshot', classes).predict(features)
    assert (belonging(features, logits) < THRESHOLD).float().mean() <= 0.05
    rejected = (belonging(features, logits[:, :kept]) < THRESHOLD).numpy()
    assert rejected[labels >= kept].mean() > 0.1 and rejected[labels < kept].mean() <= 0.05


@pytest.mark.parametrize('name', ['eurosat', 'dtd_72px'])
@pytest.mark.parametrize('method', ['oga', 'dota'])
def test_an_online_rival_follows_its_authors_program(bench, yardstick, method, name):
    features, _, classes = bench.images(name)
    ours = FIGURES['step'](bench.model(method, classes), features[:512], 32).softmax(dim=-1).numpy()
    error = np.abs(ours - np.load(yardstick / f'traces/{method}_clip.npz')[name]).max()
    print(f'{method} on {name}: {error:.1e}')
    assert error < 2e-3


@pytest.mark.parametrize('name', ['eurosat', 'dtd_72px'])
@pytest.mark.parametrize('method', ['transclip', 'stata'])
def test_a_rival_follows_its_authors_program(bench, yardstick, method, name):
    features, _, classes = bench.images(name)
    ours = bench.model(method, classes).fit(features[:512]).softmax(dim=-1)
    theirs = torch.from_numpy(np.load(yardstick / f'traces/{method}_clip.npz')[name])
    print(f'{method} on {name}: {(error := (ours - theirs).abs().max()):.1e}')
    assert error < 2e-3
