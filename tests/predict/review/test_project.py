"""A review's project folder and its table: nothing that was saved is lost."""

import csv
import multiprocessing
import os
import resource
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from photos import read_rows
from simulated_review import MadeUpFolder

from adaprompt_plugin import Review, UserError
from adaprompt_plugin.predict.inputs.label_tables import read_label_rows
from adaprompt_plugin.predict.review.table import read_review_table

FILES = [*range(400), 5, 5]


@pytest.fixture
def folder():
    return MadeUpFolder(FILES, error=0.01)


@pytest.fixture
def finished(folder, tmp_path):
    """The labels and the bound of a review in `tmp_path` that has reached 90%."""
    with folder.review(90, project=tmp_path) as review:
        review.answer({folder.paths[0]: None, folder.paths[1]: Review.CANNOT_TELL})
        review.answer({folder.paths[2]: '=HYPERLINK("a,b")'})
        assert folder.finish(review).progress().answered < 150
        return review.labels(), review.accuracy_bound


def test_a_review_resumes_in_the_middle_of_an_audit(folder, tmp_path):
    review = folder.review(95, project=tmp_path)
    while not review.progress().measuring:
        folder.answer(review, review.ask(10))
    for _ in range(2):
        folder.answer(review, review.ask(7))
    review.answer(dict.fromkeys(review.ask(1), 'wolf'))
    folder.answer(review, review.ask(2))
    undone = review.undo()
    # Another model and another seed change nothing, since the audit is stored.
    again = MadeUpFolder(FILES, error=0.01, seed=1).review(95, seed=1, project=tmp_path)
    assert again.answers() == review.answers() and again.classes == review.classes
    assert again.labels() == review.labels() and again.accuracy_bound == review.accuracy_bound
    assert again.ask(10) == review.ask(10) and again.redo() == undone


def test_new_pictures_and_new_copies_count_as_wrong(finished, tmp_path):
    _, bound = finished
    drawn_last = max(read_rows(tmp_path / 'labels.csv'), key=lambda row: int(row['draw'] or 0))
    larger = MadeUpFolder([*FILES, *range(400, 440), *[int(drawn_last['sha256'], 16)] * 10])
    review = larger.review(90, project=tmp_path, background=True)
    assert review.accuracy_bound == pytest.approx(bound * 402 / 452) and not review.done
    assert larger.finish(larger.review(90, project=tmp_path)).accuracy_bound >= 90


def test_deleted_pictures_do_not_raise_the_bound_or_block_the_review(finished, tmp_path):
    _, bound = finished
    smaller = MadeUpFolder(FILES[::2], error=0.01)
    with smaller.review(90, project=tmp_path) as review:
        assert review.accuracy_bound < bound
        review.write_table()
        verdict = read_review_table(tmp_path / 'labels.csv').verdict(smaller.fingerprints)
        assert verdict.bound == review.accuracy_bound
        assert smaller.finish(review).progress().answered < 150


def test_classes_may_be_spelt_differently_on_resuming(folder, tmp_path):
    folder.review(project=tmp_path).answer({folder.paths[1]: 'Sea Lion'})
    folder.learner.classes = ['cat', 'dog', 'fox', 'sea_lion']
    review = folder.review(project=tmp_path)
    assert review.answers() == {folder.paths[1]: 'sea_lion'} and len(review.classes) == 4


def test_a_project_is_refused_for_quite_other_classes(folder, finished, tmp_path):
    folder.learner.classes = ['indoors', 'outdoors']
    with pytest.raises(UserError, match="holds a review of 'cat', 'dog', 'fox'"):
        folder.review(project=tmp_path)


def test_two_writers_see_each_others_answers_and_share_one_audit(folder, tmp_path):
    reviews = [folder.review(90, seed, project=tmp_path) for seed in range(2)]

    def write(number):
        for path in folder.paths[10 + number : 70 : 2]:
            folder.answer(reviews[number], [path])
            reviews[number].refit()

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(2)))
    assert [len(review.answers()) for review in reviews] == [60, 60]
    assert reviews[0].progress().measuring and reviews[0].ask(5) == reviews[1].ask(5)


def answer_until_stopped(project, pipe, room):
    folder = MadeUpFolder(5000)
    review = folder.review(project=project, background=True)
    if room:  # A limit on the size of files stands in for a full disk.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    for start in range(0, 5000, 10):
        try:
            folder.answer(review, folder.paths[start : start + 10])
        except UserError as error:
            pipe.send((str(error), start, len(review.answers())))
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            folder.answer(review, folder.paths[start : start + 10])
            os._exit(0)
        if not room:
            pipe.send(start + 10)


def start_answering(project, room=0):
    context = multiprocessing.get_context('fork')
    ours, theirs = context.Pipe()
    process = context.Process(target=answer_until_stopped, args=(project, theirs, room))
    process.start()
    theirs.close()
    return process, ours


@pytest.mark.parametrize('calls', [1, 4, 15])
def test_a_kill_loses_no_answer_that_was_saved(tmp_path, calls):
    process, pipe = start_answering(tmp_path)
    saved = [pipe.recv() for _ in range(calls)][-1]
    process.kill()
    process.join()
    kept = len(MadeUpFolder(5000).review(project=tmp_path).answers())
    assert kept >= saved and kept % 10 == 0


def test_a_full_disk_refuses_the_answer_and_the_review_goes_on_when_there_is_room(tmp_path):
    process, pipe = start_answering(tmp_path, room=20_000)
    message, saved, shown = pipe.recv()
    process.join()
    assert 'Make room' in message and shown == saved > 0
    assert len(MadeUpFolder(5000).review(project=tmp_path).answers()) == saved + 10


def test_a_foreign_or_later_file_is_refused_and_left_alone(folder, finished, tmp_path):
    with closing(sqlite3.connect(file := tmp_path / 'review.sqlite')) as database:
        database.execute('PRAGMA user_version = 2')
    with pytest.raises(UserError, match='Upgrade AdaPrompt'):
        folder.review(project=tmp_path)
    file.write_text('notes ' * 100)
    with pytest.raises(UserError, match='Choose another project folder'):
        folder.review(project=tmp_path)
    assert file.read_text() == 'notes ' * 100


def test_a_project_is_no_more_readable_than_the_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = MadeUpFolder(3)
    (tmp_path / folder.paths[0]).touch(0o600)
    folder.review(project='project').close()
    assert [file.stat().st_mode & 0o077 for file in (tmp_path / 'project').iterdir()] == [0, 0]


def rewrite(path, change, **dialect):
    rows = read_rows(path)
    with open(path, 'w', newline='') as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(change(rows))


def test_the_table_gives_the_same_labels_and_bound_in_any_order(folder, finished, tmp_path):
    (labels, bound), table = finished, tmp_path / 'labels.csv'
    assert read_rows(table)[2]['label'].startswith("'=")
    rewrite(table, reversed, delimiter=';')
    verdict = read_review_table(table).verdict(folder.fingerprints)
    assert verdict.bound == bound and list(verdict.labels.values()) == list(labels.values())
    # Only the user's own classes are taught.
    taught = {
        folder.paths.index(row.path)
        for row in read_label_rows(table)
        if row.label in labels.values()
    }
    assert taught == verdict.checked - {0} and 1 not in verdict.checked
    assert read_review_table(table).verdict([*folder.fingerprints, 'f' * 64]).bound < bound


@pytest.mark.parametrize(
    'change',
    [
        lambda rows: [row for row in rows if row['draw'] != '3'],
        lambda rows: [row for row in rows if not row['audit']],
        lambda rows: [dict(row, frozen_label=row['label'] or 'cat') for row in rows],
        lambda rows: [dict(row, audit=row['audit'].replace('0.0', '0.5', 1)) for row in rows],
        lambda rows: [dict(row, weight='heavy') for row in rows],
    ],
)
def test_a_table_whose_audit_was_changed_proves_nothing(finished, tmp_path, change):
    rewrite(tmp_path / 'labels.csv', change)
    with pytest.raises(UserError, match='proves no bound'):
        read_review_table(tmp_path / 'labels.csv')


def test_a_table_of_other_labels_is_not_read_as_ours_or_overwritten(folder, tmp_path):
    (table := tmp_path / 'labels.csv').write_text('path,label\na.jpg,cat\n')
    assert read_review_table(table) is None
    with pytest.raises(UserError, match='Move it'):
        folder.review(project=tmp_path)
    with pytest.raises(UserError, match='would overwrite'):
        folder.review().write_table(table)
    assert table.read_text() == 'path,label\na.jpg,cat\n'


def test_corrections_in_the_table_are_not_overwritten(folder, finished, tmp_path):
    rewrite(tmp_path / 'labels.csv', lambda rows: [dict(rows[0], label='wolf'), *rows[1:]])
    with folder.review(90, project=tmp_path):
        pass
    assert read_rows(tmp_path / 'labels.edited1.csv')[0]['label'] == 'wolf'
    folder.review(90, project=tmp_path).close()
    assert len(list(tmp_path.glob('*.csv'))) == 2
