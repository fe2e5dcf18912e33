"""Whole reviews in a real browser, against the command in a process of its own."""

import re
import resource
import shutil
import signal
from pathlib import Path

import pytest
from browser import LAPTOP, PHONE, opened
from photos import CLASSES, read_rows, write_photos
from playwright.sync_api import expect
from reviewing import hidden_parts, open_group, paths, press, tally

pytest_plugins = ['processes', 'served']
pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)


def truth(path):
    return Path(path).parent.name


def question(page):
    """The path of the image in sight, or None at the end of the review."""
    page.wait_for_selector('.cursor.open[data-picture=shown], #finish:visible')
    return next(iter(paths(page, '.cursor')), None)


def saved(page):
    expect(page.locator('#status')).to_have_text('Saved')


def loaded(page):
    expect(page.locator('.card[data-picture=loading]')).to_have_count(0)


def by_keyboard(page, name):
    right = page.locator('.cursor b').all_inner_texts() == [name]
    press(page, 'Enter' if right else str(CLASSES.index(name) + 1))


def by_mouse(page, name):
    page.click(f'#choices >> text={name}')


@pytest.mark.parametrize('size', [LAPTOP, PHONE], ids=['laptop', 'phone'])
@pytest.mark.parametrize('give', [by_keyboard, by_mouse])
def test_a_review_reaches_its_target_and_ships_the_labels(serve, give, size):
    photos = write_photos('photos', 90)
    served = serve('--target', 75)
    with opened(served.address, size) as page:
        assert re.search(r'About \d+ more answers to reach 75%', page.inner_text('#outlook'))
        while path := question(page):
            give(page, truth(path))
            saved(page)
        assert not hidden_parts(page, 'header :is(p, button), #tools *, aside button, #ending *')
        bound = float(re.search(r'at least ([\d.]+)%', page.inner_text('#ending'))[1])
        press(page, 's') if give is by_keyboard else page.click('#finish')
        for output in 'links', 'safetensors', 'table':
            button = page.locator(f'[data-output={output}]')
            button.press('Enter') if give is by_keyboard else button.click()
            expect(button.locator('~ p')).to_contain_text('Saved photos.review/')
        with page.expect_download() as download:
            page.click('a[download="predictions.csv"]')
        rows = read_rows(download.value.path())
    right = [row['label'] == truth(row['path']) for row in rows]
    assert len(rows) == len(photos) and 75 <= bound <= 100 * sum(right) / len(rows)
    checked = {row['path']: row['label'] for row in rows if row['source'] == 'checked'}
    assert checked == served.answers() and len(checked) < 60
    assert all(label == truth(path) for path, label in checked.items())
    assert len(list(Path('photos.review/sorted').glob('*/*.png'))) == len(photos)
    assert served.stop().status == 0


def test_grids_hunts_undo_and_new_classes_with_names_that_look_like_markup(serve):
    names = ['</script><img src=x>', '=1+1, "ёж"', '{{ 7 * 7 }}']
    for number, path in enumerate(write_photos('photos', 40)):
        shutil.move(path, f'photos/<b>{number}; "a", b\'.png')
    served = serve(classes=names)
    with opened(served.address) as page:
        assert page.locator('#choices span').all_text_contents() == names
        first = question(page)
        press(page, 'x')
        second = question(page)
        press(page, 'l', *'<i>wolf', 'Enter')
        expect(page.locator('#chooser')).to_be_hidden()
        saved(page)
        expected = {first: '(none of these)', second: '<i>wolf'}
        assert served.answers() == expected
        page.reload()
        press(page, 'z')
        saved(page)
        assert question(page) == second and served.answers() == {first: '(none of these)'}
        expect(page.locator('#choices span')).to_have_text(names)
        press(page, 'y')
        saved(page)
        assert question(page) != second and served.answers() == expected

        largest = max(names, key=lambda name: int(tally(page, name).split()[-1]))
        open_group(page, largest)
        loaded(page)
        shown = paths(page, '.open')
        press(page, 'Space', 'Shift+Enter', 'c')
        saved(page)
        expected |= dict.fromkeys(shown, largest) | {shown[0]: '(cannot tell)'}
        assert served.answers() == expected

        press(page, 'r')
        row = page.locator('#quality tr', has_text='<i>wolf')
        expect(row).to_contain_text(re.compile(r'1 / \d+(\d+% at least \d+%){2}'))
        row.locator('button').click()
        expect(page.locator('#title')).to_have_text('More of <i>wolf')
        found = question(page)
        press(page, 'Shift+Enter', 'Enter')  # Here there is no confirming of all.
        saved(page)
        assert found not in expected and served.answers() == expected | {found: '<i>wolf'}
        assert not page.locator('.card b *, nav span *, #quality th *, #title *').count()


def test_what_is_shown_as_saved_survives_two_tabs_a_full_disk_and_a_kill(serve):
    write_photos('photos', 30)
    served = serve()
    with opened(served.address) as page, opened(served.address) as other:
        assert (first := question(page)) == question(other)
        press(page, '1')
        saved(page)
        expect(other.locator('#bound')).to_have_text('1 answer')
        press(other, '2')
        expect(other.locator('#notice')).to_contain_text('answered “bear”, which stands')
        press(other, 'z')
        saved(other)
        assert served.answers() == {first: 'bear'}
        other.close()

        limits = resource.prlimit(served.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(served.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
        second = question(page)
        press(page, '2')
        expect(page.locator('#trouble')).to_contain_text('1 answer not saved. Cannot write')
        third = question(page)
        press(page, '3')
        assert page.inner_text('#status') == 'Not saved' and question(page) == third
        resource.prlimit(served.pid, resource.RLIMIT_FSIZE, limits)
        saved(page)

        served.stop(signal.SIGKILL)
        press(page, '3')
        expect(page.locator('#trouble')).to_contain_text('The server does not answer')
        assert page.inner_text('#status') == 'Not saved' or question(page) == third
        again = serve('--port', served.port)
        expect(page.locator('#trouble')).to_contain_text('Open the address that it printed')
    assert again.answers() == {first: 'bear', second: 'fox'}


def test_many_classes_a_lopsided_folder_and_a_file_that_is_gone(serve):
    photos = write_photos('photos', 20, ['yak'])
    served = serve(classes=[*(f'{letter} class' for letter in 'abcdefghijk'), 'yak'])
    served.sync(*((image, None, 'yak') for image in range(20)))
    served.sync((0, 'yak', None))
    Path(photos[0]).unlink()
    with opened(served.address, PHONE) as page:
        expect(page.locator('#outlook')).to_contain_text('no better than calling every image “yak”')
        expect(page.locator('.cursor')).to_have_attribute('data-picture', 'broken')
        # With more classes than digits, the first digit has the likeliest class.
        assert page.locator('#choices span').first.inner_text() == page.inner_text('.cursor b')
        press(page, 'Enter', 'c')  # What cannot be seen cannot be confirmed.
        expect(page.locator('#ending')).to_contain_text('at least 95.0% of the 20 labels')
    assert served.answers()[photos[0]] == '(cannot tell)'
