"""Scores against values worked out by hand."""

import json

import numpy as np
import pytest

from adaprompt_plugin import UserError
from adaprompt_plugin.evaluation import metrics
from adaprompt_plugin.evaluation.record import make_record, read_record, score_domains


def test_mean_class_accuracy_counts_each_present_class_once():
    labels, predicted = np.array([0, 0, 0, 0, 3]), np.array([0, 0, 0, 1, 2])
    assert metrics.accuracy(predicted, labels) == 60
    assert metrics.mean_class_accuracy(predicted, labels) == 37.5


def test_calibration_error_weighs_each_bin_by_its_images():
    confidences, correct = np.array([1, 0.95, 0.95, 0.5, 0.1]), np.array([1, 1, 0, 1, 0], bool)
    bins = metrics.reliability(confidences, correct)
    assert {i: row.tolist() for i, row in enumerate(bins) if row.any()} == {
        1: [1, 0.1, 0],
        7: [1, 0.5, 1],
        14: [3, pytest.approx(2.9), 2],
    }
    assert metrics.calibration_error(bins) == pytest.approx(100 * (0.9 + 0.5 + 0.1) / 5)


def test_running_accuracy_is_that_of_the_images_so_far():
    assert metrics.running_accuracy(np.array([1, 0, 0, 1])) == [
        (1, 100),
        (2, 50),
        (3, 33.333),
        (4, 50),
    ]
    curve = metrics.running_accuracy(np.arange(1000) < 250)
    assert (len(curve), curve[0], curve[-1]) == (50, (20, 100), (1000, 25))


@pytest.mark.parametrize(
    ('percent', 'images', 'classes', 'expected'),
    [(0.6, 7500, 200, True), (0, 10000, 1000, True), (2, 7500, 200, False), (10, 20, 10, False)],
)
def test_chance_is_told_only_on_enough_images(percent, images, classes, expected):
    assert metrics.at_chance(percent, images, classes) == expected


def test_the_record_counts_each_domain_the_same_and_names_the_worst():
    columns = dict(
        domain=[0, 1, 0, 0, 0],
        label=[0, 1, 0, 1, 1],
        predicted=[0, 0, 0, 1, 0],
        before=[1, 1, 1, 1, 0],
        confidence=[0.75, 0.9, 0.75, 0.75, 0.75],
        updates=[2, 1, 0, 1, 0],
        seconds=[1.0] * 5,
    )
    record = make_record(score_domains({k: np.array(v) for k, v in columns.items()}, ['a', 'b']))
    expected = dict(accuracy=37.5, accuracy_before=62.5, mean_class_accuracy=37.5, images=5)
    expected |= dict(calibration_error=45, worst_domain_accuracy=0, updates=4, format=1)
    assert {key: record[key] for key in expected} == pytest.approx(expected)
    assert record['worst_domain'] == 'b' and record['domains']['a']['updates'] == 3


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('{"format": 1', 'damaged'),
        ('[]', 'not a result of ours'),
        (json.dumps(dict(format=2)), 'format 2'),
    ],
)
def test_a_record_that_cannot_be_trusted_is_refused(tmp_path, text, message):
    (tmp_path / 'results.json').write_text(text)
    with pytest.raises(UserError, match=message):
        read_record(tmp_path / 'results.json')
