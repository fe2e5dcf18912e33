"""The inferencer fits a folder as the command does, and through the same feature cache."""

import numpy as np
import pytest
from photos import CLASSES, confidences, read_rows, write_photos
from PIL import Image

from adaprompt_plugin import AdaPromptInferencer
from adaprompt_plugin.backbones import OpenCLIP


@pytest.fixture
def encoded(adaprompt, monkeypatch):
    """The sizes of the batches that the image tower gets."""
    write_photos('photos')
    sizes, encode = [], OpenCLIP.encode
    monkeypatch.setattr(OpenCLIP, 'encode', lambda self, x: sizes.append(len(x)) or encode(self, x))
    return sizes


@pytest.mark.parametrize('method', ['auto', 'stata'])
def test_a_folder_is_encoded_once_for_the_inferencer_and_the_command(
    adaprompt, tiny_clip, encoded, method
):
    inferencer = AdaPromptInferencer(method, classes=CLASSES, backbone=tiny_clip)
    first = inferencer.fit('photos')
    inferencer.reset()
    again = inferencer.fit('photos')
    inferencer.suggest('photos', 3)
    flags = ['--classes', *CLASSES, '--method', method, '--backbone', tiny_clip]
    assert adaprompt('predict', 'photos', *flags, '--out', 'out.csv').status == 0
    assert sum(encoded) == 24
    rows = read_rows('out.csv')
    for results in first, again:
        assert [result['pred_class'] for result in results] == [row['label'] for row in rows]
        np.testing.assert_allclose([r['pred_score'] for r in results], confidences(rows), atol=1e-4)


def test_plain_calls_and_images_without_a_file_leave_nothing_on_disk(tiny_clip, encoded, cache):
    options = dict(classes=CLASSES, backbone=tiny_clip)
    inferencer = AdaPromptInferencer('zeroshot', **options)
    inferencer('photos')
    inferencer.fit([Image.new('RGB', (8, 8))])
    AdaPromptInferencer('zeroshot', store_features=False, **options).fit('photos')
    assert sum(encoded) == 49 and not list(cache.iterdir())
