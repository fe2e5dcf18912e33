"""A large folder is fitted in parts, and a clip's repeated frames are left out of the fit."""

import shutil
import tempfile
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from containers import write_video
from hypothesis import given, settings
from hypothesis import strategies as st
from mmpretrain.datasets.categories import CIFAR10_CATEGORIES as CLASSES
from photos import confidences, read_rows, write_photos
from small import build_method, pictures

from adaprompt_plugin import AdaPromptInferencer, Review
from adaprompt_plugin.backbones import OpenCLIP
from adaprompt_plugin.predict import parts, spool
from adaprompt_plugin.predict.review import loop
from adaprompt_plugin.stages.chain import StageChain
from adaprompt_plugin.utils.errors import UserError

PART = 40


@pytest.fixture
def small_parts(monkeypatch):
    """The sizes of the pools that get fitted."""
    sizes, fit = [], StageChain.fit_whole

    def watched(chain, features, logits):
        sizes.append(len(features))
        return fit(chain, features, logits)

    monkeypatch.setattr(StageChain, 'fit_whole', watched)
    monkeypatch.setattr(parts, 'MOST_LOGITS', PART * len(CLASSES))
    monkeypatch.setattr(spool, 'IN_MEMORY', 1000)
    return sizes


@pytest.fixture
def predict(adaprompt, fitted_clip):
    def predict(*arguments):
        model = '--classes', *CLASSES, '--backbone', fitted_clip
        outcome = adaprompt('predict', *arguments, *model, '--out', 'out.csv')
        assert outcome.status == 0, outcome.err
        return {row['path']: row for row in read_rows('out.csv')}

    return predict


@pytest.fixture(scope='module')
def auto(fitted_clip):
    return build_method('auto', OpenCLIP(fitted_clip), CLASSES)


def test_parts_depend_on_neither_order_nor_copies(predict, small_parts, monkeypatch):
    paths = write_photos('photos', 100, CLASSES)
    first = predict('photos', '--reject')
    assert sorted(small_parts) == [33, 33, 34]

    copies = [shutil.copy(paths[0], f'copy{number}.png') for number in range(50)]
    second = predict(*copies, *paths[::-1], '--reject', '--seed', 5, '--no-store')
    assert sorted(small_parts[3:]) == [33, 33, 34]
    for path, original in zip([*paths, *copies], [*paths, *[paths[0]] * 50], strict=True):
        assert second[path]['label'] == first[original]['label']
        for column in 'confidence', 'belonging':
            expected = pytest.approx(float(first[original][column]), abs=2e-3)
            assert float(second[path][column]) == expected

    monkeypatch.setattr(parts, 'MOST_LOGITS', 100 * len(CLASSES))
    whole = predict('photos')
    assert small_parts[6:] == [100]
    assert np.mean([first[path]['label'] == whole[path]['label'] for path in paths]) > 0.7


def test_labels_teach_every_part(predict, small_parts):
    paths = write_photos('photos', 100, CLASSES)
    swapped = dict(zip(CLASSES, [*CLASSES[1:], CLASSES[0]], strict=True))
    wanted = {path: swapped[Path(path).parent.name] for path in paths}
    rows = [f'{path},{wanted[path]}' for path in paths[::2]]
    Path('taught.csv').write_text('\n'.join(['path,label', *rows]))
    found = predict('photos', '--teach', 'taught.csv', '--review', 'page.html')

    assert {found[path]['source'] for path in paths[::2]} == {'checked'}
    assert np.mean([found[path]['label'] == wanted[path] for path in paths[1::2]]) > 0.5
    assert max(small_parts) <= PART + len(rows)


def test_a_still_clip_counts_as_one_picture(predict):
    paths = write_photos('photos', 40, CLASSES)
    scene, noise = pictures(np.array([3]), 7)[0], np.random.default_rng(0).integers
    frames = [(scene + noise(-3, 4, scene.shape)).clip(0, 255).astype(np.uint8) for _ in range(90)]
    write_video('clip.mp4', frames)
    one_frame = predict('photos', 'clip.mp4', '--fps', 0.1)
    all_frames = predict('photos', 'clip.mp4', '--fps', 10)

    assert (len(one_frame), len(all_frames)) == (41, 130)
    beside_one, beside_all = ([rows[path] for path in paths] for rows in (one_frame, all_frames))
    np.testing.assert_allclose(confidences(beside_all), confidences(beside_one), atol=1e-3)
    assert {row['label'] for row in list(all_frames.values())[40:]} == {
        list(one_frame.values())[40]['label']
    }


def test_a_review_asks_once_about_a_still_clip(fitted_clip, tmp_path):
    paths = write_photos(tmp_path / 'photos', 20, CLASSES)
    scene, noise = pictures(np.array([3]), 7)[0], np.random.default_rng(0).integers
    frames = [(scene + noise(-3, 4, scene.shape)).clip(0, 255).astype(np.uint8) for _ in range(40)]
    clip = write_video(tmp_path / 'clip.mp4', frames, times=range(0, 40_000, 1000))
    review = Review(AdaPromptInferencer(classes=CLASSES, backbone=fitted_clip), [*paths, clip])
    assert len(review.paths) == 60
    assert set(review.ask(21)) == {*paths, f'{clip}#t=0.000'}


def test_frames_that_are_alike_keep_what_tells_them_apart(auto):
    text = F.normalize(auto.prompts.untouched.mean(dim=0))
    background = torch.linalg.svd(text).Vh[-1]  # It says nothing of any class.
    features, rows = F.normalize(background + 0.12 * text), np.arange(len(text))
    auto.reset()
    divided = parts.Parts(auto, rows, features.__getitem__, str, [rows])

    assert [part.tolist() for part in divided] == [[0]]
    labels = torch.cat([logits.argmax(dim=1) for _, logits in divided.fitted(auto.fit)])
    assert labels.tolist() == rows.tolist()


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=60), st.integers(1, 20), st.integers(0, 60)
)
def test_each_row_gets_logits_once_from_a_bounded_fit(auto, pictures, size, frames):
    features = torch.randn(31, auto.backbone.dim, generator=torch.Generator().manual_seed(0))
    features, rows = features[pictures], np.arange(len(pictures))

    def fit(part):
        assert len(part) <= size
        return auto.predict(part)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, 'MOST_IMAGES', size)
        clips = [rows[:frames]] if frames else []
        divided = parts.Parts(auto, rows, features.__getitem__, lambda r: str(pictures[r]), clips)
        found, logits = zip(*divided.fitted(fit), strict=True)
    assert sorted(np.concatenate(found)) == rows.tolist()
    expected = auto.predict(features[np.concatenate(found)])
    torch.testing.assert_close(torch.cat(logits), expected, atol=1e-3, rtol=0)


def test_no_room_for_the_features_is_found_at_the_first_batch(
    fitted_clip, small_parts, monkeypatch
):
    monkeypatch.setattr(shutil, 'disk_usage', lambda _: namedtuple('usage', 'free')(0))
    inferencer = AdaPromptInferencer(classes=CLASSES, backbone=fitted_clip)
    with pytest.raises(UserError, match=f'features in {tempfile.gettempdir()}.*TMPDIR'):
        inferencer.fit(list(pictures(np.arange(50) % 10)), channel_order='rgb')
    assert not small_parts


def test_a_review_learns_over_all_parts_and_has_a_limit(
    fitted_clip, small_parts, monkeypatch, tmp_path
):
    paths = write_photos(tmp_path, 100, CLASSES)
    inferencer = AdaPromptInferencer(classes=CLASSES, backbone=fitted_clip)
    review = Review(inferencer, tmp_path)
    for _ in range(2):
        review.answer({path: Path(path).parent.name for path in review.ask(10)})
    assert np.mean([review.labels()[path] == Path(path).parent.name for path in paths]) > 0.9
    assert sorted(small_parts) == [33, 33, 34]  # The answers do not make it start again.

    monkeypatch.setattr(loop, 'MOST_LOGITS', 99 * len(CLASSES))
    with pytest.raises(UserError, match='up to 99 images, not 100'):
        Review(inferencer, tmp_path)
