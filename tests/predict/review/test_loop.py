"""Questions, answers and results of a review, with a made-up model."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from simulated_review import CLASSES, MadeUpFolder
from trouble import DEADLINE

from adaprompt_plugin import Review, UserError


@pytest.fixture
def folder():
    return MadeUpFolder([*range(60), 0, 0], error=0.2)


def test_open_questions_come_again_and_fewer_only_at_the_end(folder):
    review = folder.review()
    asked = review.ask(20)
    folder.answer(review, asked[5:])
    assert review.ask(20)[:5] == asked[:5] and len(set(review.ask(20))) == 20
    folder.answer(review, review.ask(40))
    last = review.ask(20)
    assert not review.done and len(last) == 5
    folder.answer(review, last)
    assert review.done and not review.ask(1)
    assert review.labels() == folder.truth and review.accuracy_bound == 100


def test_each_kind_of_answer_shows_in_the_labels(folder):
    review, (first, second, third, fourth) = folder.review(), folder.paths[:4]
    review.answer(
        {first: None, Path(second): ' Red  panda', third: Review.CANNOT_TELL, fourth: 'DOG'}
    )
    labels = review.labels()
    assert [labels[path] for path in (first, *folder.paths[-2:])] == [None] * 3
    assert (labels[second], labels[fourth]) == ('Red panda', 'dog') and labels[third] in CLASSES
    assert (
        review.classes == [*CLASSES, 'Red panda'] and review.check_class('red_panda') == 'Red panda'
    )
    assert [item.source for item in review.items()[:5]] == [
        'checked',
        'checked',
        'model',
        'checked',
        'model',
    ]
    assert review.item(third).answer is Review.CANNOT_TELL and third not in review.ask(60)
    assert review.accuracy_bound == pytest.approx(100 * 5 / 62)


@pytest.mark.parametrize(
    ('answers', 'message'),
    [
        ({'elsewhere.jpg': 'cat'}, 'not in this review'),
        ({'2_of_2.jpg': 1}, 'no class name'),
        ({'2_of_2.jpg': ' '}, 'no class name'),
        ({'2_of_2.jpg': 'a\0b'}, 'cannot be shown'),
        ({'0_of_0.jpg': 'cat', '60_of_0.jpg': 'dog'}, 'is a copy'),
    ],
)
def test_a_refused_call_saves_none_of_its_answers(folder, answers, message):
    review = folder.review()
    with pytest.raises(UserError, match=message):
        review.answer({'1_of_1.jpg': 'wolf', **answers})
    assert not review.answers() and not review.can_undo and review.classes == CLASSES


def test_undo_and_redo_go_by_calls(folder):
    review, (first, second) = folder.review(), folder.paths[1:3]
    assert review.undo() == review.redo() == []
    review.answer({first: 'cat'})
    review.answer({first: 'dog', second: None})
    assert review.undo() == [first, second] and review.answers() == {first: 'cat'}
    assert review.ask(1) == [second]
    assert review.redo() == [first, second] and review.answers() == {first: 'dog', second: None}
    review.undo()
    review.answer({second: 'fox'})
    assert not review.can_redo


def test_a_withdrawn_answer_is_asked_next_and_has_the_models_label_again(folder):
    review, path = folder.review(), folder.paths[30]
    before = review.labels()
    review.answer({path: None})
    assert review.guesses()[0][30] == before[path]
    review.withdraw([path, folder.paths[31]])
    assert review.labels() == before and review.ask(1) == [path]
    assert review.undo() == [path] and review.answers() == {path: None}


def test_a_grid_shows_a_class_and_a_hunt_its_likeliest_strays(folder):
    review = folder.review()
    folder.answer(review, folder.paths[:6])
    grid, hunt = review.grid('dog', 99), review.hunt('dog', 99)
    assert sorted(grid + hunt) == sorted(folder.paths[6:60])
    for paths, labelled in (grid, True), (hunt, False):
        items = [review.item(path) for path in paths]
        assert all((item.label == 'dog') == labelled for item in items)
        chances = [dict(item.guesses)['dog'] for item in items]
        assert chances == sorted(chances, reverse=True)
    with pytest.raises(UserError, match="Did you mean 'dog'"):
        review.hunt('dogs', 1)


def test_in_the_background_no_question_waits_for_a_fit(folder):
    started, released, fit = threading.Event(), threading.Event(), folder.learner.fit

    def slow_fit(*arguments):
        started.set()
        assert released.wait(DEADLINE)
        return fit(*arguments)

    folder.learner.fit = slow_fit
    review = folder.review(90, background=True)
    with ThreadPoolExecutor() as pool:
        refit = pool.submit(review.refit)
        assert started.wait(DEADLINE)
        folder.answer(review, review.ask(15))
        assert review.progress().answered == 15 and review.class_quality() and review.labels()
        assert review.hunt('cat', 1) and not folder.learner.fits
        released.set()
        refit.result()
    assert review.refit_due  # That fit has not seen the answers.
    review.refit()
    assert not review.refit_due


def test_a_review_in_the_background_ends_and_stays_ended():
    folder = MadeUpFolder(400, error=0.01)
    review = folder.review(90, background=True)
    while not review.done:
        folder.answer(review, review.ask(1))
        for _ in range(3):
            review.refit() if review.refit_due else None
        assert not review.refit_due
    labels = review.labels()
    assert review.progress().answered < 100 and review.progress().remaining == 0
    review.refit()
    assert review.done and review.labels() == labels


@pytest.mark.parametrize(('error', 'target'), [(0.001, 95), (0.03, 90)])
def test_the_remaining_answers_are_foreseen_roughly(error, target):
    ratios = []
    for seed in range(5):
        folder = MadeUpFolder(2000, error, seed=seed)
        review = folder.review(target, seed)
        folder.answer(review, review.ask(20))
        foreseen = review.progress().remaining
        ratios.append(foreseen / (folder.finish(review).progress().answered - 20))
    assert 0.5 < np.median(ratios) < 2


def test_precision_and_recall_lie_in_their_intervals():
    folder = MadeUpFolder(3000, error=0.03)
    review, folder.learner.fickle = folder.review(93), False
    assert all(row.precision.low == row.recall.low == 0 for row in review.class_quality())
    labels = folder.finish(review).labels()
    for row in review.class_quality():
        hits = sum(labels[path] == folder.truth[path] == row.name for path in labels)
        assert row.labelled == list(labels.values()).count(row.name)
        for interval, true in (row.precision, 100 * hits / row.labelled), (row.recall, hits / 10):
            assert 70 < interval.low <= true <= interval.high
            assert interval.estimate == pytest.approx(true, abs=4)


@pytest.mark.parametrize(
    ('files', 'trivial'), [(range(300), False), ([*range(0, 870, 3), 1, 2], True)]
)
def test_a_bound_that_the_commonest_class_alone_would_reach_is_called_that(files, trivial):
    folder = MadeUpFolder(files, error=0.001)
    progress = folder.finish(folder.review(90)).progress()
    assert progress.reached and progress.no_better_than_commonest == trivial
    assert not trivial or (progress.commonest, round(progress.commonest_share)) == ('cat', 99)
