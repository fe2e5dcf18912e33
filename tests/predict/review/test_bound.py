"""The bound of a review: its mathematics, and what a user can do without breaking it."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated_review import MadeUpFolder

from adaprompt_plugin.predict.review.audit import Audit

PICTURE = st.tuples(st.booleans(), st.integers(1, 3), st.integers(1, 9))  # Wrong, copies, weight.
PICTURES = st.lists(PICTURE, min_size=1, max_size=5)
STAKE, RISK = st.floats(0.05, 0.97), st.floats(0.05, 0.9)


def every_order(pictures, risk, stake):
    """Each possible audit with its chance, and with its mistakes."""
    for order in itertools.permutations(pictures):
        wrong, copies, weights = map(np.array, zip(*order, strict=True))
        rates = copies * weights
        chance = np.prod(rates / rates[::-1].cumsum()[::-1])
        yield chance, Audit([], np.array([]), copies, weights, risk, stake), wrong


@given(PICTURES, STAKE)
def test_the_bets_against_the_true_total_are_fair(pictures, stake):
    total = sum(wrong * copies for wrong, copies, _ in pictures)
    expected = sum(
        chance * np.exp(audit.log_wealth(wrong, total)).sum(axis=0)
        for chance, audit, wrong in every_order(pictures, 0.05, stake)
    )
    np.testing.assert_allclose(expected, 1)


@given(PICTURES, RISK, STAKE)
def test_the_chance_of_ever_ruling_out_the_truth_is_within_the_risk(pictures, risk, stake):
    total = sum(wrong * copies for wrong, copies, _ in pictures)
    failing = sum(
        chance
        for chance, audit, wrong in every_order(pictures, risk, stake)
        if any(audit.most_wrong(wrong[:draws]) < total for draws in range(len(wrong) + 1))
    )
    assert failing <= risk


@given(st.lists(st.tuples(PICTURE, st.booleans()), min_size=1, max_size=40), STAKE)
def test_counting_a_lost_picture_as_wrong_never_lowers_the_total(pictures, stake):
    wrong, copies, weights, lost = map(
        np.array, zip(*((*p, gone) for p, gone in pictures), strict=True)
    )
    audit = Audit([], np.array([]), copies, weights, 0.3, stake)
    assert audit.most_wrong(wrong | lost) >= audit.most_wrong(wrong)


def test_pictures_are_drawn_at_the_chances_that_the_bets_assume():
    audit = Audit(
        list('abc'), np.array(list('abc')), np.array([1, 2, 1]), np.array([1, 1, 5]), 1, 1
    )
    generator = np.random.default_rng(0)
    orders = [''.join(Audit.shuffled(audit, generator).labels) for _ in range(4000)]
    assert orders.count('cba') / 4000 == pytest.approx(5 / 8 * 2 / 3, abs=0.025)
    assert orders.count('abc') / 4000 == pytest.approx(1 / 8 * 2 / 7, abs=0.01)


def test_a_user_who_skips_wrong_labels_hunts_and_undoes_rarely_sees_a_false_bound():
    """The model is overconfident, differs at each fit, and stays just short of the target."""
    false, vouched = 0, 0
    for seed in range(40):
        files = [*range(300), *range(20), *[7] * 10]
        folder = MadeUpFolder(files, error=0.12, claimed=0.001, seed=seed)
        review, slack = folder.review(90, seed), []
        folder.answer(review, review.ask(10))
        for _ in range(6):
            asked, labels = review.ask(12), review.labels()
            seen = asked + review.grid('cat', 10) + review.grid('fox', 10)
            right = [path for path in seen if labels[path] == folder.truth[path]]
            for paths in right, review.hunt('dog', 2), asked:
                folder.answer(review, paths)
                slack.append(folder.accuracy(review) - review.accuracy_bound)
            review.undo()
            slack.append(folder.accuracy(review) - review.accuracy_bound)
        false, vouched = false + (min(slack) < 0), vouched + (min(slack) < 15)
    assert false <= 2 and vouched >= 25


@pytest.fixture
def measured():
    """A folder and its review, which is 30 draws into an audit of perfect labels."""
    folder = MadeUpFolder(1000, error=0, claimed=0.001)
    review = folder.review(97)
    for count in 10, 30:
        folder.answer(review, review.ask(count))
    assert review.progress().measuring and 80 < review.accuracy_bound < 97
    return folder, review


def test_answers_after_a_skipped_draw_count_once_it_is_answered(measured):
    folder, review = measured
    before, (skipped, *others) = review.accuracy_bound, review.ask(30)
    folder.answer(review, others)
    assert review.accuracy_bound == before and review.ask(1) == [skipped]
    folder.answer(review, [skipped])
    assert review.accuracy_bound > before + 3


def test_a_grid_of_right_labels_is_no_sample(measured):
    folder, review = measured
    before, (next_draw,) = review.accuracy_bound, review.ask(1)
    folder.answer(review, set(review.grid('cat', 200)) - {next_draw})
    assert review.accuracy_bound == before


def test_undo_and_a_correction_leave_the_bound_of_the_remaining_answers(measured):
    folder, review = measured
    before, asked = review.accuracy_bound, review.ask(20)
    folder.answer(review, asked)
    after = review.accuracy_bound
    review.answer(dict.fromkeys(asked[:3]))
    assert review.accuracy_bound < after
    folder.answer(review, asked)
    assert review.accuracy_bound == after
    for _ in range(3):
        review.undo()
    assert review.accuracy_bound == before and review.ask(20) == asked


def test_an_image_that_cannot_be_judged_counts_against_the_bound(measured):
    folder, review = measured
    before = review.accuracy_bound
    review.answer({next(iter(review.answers())): review.CANNOT_TELL})  # It was no draw.
    assert review.accuracy_bound == pytest.approx(before - 0.1)
    review.answer(dict.fromkeys(review.ask(30), review.CANNOT_TELL))
    assert not review.progress().reachable
    folder.finish(review, 500)
    assert review.accuracy_bound == pytest.approx(96.9) and not review.progress().reached


def test_labels_that_a_refit_changes_are_no_longer_vouched_for():
    folder = MadeUpFolder(1000, error=0.03, claimed=0.001)
    review = folder.review(90)
    folder.answer(review, folder.paths[:10])
    folder.answer(review, review.ask(30)[:15])
    assert review.progress().measuring
    frozen, before = review.labels(), review.accuracy_bound
    review.target = None
    changed = sum(label != frozen[path] for path, label in review.labels().items())
    assert changed and review.accuracy_bound == pytest.approx(before - changed / 10)


def test_all_audits_together_stay_within_the_risk():
    folder = MadeUpFolder(3000, error=0.3, claimed=0.0001)
    review, risks = folder.review(80), {}
    folder.answer(review, folder.paths[:10])
    while len(risks) < 2 and not review.done:
        folder.answer(review, review.ask(100))
        risks[review._project.audit] = review._project.audit.risk
    assert len(risks) == 2 and sum(risks.values()) < 0.05


def test_an_audit_of_bad_labels_is_given_up_for_teaching():
    folder = MadeUpFolder(5000, error=lambda taught: 0.4 if taught < 50 else 0, claimed=0.001)
    review = folder.review(90)
    folder.answer(review, folder.paths[:10])
    review.ask()
    assert review.progress().measuring
    assert folder.finish(review).progress().answered < 300 and folder.accuracy(review) == 100


def test_a_long_review_gets_a_bound_on_the_way():
    folder = MadeUpFolder(20_000, error=0.15)
    review, bounds = folder.review(98), []
    for _ in range(6):
        folder.answer(review, review.ask(50))
        bounds.append(review.accuracy_bound)
    assert 50 < max(bounds) < folder.accuracy(review)
