"""A user's few labels: teaching them, suggesting them, and what they say of the accuracy."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES as CIFAR
from photos import CLASSES, read_rows, write_photos
from small import build_method, pictures, shipped_methods

from adaprompt_plugin import UserError
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.backbones.loading.weights import Weights
from adaprompt_plugin.predict.outputs.report import wilson_interval

LABELS = torch.arange(200) % 10
SWAPPED = torch.tensor([1, 0, *range(2, 10)])[LABELS]  # What the user means by two of the names.


@pytest.fixture(scope='module')
def backbone(fitted_clip):
    return OpenCLIP(fitted_clip)


@pytest.fixture(scope='module')
def features(backbone):
    return backbone(torch.from_numpy(pictures(LABELS.numpy())).permute(0, 3, 1, 2))


def new_auto(backbone, classes=CIFAR):
    return build_method('auto', backbone, classes, broad_templates=False)


@pytest.fixture
def auto(backbone):
    return new_auto(backbone)


def accuracy(logits, labels):
    return float((logits.argmax(dim=-1) == labels).float().mean())


@pytest.mark.parametrize('call', ['fit', 'step', 'predict'])
def test_labels_of_two_classes_carry_over_to_their_look_alikes(auto, features, call):
    before = accuracy(auto.fit(features)[50:], SWAPPED[50:])
    rows = (LABELS[:50] < 2).nonzero()[:, 0]
    auto.teach(features[rows], SWAPPED[rows])
    assert accuracy(getattr(auto, call)(features[50:]), SWAPPED[50:]) > before + 0.1


@settings(max_examples=10)
@given(st.dictionaries(st.integers(0, 199), st.integers(0, 9), min_size=1, max_size=12))
def test_a_taught_image_keeps_any_label_in_every_call(backbone, features, taught):
    model, rows, labels = new_auto(backbone), list(taught), list(taught.values())
    model.teach(features[rows], labels)
    for logits in model.predict(features), model.step(features), model.fit(features):
        assert logits[rows].argmax(dim=-1).tolist() == labels
        assert logits.isfinite().all()


@pytest.mark.parametrize('label', range(4))
def test_labels_of_one_class_alone_do_not_draw_the_other_images(auto, features, label):
    before = accuracy(auto.predict(features), LABELS)
    auto.teach(features[label:100:10], [label] * 10)
    assert accuracy(auto.predict(features), LABELS) > before - 0.03


def test_the_latest_label_counts_and_a_reset_forgets_them_all(auto, features):
    untaught = auto.fit(features)
    for label in 4, 7:
        auto.teach(features[:1], [label])
        assert auto.predict(features[:1]).argmax() == label
    auto.reset()
    assert torch.equal(auto.fit(features), untaught)


def test_labels_are_saved_and_outlast_an_added_class(auto, backbone, features, tmp_path):
    auto.fit(features)
    auto.teach(features[:3], [5, 5, 0])
    auto.save_state(tmp_path / 'state.pth')
    same, wider = new_auto(backbone), new_auto(backbone, ['tractor', *CIFAR])
    for model in same, wider:
        model.load_state(tmp_path / 'state.pth')
        model.reset()
    assert torch.equal(same.predict(features), auto.predict(features))
    assert wider.predict(features[:3]).argmax(dim=-1).tolist() == [6, 6, 1]
    assert accuracy(wider.predict(features)[:, 1:], auto.predict(features).argmax(dim=-1)) > 0.9


@pytest.mark.parametrize('labels', [[0], [0, 10], [0, -1], [0.5, 1], ['cat', 'dog'], [True, False]])
def test_labels_that_are_no_class_numbers_are_refused(auto, features, labels):
    with pytest.raises(UserError, match='one class number from 0 to 9'):
        auto.teach(features[:2], labels)
    assert not auto.updates


@pytest.mark.parametrize('method', sorted({*shipped_methods()} - {'auto', 'auto_unrestrained'}))
def test_other_methods_name_one_that_learns_and_still_suggest(method, fitted_clip, features):
    model = build_method(method, fitted_clip, CIFAR)
    pixels = torch.from_numpy(pictures(LABELS[:12].numpy())).permute(0, 3, 1, 2)
    inputs = pixels if model.tunes_image_tower else features[:12]
    with pytest.raises(UserError, match=r'cannot learn from labels\. Use the method auto'):
        model.teach(inputs, LABELS[:12])
    assert len(set(model.suggest(inputs, 5).tolist())) == 5


def test_the_stage_lets_another_method_learn(backbone, features):
    model = build_method('zeroshot', backbone, CIFAR, stages=[dict(type='TaughtLabels')])
    before = accuracy(model.predict(features[50:]), SWAPPED[50:])
    model.teach(features[:50], SWAPPED[:50])
    assert accuracy(model.fit(features[50:]), SWAPPED[50:]) > before + 0.1


def test_suggestions_are_new_and_varied_and_change_nothing(auto, features):
    auto.teach(features[:5], LABELS[:5])
    before, doubled = auto.predict(features), features.repeat(2, 1)
    rows = auto.suggest(doubled, 20) % 200
    assert len(set(rows.tolist())) == 20 and rows.min() >= 5
    assert len(LABELS[rows].unique()) >= 8
    assert torch.equal(auto.predict(features), before)
    assert sorted(auto.suggest(features[:9], 100).tolist()) == [5, 6, 7, 8]
    assert not len(auto.suggest(features[:5], 3)) and not len(auto.suggest(features[:0], 3))


@pytest.fixture
def predict(adaprompt, tiny_clip):
    write_photos('photos', count=60)

    def run(table, *flags, images='photos'):
        Path('taught.csv').write_text(table, 'utf-8')
        common = ['--method', 'auto', '--backbone', tiny_clip, '--classes', *CLASSES]
        common += ['--cfg-options', 'model.broad_templates=False', '--teach', 'taught.csv']
        return adaprompt(
            'predict', images, *common, '--out', 'out.csv', '--report', 'r.json', *flags
        )

    return run


def report():
    return json.loads(Path('r.json').read_text())


def test_taught_images_keep_their_labels_and_count_in_no_score(predict):
    table = (
        '\ufeffMy labels;\r\n\r\nFile;Class\r\n000.png;Fox\r\n001.png;sea lion\r\nlost.png;fox\r\n'
    )
    outcome = predict(table, '--class-folders', '--top-k', 2)
    rows = {Path(row['path']).name: row for row in read_rows('out.csv')}
    assert [rows[name]['label'] for name in ('000.png', '001.png')] == ['fox', 'sea_lion']
    assert rows['000.png']['confidence'] == '1.000000' and rows['000.png']['label_2'] != 'fox'
    assert (report()['taught'], report()['accuracy']['images']) == (2, 58)
    assert 'name no image: lost.png' in outcome.out


def test_images_outside_the_run_are_taught_too(predict):
    examples = write_photos('examples', count=6)
    outcome = predict('path,label\n' + ''.join(f'{path},bear\n' for path in examples))
    assert outcome.status == 0 and report()['taught'] == 12  # The run has a copy of each.
    labels = {row['path']: row['label'] for row in read_rows('out.csv')}
    assert len(labels) == 60 and labels['photos/fox/001.png'] == 'bear'


def test_a_row_means_its_own_file_and_not_a_namesake(predict):
    Path('000.png').write_bytes(Path('photos/fox/001.png').read_bytes())
    predict('path,label\n000.png,sea_lion\n')
    rows = {row['path']: row for row in read_rows('out.csv') if row['confidence'] == '1.000000'}
    assert 'photos/bear/000.png' not in rows and rows['photos/fox/001.png']['label'] == 'sea_lion'


def test_images_that_saved_state_was_taught_count_in_no_score(predict):
    predict('path,label\n000.png,bear\n001.png,fox\n', '--save-state', 'state.pth')
    predict('path,label\n002.png,fox\n', '--load-state', 'state.pth', '--class-folders')
    assert (report()['taught'], report()['accuracy']['images']) == (3, 57)


def test_an_unreadable_taught_image_stops_nothing(predict):
    Path('photos/bear/000.png').write_text('no image')
    outcome = predict('path,label\n000.png,bear\n001.png,sea_lion\n')
    assert outcome.status == 3 and 'Not taught: Cannot read photos/bear/000.png' in outcome.err
    assert {r['path']: r['label'] for r in read_rows('out.csv')}['photos/fox/001.png'] == 'sea_lion'


def test_the_random_sample_is_scored_up_to_its_first_gap_and_never_taught(predict):
    header = 'path,label,sample_order\n000.png,bear,\n'
    predict(header)
    plain = read_rows('out.csv')
    checked = [(row['path'], row['label']) for row in plain[30:50]]
    checked[:4] = [(path, CLASSES[CLASSES.index(label) - 1]) for path, label in checked[:4]]
    orders = [*range(1, 17), *range(18, 22)]
    lines = [f'{path},{label},{n}.0\n' for (path, label), n in zip(checked, orders, strict=True)]
    outcome = predict(header + ''.join(reversed(lines)))
    assert 'sample of 16 that you checked: 75.0% (95% interval: 50.5 to 89.8)' in outcome.out
    rows = read_rows('out.csv')
    assert rows[:30] == plain[:30] and [(r['path'], r['label']) for r in rows[30:50]] == checked
    assert 'at least the first 10' in predict(header + ''.join(lines[:3])).out


@pytest.mark.parametrize(
    ('table', 'flags', 'message'),
    [
        ('path,label\n000.png,bear\n', ['--method', 'AdaPrompt'], 'Use the method auto'),
        ('path,label\n000.png,baer\n', [], "Did you mean 'bear'"),
        ('path,label\n000.png,bear\n000.png,fox\n', [], 'Keep one'),
        ('path,label,sample_order\n000.png,bear,x\n', [], 'sample_order is a whole number'),
        ('path,label\n', [], 'labels none of the images'),
        ('path,label\n000.png,bear\n', ['--out', 'taught.csv'], 'would overwrite'),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(
    adaprompt, tiny_clip, monkeypatch, table, flags, message
):
    write_photos('photos', count=3)
    Path('taught.csv').write_text(table)
    monkeypatch.setattr(Weights, 'load', lambda _: pytest.fail('The weights were loaded.'))
    common = ['--class-folders', '--backbone', tiny_clip, '--method', 'auto', '--out', 'out.csv']
    assert (
        message in adaprompt('predict', 'photos', *common, '--teach', 'taught.csv', *flags).refusal
    )


def test_the_interval_holds_the_accuracy_of_most_samples():
    for chance in 0.5, 0.9:
        rights = np.random.default_rng(0).binomial(50, chance, 2000)
        intervals = np.array([wilson_interval(right, 50) for right in rights]) / 100
        assert 0.92 < np.mean((intervals[:, 0] <= chance) & (chance <= intervals[:, 1])) < 0.98
