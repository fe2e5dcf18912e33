"""What both pages share: the sheet of images, the answers and their undoing, in a real browser."""

import numpy as np
import pytest
from browser import LAPTOP, PHONE, PHONE_ON_ITS_SIDE, opened
from photos import CLASSES, write_photos
from PIL import Image
from reviewing import hidden_parts, open_group, paths, press, save, tally

from adaprompt_plugin.predict.inputs.taught import Taught
from adaprompt_plugin.predict.predictions import Predictions
from adaprompt_plugin.predict.review.page import write_page

SELECTED = '.card[aria-selected=true]'


def write(folder, images, classes=CLASSES):
    """A page on which every image is a bear, and the first are the most doubtful."""
    predictions = Predictions(images, classes, 1)
    predictions.done[:], predictions.confidences[:, 0] = True, np.linspace(0.4, 1, len(images))
    write_page(folder / 'review.html', predictions, Taught.nothing(len(images)), [])
    return folder / 'review.html'


@pytest.fixture(scope='module')
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp('photos'), count=100)


@pytest.fixture(scope='module')
def written(tmp_path_factory, photos):
    return write(tmp_path_factory.mktemp('page'), photos)


@pytest.fixture
def page(written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with opened(written) as page:
        open_group(page, 'bear')
        yield page


def answers(page):
    return {} if page.is_disabled('#save') else {row['path']: row['label'] for row in save(page)}


def test_the_wrong_ones_are_picked_out_and_the_rest_confirmed(page, photos):
    shown, cards = paths(page), page.locator('.card')
    assert shown == photos[: len(shown)]
    cards.nth(1).click()
    cards.nth(3).click(modifiers=['Shift'])
    page.click('#rest')
    assert paths(page, SELECTED) == photos[1:4]
    page.click('#choices >> text=fox')
    assert answers(page) == dict.fromkeys(shown, 'bear') | dict.fromkeys(photos[1:4], 'fox')
    assert paths(page)[0] == photos[len(shown)]


def test_a_relabelled_image_leaves_its_old_grid_and_count(page, photos):
    press(page, '2', 'x', 'c')
    assert not any(page.locator('.card img').nth(place).is_visible() for place in range(3))
    assert tally(page, 'bear') == '97'
    for name, photo in zip(['fox', 'None of these', 'Cannot tell'], photos, strict=False):
        open_group(page, name)
        assert paths(page) == [photo] and tally(page, name) == '1 / 1'
    open_group(page, 'bear')
    assert paths(page)[0] == photos[3]


def test_no_answer_reaches_an_image_out_of_sight(page):
    press(page, 'Space', 'PageDown')
    page.mouse.wheel(0, 2000)
    first = paths(page)[0]
    press(page, 'Enter')
    page.set_viewport_size(PHONE)
    page.wait_for_function("document.querySelectorAll('.card').length < 10")
    press(page, 'a')
    shown = paths(page, SELECTED)
    assert shown and not hidden_parts(page, '.card')
    page.click('#menu')  # It covers the images.
    press(page, '2')
    page.click('#menu')
    page.click('#confirm')
    assert answers(page) == dict.fromkeys([first, *shown], 'bear')


def test_a_selection_survives_a_smaller_window(page, photos):
    shown, cards = paths(page), page.locator('.card')
    for place in 1, len(shown) - 1:
        cards.nth(place).click()
    page.set_viewport_size(PHONE)
    page.evaluate('new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))')
    assert paths(page) == shown and not hidden_parts(page, '.card img')
    page.click('#choices >> text=fox')
    assert answers(page) == dict.fromkeys([shown[1], shown[-1]], 'fox')


def test_a_finished_sheet_stays_while_it_is_corrected(page):
    shown = paths(page)
    page.click('#rest')
    page.click('#back')
    for place in 0, 2:
        page.locator('.card').nth(place).click()
        press(page, '2', '3')
        assert paths(page) == shown
    assert answers(page) == dict.fromkeys(shown, 'bear') | dict.fromkeys(shown[0:3:2], 'fox')


def test_removing_many_answers_asks_first(page):
    press(page, 'Shift+Enter', 'PageUp', 'a')
    before = answers(page)
    page.once('dialog', lambda dialog: dialog.dismiss())
    page.click('#clear')
    assert answers(page) == before != {}
    page.once('dialog', lambda dialog: dialog.accept())
    page.click('#clear')
    assert not answers(page)


def test_a_digit_overwrites_nothing_after_a_range_a_reload_or_the_last_image(page, photos):
    press(page, 'Shift+ArrowRight', 'Shift+ArrowRight', 'Enter', '2', 'ArrowRight')
    page.on('dialog', lambda dialog: dialog.accept())
    page.reload()
    press(page, '3')
    expected = dict.fromkeys(photos[:3], 'bear') | {photos[3]: 'fox', photos[5]: 'sea_lion'}
    assert answers(page) == expected
    open_group(page, 'fox')
    press(page, '1')
    assert answers(page) == expected


def test_the_chooser_answers_only_on_enter_and_adds_classes(page, photos):
    press(page, 'l', 'Enter', 'ArrowDown', 'f', 'o', '1', 'Escape')
    assert not answers(page)
    press(page, 'l', *'Sea Li', 'Enter', 'l', *'wolf', 'Enter', '4')
    page.on('dialog', lambda dialog: dialog.accept())
    page.reload()
    assert answers(page) == {photos[0]: 'sea_lion', photos[1]: 'wolf', photos[2]: 'wolf'}
    assert tally(page, 'wolf') == '2 / 2'
    press(page, 'z', 'z')
    assert page.locator('#choices span').all_text_contents() == CLASSES


def test_a_double_click_or_a_held_key_answers_once(page):
    page.dblclick('#confirm')
    for _ in range(4):
        page.keyboard.down('Enter')
    page.keyboard.up('Enter')
    assert len(answers(page)) == 2
    shown = paths(page)
    page.dblclick('#rest')
    assert list(answers(page)) == shown


def test_the_sample_counts_up_to_its_first_gap(page):
    open_group(page, 'Random sample')
    press(page, *['Enter'] * 6, *['ArrowLeft'] * 4, 'Delete')
    assert tally(page, 'Random sample') == '2 / 20'
    assert 'Image 3 has no answer' in page.inner_text('#advice')


def test_undo_shows_what_it_takes_back_and_redo_restores_it(page):
    press(page, 'PageDown')
    shown = paths(page)
    press(page, 'a', '2')
    before = answers(page)
    open_group(page, 'Random sample')
    page.on('dialog', lambda dialog: dialog.accept())
    page.reload()
    press(page, 'Control+z')
    assert paths(page, '.open') == shown and not answers(page)
    assert page.inner_text('#notice') == f'Undid {len(shown)} answers: fox.'
    page.click('#redo')
    assert answers(page) == before and page.is_disabled('#redo')


def test_the_frame_is_drawn_and_announced_and_a_range_shrinks(page, photos):
    press(page, 'Space', 'ArrowRight', 'ArrowRight')
    assert paths(page, '.cursor') == [photos[2]]
    announced = page.locator(f'#{page.get_attribute(":focus", "aria-activedescendant")}')
    assert photos[2] in announced.get_attribute('aria-label')
    press(page, 'Shift+ArrowRight', 'Shift+ArrowRight', 'Shift+ArrowLeft')
    assert paths(page, SELECTED) == [photos[0], *photos[2:4]]


def test_an_image_is_enlarged_and_answered_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for shade in 0, 1:
        Image.new('L', (900, 600), shade).save(f'{shade}.png')
    with opened(write(tmp_path, ['0.png', '1.png'])) as page:
        press(page, 'a', 'e')
        picture = page.locator('#lens img')
        whole = picture.bounding_box()
        assert picture.evaluate('image => image.naturalWidth') == 512 and whole['height'] > 600
        picture.click()
        assert picture.bounding_box()['height'] > 2 * whole['height']
        press(page, '2')
        assert '1.png' in page.inner_text('#viewed')
        press(page, 'Escape')
        assert answers(page) == {'0.png': 'fox'}


@pytest.mark.parametrize('size', [LAPTOP, PHONE, PHONE_ON_ITS_SIDE], ids=str)
def test_cards_fit_and_long_names_are_whole(tmp_path, photos, size):
    names = [f'annual crop land seen from the air, early in {month}' for month in ('May', 'June')]
    with opened(write(tmp_path, photos[:30], names), size) as page:
        for _ in ('grid', 'one by one'):
            assert not hidden_parts(page, '.card, .card p, .card b, nav span, header *, #tools *')
            assert not hidden_parts(page, 'aside button')
            assert page.locator('.card img').first.bounding_box()['height'] > 60
            assert page.locator('.card b').first.inner_text() == names[0]
            page.click('#mode')
