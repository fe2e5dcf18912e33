"""What docs/measurements/real_images.md promises, with OpenAI's models and real images."""

import functools
import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from photos import read_rows
from PIL import Image
from small import REPOSITORY
from torchvision.transforms.functional import pil_to_tensor

from adaprompt_plugin.methods.core.harm import doubt
from adaprompt_plugin.predict.outliers import THRESHOLD, belonging

pytestmark = pytest.mark.slow

FIGURES = runpy.run_path(str(REPOSITORY / 'tools/auto_figures.py'))
FOUR, SEVEN, MOST_LOSS = (FIGURES[name] for name in ('FOUR', 'SEVEN', 'MOST_LOSS'))
folders, right, taught_fit = (FIGURES[name] for name in ('folders', 'right', 'taught_fit'))
SETS = dict(b32=FOUR + SEVEN, b16=SEVEN)  # Those that have stored features.


@pytest.fixture(scope='module')
def benches(yardstick, tmp_path_factory):
    places = yardstick.parent / 'real', tmp_path_factory.mktemp('bench')
    return functools.cache(functools.partial(FIGURES['Bench'], *places))


@pytest.fixture(scope='module')
def bench(benches):
    return benches('b32')


def measure(bench, **options):
    return pd.DataFrame(bench.measure(**{'sets': SETS[bench.name], **options}))


@pytest.mark.parametrize(('name', 'play'), [('b32', 'fit'), ('b16', 'fit'), ('b32', 'step')])
def test_no_set_loses_much_in_any_shape_and_it_gains_in_the_mean(benches, name, play):
    gains = measure(benches(name), play=FIGURES[play]).pivot_table('gain', 'set', 'shape')
    assert (gains.min() + pd.Series(MOST_LOSS) >= 0).all(), gains
    assert (gains.mean() > 0).all(), gains
    if name == 'b32':
        assert gains['Full'].mean() >= 3 and gains.loc[list(FOUR), 'Full'].mean() >= 7


@pytest.mark.parametrize('name', SETS)
def test_no_class_as_a_folder_of_its_own_collapses(benches, name):
    gains = measure(benches(name), shapes=['Each'])['gain']
    assert (gains <= -10).mean() <= 0.02 and gains.min() > -25


def test_it_loses_nothing_on_a_sorted_stream_or_with_one_image_a_class(bench):
    assert measure(bench, sets=FOUR, play=FIGURES['step'], shapes=['Sorted'])['gain'].min() >= -1
    assert measure(bench, sets=FOUR, shapes=['Thin'])['gain'].min() >= -1


def test_a_long_stream_of_one_class_harms_neither_itself_nor_the_classes_after_it(bench):
    features, labels, classes = bench.images('dtd_72px')
    model, plain = bench.model('auto', classes), bench.model('zeroshot', classes)
    one = next(folders('Repeated', labels, len(classes)))
    for rows in one, np.flatnonzero(labels != labels[one[0]])[:512]:
        logits = FIGURES['step'](model, features[rows]), plain.predict(features[rows])
        ours, before = (right(part, labels[rows]).mean() for part in logits)
        assert ours >= before - 1


@pytest.mark.parametrize('name', ['eurosat', 'pacs_sketch', 'intel_scenes', 'office_webcam_dslr'])
def test_a_classifier_of_one_class_is_fair_to_the_others(bench, name):
    features, labels, classes = bench.images(name)
    model = bench.model('auto', classes)
    before = right(model.predict(features), labels)
    for label in range(len(classes)):
        model.reset()
        model.fit(features[labels == label])
        assert (right(model.predict(features), labels) - before)[labels != label].mean() >= -1


def test_noise_that_hides_the_classes_does_no_harm(benches, yardstick):
    bench, clean = benches('b16'), np.load(yardstick / 'cifar10_test.npz')
    maker = runpy.run_path(str(yardstick / 'make_cifar_c.py'))
    arrays, labels = clean['images'][:256], clean['labels'][:256]
    noisy = map(Image.fromarray, maker['corrupt'](arrays, maker['gaussian_noise'], 5))
    features = bench.backbone(torch.stack([pil_to_tensor(bench.backbone.fit(p)) for p in noisy]))
    model = bench.model('auto', tuple(map(str, clean['classes'])))
    before = right(model.predict(features), labels).mean()
    for play in 'fit', 'step':
        model.reset()
        assert right(FIGURES[play](model, features), labels).mean() >= before - 1.5


@pytest.mark.parametrize(
    ('backbone', 'name'),
    [('b16', 'intel_scenes'), ('b16', 'elpv_solar')]
    + [('b32', name) for name in ('intel_scenes', 'pacs_sketch', 'neu_steel', 'brain_mri')],
)
def test_labels_do_no_harm_however_they_are_picked(benches, backbone, name):
    features, labels, classes = benches(backbone).images(name)
    features, labels, model = features[:500], labels[:500], benches(backbone).model('auto', classes)
    untaught, suggested = model.fit(features), model.suggest(features, 20).numpy()
    for way, rows in [*FIGURES['chosen_labels'](untaught, labels), ('Suggested', suggested)]:
        after = right(taught_fit(model, features, rows, labels[rows]), labels)
        assert (after - right(untaught, labels)).mean() >= -1, (way, len(rows))


def test_suggested_labels_reach_their_target_and_beat_random_ones(bench):
    found = []
    for name in FOUR + SEVEN:
        features, labels, classes = bench.images(name)
        model, count = bench.model('auto', classes), max(20, 2 * len(classes))
        for rows in model.suggest(features, count).numpy(), np.arange(count):
            after = right(taught_fit(model, features, rows, labels[rows]), labels)
            found.append(np.delete(after, rows).mean())
    suggested, random = np.reshape(found, (-1, 2)).mean(axis=0)
    assert suggested >= max(77, random + 4) and np.mean(found[: 2 * len(FOUR) : 2]) >= 77


@pytest.mark.parametrize('name', ['neu_steel', 'elpv_solar'])
def test_labels_alone_teach_a_model_that_is_sure_and_wrong(bench, name):
    features, labels, classes = bench.images(name)
    model = bench.model('auto', classes)
    model.teach(features[:20], labels[:20].tolist())
    assert right(model.predict(features[200:]), labels[200:]).mean() > 70


def test_a_folder_of_one_class_that_the_model_misnames_is_learnt(bench):
    features, labels, classes = bench.images('elpv_solar')
    features, model = features[labels == 1], bench.model('auto', classes)
    assert right(model.fit(features), 1).mean() < 10
    for _ in range(3):
        model.teach(features[model.suggest(features, 20)], [1] * 20)
        assert right(model.fit(features), 1).mean() > 90


def test_labels_find_the_rarer_class_and_beat_always_naming_the_commonest(bench):
    features, labels, classes = bench.images('elpv_solar')
    model = bench.model('auto', classes)
    rows = model.suggest(features, 20).numpy()
    after = right(taught_fit(model, features, rows, labels[rows]), labels)
    assert after.mean() > 100 * labels.mean() + 5 and after[labels == 0].mean() > 40


def test_classes_that_are_added_to_taught_state_are_found(bench, tmp_path):
    features, labels, classes = bench.images('eurosat')
    first, early = bench.model('auto', classes[:8]), labels < 8
    rows = first.suggest(features[early], 40).numpy()
    taught_fit(first, features[early], rows, labels[early][rows])
    first.save_state(tmp_path / 'state.pth')
    wider = bench.model('auto', classes)
    fresh = right(wider.fit(features), labels)
    wider.load_state(tmp_path / 'state.pth')
    after = right(wider.fit(features), labels)
    assert after.mean() > fresh.mean()
    assert all(after[labels == k].mean() > fresh[labels == k].mean() - 10 for k in (8, 9))


@pytest.mark.parametrize('backbone', SETS)
def test_confidence_is_near_the_accuracy_and_doubt_is_raised_where_due(benches, backbone):
    for name in SETS[backbone]:
        features, labels, classes = benches(backbone).images(name)
        model = benches(backbone).model('auto', classes)
        before, logits = right(model.predict(features), labels).mean(), model.fit(features)
        assert abs(100 * logits.exp().amax(dim=-1).mean() - right(logits, labels).mean()) < 25
        assert 40 <= before <= 70 or bool(doubt(model.findings())) == (before < 40), name


def test_aerial_state_rejects_solar_cells_and_says_that_it_doubts(bench, adaprompt):
    features, _, classes = bench.images('eurosat')
    (model := bench.model('auto', classes)).fit(features[:500])
    model.save_state('aerial.pth')
    for name, low, high in ('elpv_solar', 30, 30), ('eurosat', 0, 4):
        files = bench.files(name)[-30:]
        flags = '--load-state', 'aerial.pth', '--reject', '--out', 'out.csv', '--report', 'r.json'
        outcome = adaprompt('predict', *files, *flags)
        assert outcome.status == 0 and len(read_rows('out.csv')) == 30
        assert low <= json.loads(Path('r.json').read_text())['rejected'] <= high
        assert 'Teach it a few dozen labels' in outcome.out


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
