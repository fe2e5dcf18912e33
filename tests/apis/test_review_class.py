"""`Review`, with a real model and real files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import CLASSES, write_photos

from adaprompt_plugin import AdaPromptInferencer, Review, UserError


def truth(path):
    return Path(path).parent.name


@pytest.fixture(scope='module')
def folder(tmp_path_factory):
    write_photos(folder := tmp_path_factory.mktemp('photos'), count=90)
    return folder


@pytest.fixture(scope='module')
def shared(tiny_clip):
    return AdaPromptInferencer(classes=CLASSES, backbone=tiny_clip)


@pytest.fixture
def inferencer(shared):
    shared.reset()
    return shared


def test_a_review_reaches_its_target_without_asking_about_everything(inferencer, folder):
    review = Review(inferencer, folder, target=80, seed=0)
    while not review.done:
        review.answer({path: truth(path) for path in review.ask(10)})
    labels = review.labels()
    assert len(labels) == 90 and len(review.answers()) <= 50
    assert 80 <= review.accuracy_bound <= 100 * np.mean([truth(p) == labels[p] for p in labels])


def test_without_a_target_it_asks_what_suggest_gives_after_teaching(inferencer, folder):
    review, answers = Review(inferencer, folder), {}
    for _ in range(3):
        asked = review.ask(10)
        assert asked == inferencer.suggest(folder, 10)
        answers |= {path: truth(path) for path in asked}
        review.answer(answers)
        inferencer.reset()
        inferencer.teach(sorted(answers), [answers[path] for path in sorted(answers)])
    assert review.labels() == {r['img_path']: r['pred_class'] for r in inferencer.fit(folder)}


def test_the_inferencer_and_a_taught_model_stay_as_they_are(inferencer, folder):
    before = inferencer(folder, adapt=False)
    review = Review(inferencer, folder)
    review.answer({path: truth(path) for path in review.ask(9)})
    model = review.taught_model()
    features = torch.eye(model.backbone.dim)
    logits = model.predict(features)
    review.answer(dict.fromkeys(review.ask(3), 'wolf'))
    assert review.taught_model().classes == (*CLASSES, 'wolf')
    assert (
        torch.equal(model.predict(features), logits) and model.backbone is inferencer.model.backbone
    )
    np.testing.assert_equal(inferencer(folder, adapt=False), before)


def test_the_model_learns_a_new_class_and_undo_forgets_it(inferencer, folder):
    review = Review(inferencer, folder)
    foxes = [path for path in review.paths if truth(path) == 'fox']
    review.answer({path: truth(path) for path in review.paths[:5] + review.paths[-5:]})
    before = review.labels()
    review.answer(dict.fromkeys(foxes[:10], 'wolf'))
    assert set(review.grid('wolf', 10)) < set(foxes[10:])
    assert [review.labels()[path] for path in foxes].count('wolf') > 20
    review.undo()
    assert review.classes == CLASSES and review.labels() == before


def test_what_the_inferencer_was_taught_survives_a_new_class(inferencer, folder):
    paths = sorted(map(str, folder.glob('*/*')))
    inferencer.teach(paths[0], 'fox')
    review = Review(inferencer, folder)
    review.answer({paths[-1]: 'wolf'})
    assert review.labels()[paths[0]] == 'fox'


def test_a_class_that_the_model_cannot_take_is_refused_before_it_is_saved(inferencer, folder):
    review = Review(inferencer, folder)
    with pytest.raises(UserError, match='too long'):
        review.answer({review.paths[0]: 'very ' * 100})
    with pytest.raises(UserError, match='too long'):
        review.check_class('very ' * 100)
    assert review.classes == CLASSES and not review.answers()


def test_answers_follow_the_content_and_unreadable_files_are_left_out(
    inferencer, folder, tmp_path, warned
):
    with Review(inferencer, folder, project=tmp_path / 'project') as review:
        (path,) = review.ask(1)
        review.answer({path: None})
    shutil.copytree(folder, moved := tmp_path / 'moved')
    twins = [moved / Path(path).relative_to(folder), Path(shutil.copy(path, moved / 'copy.png'))]
    (moved / 'bad.png').write_text('no picture')
    review = Review(inferencer, moved, project=tmp_path / 'project')
    assert review.answers() == dict.fromkeys(map(str, twins))
    assert len(review.labels()) == 91 and len(review.ask(100)) == 89
    assert len(review.unreadable) == 1 and any('bad.png' in message for message in warned)


def test_mistakes_are_refused_before_the_images_are_encoded(tiny_clip, inferencer, folder, cache):
    with pytest.raises(UserError, match='percentage, such as 95'):
        Review(inferencer, folder, target=0.95)
    with pytest.raises(UserError, match='Give a folder for the project'):
        Review(inferencer, folder, project=next(folder.glob('*/*')))
    with pytest.raises(UserError, match='of files'):
        Review(inferencer, [np.zeros((8, 8, 3), np.uint8)])
    with pytest.raises(UserError, match='cannot learn from labels'):
        Review(AdaPromptInferencer('zeroshot', classes=CLASSES, backbone=tiny_clip), folder)
    assert not list(cache.glob('features/v*/*'))
