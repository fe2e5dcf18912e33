"""All the images of a run that have more than 8 bits are read with one range."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from photos import CLASSES, confidences, read_rows
from small import read_results

from adaprompt_plugin import AdaPromptInferencer

BRIGHTEST = 4000, 4200, 17000


def write_scans(suffix='png', channels=1, dtype=np.uint16):
    """They differ only in a corner that the centre crop leaves out."""
    values = np.random.default_rng(0).integers(1000, 3000, (32, 64, channels)).astype(dtype)
    paths = [f'scans/{name}/0.{suffix}' for name in CLASSES]
    for path, brightest in zip(paths, BRIGHTEST, strict=True):
        values[:, :4] = brightest
        Path(path).parent.mkdir(parents=True)
        cv2.imwrite(path, values)
    return paths


@pytest.fixture
def predict(adaprompt, tiny_clip):
    def run(*images):
        flags = ['--classes', *CLASSES, '--method', 'zeroshot', '--backbone', tiny_clip]
        assert adaprompt('predict', *images, *flags, '--out', 'out.csv').status == 0
        return confidences(read_rows('out.csv'))

    return run


@pytest.mark.parametrize(
    'form', [('png', 1), ('png', 3), ('tif', 1), ('tif', 3), ('tif', 1, np.float32)], ids=str
)
def test_a_value_is_one_grey_in_every_file_whatever_was_stored_before(predict, form):
    paths = write_scans(*form)
    alone = predict(paths[0])
    together = predict('scans')
    # Of the brightest colour file, Pillow keeps the high byte, where we would round.
    assert np.ptp(together[: 2 if form[1] == 3 else 3]) < 1e-5 < abs(alone[0] - together[0])
    assert predict(paths[0]) == pytest.approx(alone)


def test_state_and_later_calls_keep_the_range(predict, tiny_clip):
    paths = write_scans()
    inferencer = AdaPromptInferencer('zeroshot', classes=CLASSES, backbone=tiny_clip)
    scores = [result['pred_score'] for result in inferencer('scans')]
    inferencer.save('state.pth')
    array = cv2.imread(paths[0], cv2.IMREAD_UNCHANGED)
    for later in inferencer, AdaPromptInferencer.from_state('state.pth'):
        scores += [later(image, adapt=False)[0]['pred_score'] for image in (paths[0], array)]
    assert np.ptp(scores) < 1e-5


def test_a_benchmark_on_class_folders_has_one_range_too(run):
    write_scans()
    results = run('zeroshot_cifar10c', '--dataset', 'class_folders', '--data-root', 'scans')
    assert np.ptp(read_results(results['work_dir'])['predictions']['confidence']) < 1e-5
