"""The one-file page in a real browser, and the loop from it back to the command."""

import json
import os
import shutil
from pathlib import Path

import pytest
from browser import opened, picture_widths
from photos import CLASSES, read_rows, sha256, write_photos
from reviewing import open_group, press, save, tally

from adaprompt_plugin.images import catalog
from adaprompt_plugin.predict.inputs.taught import Taught
from adaprompt_plugin.predict.predictions import Predictions
from adaprompt_plugin.predict.review import page as review


@pytest.fixture
def predict(adaprompt, tiny_clip):
    def run(*flags):
        common = ['--backbone', tiny_clip, '--method', 'auto', '--out', 'out.csv']
        outcome = adaprompt('predict', 'photos', *common, '--review', 'review.html', *flags)
        assert outcome.status == 0, outcome.err
        return outcome

    return run


def label_truly(page, name):
    """As a user at the keyboard, who knows each image's class."""
    open_group(page, name)
    for _ in range(int(tally(page, name).split()[-1])):
        true = Path(page.locator('.cursor').get_attribute('title')).parent.name
        right = page.locator('.cursor b').inner_text() == true
        page.keyboard.press('Enter' if right else str(CLASSES.index(true) + 1))


def test_correcting_and_teaching_raises_the_accuracy(predict):
    def wrong():
        return {
            r['path'] for r in read_rows('out.csv') if r['label'] != Path(r['path']).parent.name
        }

    write_photos('photos', count=150)
    predict('--classes', *CLASSES)
    before = wrong()
    Path('laptop').mkdir()
    with opened(shutil.move('review.html', 'laptop')) as page:
        assert page.locator('[aria-current] span').inner_text() == 'Suggested'
        page.wait_for_function('[...document.images].every(image => image.complete)')
        assert set(picture_widths(page)) == {32}
        label_truly(page, 'Suggested')
        label_truly(page, 'Random sample')
        page.reload()
        assert page.inner_text('#status') == '50 of 150 labelled, not yet saved'
        saved = save(page)
    assert all(row['label'] == Path(row['path']).parent.name for row in saved)

    with Path('labels.csv').open('a') as table:
        table.write('unmounted/1.png,fox,\n')
    outcome = predict('--classes', *CLASSES, '--teach', 'labels.csv')
    assert 'other files' not in outcome.out
    assert len(wrong()) < len(before - {row['path'] for row in saved}) / 2
    assert 'from the random sample of 30 that you checked' in outcome.out
    with opened('review.html') as page:  # The next round starts from the last one's labels.
        assert page.locator('.card').count() and not page.locator('.confirmed, .corrected').count()
        absent = dict(path='unmounted/1.png', label='fox', sample_order='', sha256='', new_class='')
        assert save(page) == [absent, *saved]
    write_photos('photos/new', count=90, classes=['a', 'b'])
    assert 'other files' in predict('--classes', *CLASSES, '--teach', 'labels.csv').out


def test_names_and_paths_stay_text_all_the_way_round(predict):
    names = ['</script><img src=x>', '=1+1, "ёж"', '{{ 7 * 7 }}']
    for number, path in enumerate(write_photos('photos', count=6)):
        shutil.move(path, f'photos/<b>{number}; "a", b\'.png')
    predict('--classes', *names)
    with opened('review.html') as page:
        assert page.locator('#choices span').all_text_contents() == names
        for key in '12321':
            page.keyboard.press(key)
        assert not page.locator('.card b *, nav span *').count()
        saved = {row['path']: row['label'] for row in save(page)}
    assert len(saved) == 5 and "'" + names[1] in saved.values()
    predict('--classes', *names, '--teach', 'labels.csv')
    assert saved.items() <= {row['path']: row['label'] for row in read_rows('out.csv')}.items()


def test_a_large_folder_has_only_the_cards_in_sight(tmp_path, monkeypatch):
    photos = write_photos(tmp_path, count=2)
    # With one size of thumbnail, the large page reuses the two that the small page has made.
    monkeypatch.setattr(review, 'SIDES', {review.MOST_IMAGES: review.SIDES[review.MOST_IMAGES]})
    for paths in photos, photos * 10_000:
        predictions = Predictions(paths, CLASSES, 1)
        predictions.done[:] = True
        review.write_page(tmp_path / 'review.html', predictions, Taught.nothing(len(paths)), [])
    with opened(tmp_path / 'review.html') as page:
        open_group(page, 'bear')
        for key in 'a', '2':  # Copies share their answers.
            page.keyboard.press(key)
        page.reload()
        open_group(page, 'fox')
        assert page.inner_text('#status').startswith('20,000 of 20,000')
        assert 0 < page.locator('.card').count() < 60


def test_unsaved_labels_reach_the_next_page_but_no_other_picture(adaprompt, tiny_clip):
    def write_page(folder, *classes):
        flags = ['--backbone', tiny_clip, '--out', 'out.csv', '--review', 'review.html']
        assert adaprompt('predict', folder, '--classes', *classes, *flags).status == 0

    def labels():
        return {(row['sha256'], row['label']) for row in save(page)}

    write_photos('photos', 9)
    write_page('photos', *CLASSES)
    with opened('review.html') as page:
        for key in '1232':
            page.keyboard.press(key)
        rows, answered = save(page), labels()
        assert [row['sha256'] for row in rows] == [sha256(row['path']) for row in rows]
        write_photos('photos/more', 3, seed=1)
        os.rename(rows[0]['path'], 'photos/moved.png')
        write_page('./photos', 'wolf', *CLASSES)
        page.reload()
        assert labels() == answered

        write_page('photos', 'indoors', 'outdoors')  # Another task leaves those answers alone.
        page.reload()
        assert page.inner_text('#status') == '0 of 12 labelled'
        for key in 'a1':
            page.keyboard.press(key)
        write_photos('photos', 9, seed=2)
        write_page('photos', *CLASSES)
        page.reload()
        assert labels() == {(rows[0]['sha256'], rows[0]['label'])}


def test_the_page_claims_neither_to_have_kept_nor_to_have_saved_the_work(predict):
    write_photos('photos', 9)
    predict('--classes', *CLASSES)
    with opened('review.html') as page:
        asked = []
        page.on('dialog', lambda dialog: (asked.append(dialog.type), dialog.accept()))
        page.keyboard.press('1')
        with page.expect_download() as download:
            page.click('#save')
        download.value.cancel()
        assert 'Check that labels.csv is among your downloads' in page.inner_text('#status')
        page.reload()
        assert asked == ['beforeunload'] and 'not yet saved' in page.inner_text('#status')


def test_an_edit_of_the_taught_table_wins_over_the_browsers_older_answer(predict):
    write_photos('photos', 9)
    predict('--classes', *CLASSES)
    with opened('review.html') as page:
        page.keyboard.press('1')
        save(page)
        Path('labels.csv').write_text(Path('labels.csv').read_text().replace('"bear"', 'fox'))
        predict('--classes', *CLASSES, '--teach', 'labels.csv')
        page.reload()
        assert [row['label'] for row in save(page)] == ['fox']


def test_an_answer_whose_row_is_removed_after_teaching_stays_away(predict):
    write_photos('photos', 9)
    predict('--classes', *CLASSES)
    with opened('review.html') as page:
        for key in '12':
            page.keyboard.press(key)
        first, _ = save(page)
        for rows in 3, 2:
            lines = Path('labels.csv').read_text().splitlines(keepends=True)
            Path('labels.csv').write_text(''.join(lines[:rows]))
            predict('--classes', *CLASSES, '--teach', 'labels.csv')
            page.reload()
        assert save(page) == [first]


def test_none_and_cannot_tell_do_not_block_the_sample(predict):
    write_photos('photos', 60)
    predict('--classes', *CLASSES)
    with opened('review.html') as page:
        open_group(page, 'Random sample')
        for key in 'x', 'c', *['Enter'] * 10:
            page.keyboard.press(key)
        assert tally(page, 'Random sample') == '12 / 12'
        saved = save(page)
    assert 'random sample of 12' in predict('--classes', *CLASSES, '--teach', 'labels.csv').out
    with opened('review.html') as page:
        assert tally(page, 'None of these') == tally(page, 'Cannot tell') == '1 / 1'
        assert save(page) == saved


def test_a_class_that_was_added_on_the_page_is_taught(predict):
    write_photos('photos', 9)
    predict('--classes', *CLASSES)
    with opened('review.html') as page:
        press(page, 'l', *'wolf', 'Enter')
        (row,) = save(page)
    predict('--classes', *CLASSES, '--teach', 'labels.csv')
    assert {each['path']: each['label'] for each in read_rows('out.csv')}[row['path']] == 'wolf'
    with opened('review.html') as page:
        assert save(page) == [row]


def test_a_rerun_decodes_no_picture_and_too_many_are_refused(predict, adaprompt, monkeypatch):
    write_photos('photos')
    predict('--class-folders')
    first = Path('review.html').read_text()
    monkeypatch.setattr(catalog, 'read_image', lambda *_: pytest.fail('It was decoded.'))
    predict('--class-folders')
    assert Path('review.html').read_text() == first
    assert json.dumps(CLASSES) in first
    monkeypatch.setattr(review, 'MOST_IMAGES', 20)
    flags = [
        '--class-folders',
        '--out',
        'out.csv',
        '--review',
        'review.html',
        '--pretrained',
        'none',
    ]
    assert 'up to 20 images' in adaprompt('predict', 'photos', *flags).refusal
