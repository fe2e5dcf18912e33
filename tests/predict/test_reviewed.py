"""`adaprompt predict` with the answers of a review, and the files that a review ships."""

import json
from pathlib import Path

import numpy as np
import pytest
from photos import CLASSES, read_rows, write_photos
from PIL import Image
from safetensors import safe_open

from adaprompt_plugin import AdaPromptInferencer, Review
from adaprompt_plugin.backbones.loading.weights import Weights
from adaprompt_plugin.predict.inputs.taught import Taught
from adaprompt_plugin.predict.inputs.true_labels import Labels
from adaprompt_plugin.predict.outputs.report import make_report
from adaprompt_plugin.predict.outputs.summary import summarise
from adaprompt_plugin.predict.predictions import Predictions
from adaprompt_plugin.predict.review.shipping import export_model, sort_images, write_labels


@pytest.fixture
def photos(adaprompt):
    return write_photos('photos', count=90)


@pytest.fixture
def predict(adaprompt, photos, tiny_clip):
    def run(*flags):
        model = ['--backbone', tiny_clip, '--cfg-options', 'model.broad_templates=False']
        outputs = ['--out', 'out.csv', '--report', 'report.json']
        return adaprompt('predict', 'photos', '--classes', *CLASSES, *model, *outputs, *flags)

    return run


@pytest.fixture
def review(photos, tiny_clip):
    """It has one answer of each unusual kind."""
    review = Review(AdaPromptInferencer(classes=CLASSES, backbone=tiny_clip), 'photos', target=70)
    review.answer({photos[0]: None, photos[1]: Review.CANNOT_TELL, photos[2]: 'wolf'})
    return review


def report():
    return json.loads(Path('report.json').read_text())


def labels_in(path):
    return {row['path']: row['label'] or None for row in read_rows(path)}


def test_a_target_gives_the_labels_and_the_bound_of_the_review(predict, review, photos):
    while not review.done:
        review.answer({path: Path(path).parent.name for path in review.ask(5)})
    review.write_table('labels.csv')
    checked = set(review.answers()) - {photos[1]}
    assert review.accuracy_bound > 100 * len(checked) / 90  # So it rests on the model's labels.

    flags = ['--teach', 'labels.csv', '--templates', 'the {}', '--top-k', 2]
    outcome = predict(*flags, '--target', 70)
    assert labels_in('out.csv') == review.labels()
    assert {row['path'] for row in read_rows('out.csv') if row['source'] == 'checked'} == checked
    assert report()['review']['bound'] == review.accuracy_bound
    assert 'The target of 70% is reached.' in outcome.out
    lows = {own.name: own.precision and own.precision.low for own in review.class_quality()}
    assert {e['label']: e['precision'] for e in report()['review']['classes']} == lows

    for number, path in enumerate(photos[:45]):
        Image.open(path).rotate(90).save(f'photos/new{number}.png')
    outcome = predict(*flags, '--target', 70)
    assert report()['review']['bound'] == pytest.approx(review.accuracy_bound * 90 / 135)
    assert 'is not reached' in outcome.out and 'count as wrong: 45.' in outcome.out


def test_the_table_of_a_review_outlives_moved_lost_and_damaged_images(predict, tiny_clip):
    inferencer = AdaPromptInferencer(classes=CLASSES, backbone=tiny_clip)
    with Review(inferencer, 'photos', target=70, project='project') as review:
        while not review.done:
            review.answer({path: Path(path).parent.name for path in review.ask(5)})
        *_, moved, damaged, lost = review.answers()
    Path(lost).unlink()
    Path(moved).rename('photos/moved.png')
    Path(damaged).write_text('no image')
    with Review(inferencer, 'photos', target=70, project='project') as review:
        labels, bound = review.labels(), review.accuracy_bound
    outcome = predict('--teach', 'project/labels.csv', '--target', 70)
    assert outcome.status == 3
    assert labels_in('out.csv') == labels and report()['review']['bound'] == bound


def test_a_target_keeps_labels_that_the_new_fit_would_change(predict, review):
    review.write_table('labels.csv')
    flags = ['--teach', 'labels.csv', '--templates', 'not the {}, at night', '--no-adapt']
    assert predict(*flags).status == 0
    assert labels_in('out.csv') != review.labels() and 'review' not in report()
    assert predict(*flags, '--target', 70).status == 0
    assert labels_in('out.csv') == review.labels()


@pytest.mark.parametrize(
    ('flags', 'cause'),
    [
        (['--target', 95], 'Give --teach the labels.csv'),
        (['--target', 95, '--teach', 'plain.csv'], 'Give --teach the labels.csv'),
        (['--target', 0.95], 'percentage'),
        (['--int8'], '--export FILE.onnx'),
        (['--int8', '--export', 'classifier.safetensors'], 'Export to .onnx'),
    ],
)
def test_a_mistake_is_told_before_the_weights_load(predict, monkeypatch, flags, cause):
    monkeypatch.setattr(Weights, 'load', lambda _: pytest.fail('The weights were loaded.'))
    Path('plain.csv').write_text('path,label\n000.png,bear\n')
    assert cause in predict(*flags).refusal


def test_every_output_tells_the_answers_of_the_one_file_page(predict, photos):
    answers = ['(none of these),', '(cannot tell),', 'wolf,yes', 'Wolf,yes', 'fox,']
    rows = (f'{path},{answer}\n' for path, answer in zip(photos, answers, strict=False))
    Path('labels.csv').write_text(f'path,label,new_class\n{"".join(rows)}')
    flags = ['--teach', 'labels.csv', '--top-k', 2]
    outputs = ['--sort-into', 'tree', '--label-studio', 'tasks.json', '--save-state', 'state.pth']
    assert "added: 'Wolf'." in predict(*flags, *outputs).out
    assert predict(*flags, '--load-state', 'state.pth', '--out', 'out.jsonl').status == 0

    table, tasks = read_rows('out.csv'), json.loads(Path('tasks.json').read_text())
    lines = list(map(json.loads, Path('out.jsonl').read_text().splitlines()))
    sources = ['checked', 'model', *['checked'] * 3, *['model'] * 85]
    for entries in table, lines, [task['data'] for task in tasks]:
        assert [entry['source'] for entry in entries] == sources
    assert [row['label'] for row in table[2:5]] == ['Wolf', 'Wolf', 'fox'] and table[1]['label']
    assert (table[0]['label'], lines[0]['label'], tasks[0]['predictions']) == ('', None, [])
    assert [path.name for path in Path('tree/_rejected').iterdir()] == [Path(photos[0]).name]
    assert report()['taught'] == 3


def test_any_answer_to_the_random_sample_counts_and_a_gap_is_told(predict):
    predict()
    rows = read_rows('out.csv')[:16]
    answers = ['(none of these)', '(cannot tell)', *(row['label'] for row in rows[2:])]
    places = [*range(1, 11), *range(12, 18)]
    cells = zip(rows, answers, places, strict=True)
    lines = (f'{row["path"]},{answer},{place}\n' for row, answer, place in cells)
    Path('labels.csv').write_text(f'path,label,sample_order\n{"".join(lines)}')
    out = predict('--teach', 'labels.csv').out
    assert 'sample of 10 that you checked: 80.0%' in out and 'and so wrong: 2.' in out
    assert 'follow a skipped image: 6.' in out


def test_a_review_ships_its_labels_as_a_table_a_tree_and_a_classifier(review, photos):
    write_labels(review, 'out.csv')
    assert labels_in('out.csv') == review.labels()
    assert [row['source'] for row in read_rows('out.csv')[:3]] == ['checked', 'model', 'checked']
    sort_images(review, 'tree')
    found = {str(link.resolve()): link.parent.name for link in Path('tree').glob('*/*')}
    labels = review.labels().items()
    assert found == {str(Path(path).resolve()): label or '_rejected' for path, label in labels}
    export_model(review, 'classifier.safetensors')
    with safe_open('classifier.safetensors', 'pt') as file:
        assert json.loads(file.metadata()['classes']) == [*CLASSES, 'wolf']
        assert len(file.get_tensor('examples')) == len(photos)


def summary_of(counts, as_sample):
    """`counts` has the number of images for each pair of a true and a predicted class."""
    truth, predicted = np.repeat(list(counts), list(counts.values()), axis=0).T
    predictions = Predictions(['image.png'] * len(truth), ['sound', 'cracked'], top_k=1)
    predictions.done[:], predictions.labels[:, 0] = True, predicted
    if as_sample:
        places = {row: row + 1 for row in range(len(truth))}
        return summarise(make_report(predictions, None, 1, Taught(truth, places, [], [], [])))
    return summarise(make_report(predictions, Labels(truth), 1, Taught.nothing(len(truth))))


def test_a_sample_shows_each_class_with_its_uncertainty_and_zero_shot():
    summary = summary_of({(0, 0): 68, (0, 1): 2, (1, 0): 22, (1, 1): 8}, as_sample=True)
    rows = [' '.join(line.split()) for line in summary.splitlines()]
    assert 'cracked 30 80 (49 to 94) 27 (14 to 44)' in rows
    assert 'Zero-shot has 70.0% of them right.' in rows


@pytest.mark.parametrize('as_sample', [True, False])
@pytest.mark.parametrize(
    ('sound', 'found', 'missed', 'told'),
    [(69, 3, 28, True), (69, 20, 11, False), (96, 3, 1, False)],
)
def test_an_accuracy_that_the_commonest_class_matches_is_called_that(
    as_sample, sound, found, missed, told
):
    summary = summary_of({(0, 0): sound, (1, 1): found, (1, 0): missed}, as_sample)
    assert ("calling every image 'sound'" in summary) == told
