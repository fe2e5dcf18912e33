"""A page of ours as a reader's browser shows it."""

import atexit
import functools
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

LAPTOP = dict(width=1280, height=720)
PHONE, PHONE_ON_ITS_SIDE = dict(width=360, height=640), dict(width=640, height=330)


@functools.cache
def _playwright():
    playwright = sync_playwright().start()
    atexit.register(playwright.stop)
    return playwright


@functools.cache
def _browser():
    """One serves the whole session, since starting it takes longer than most tests."""
    chromium = _playwright().chromium
    program = shutil.which('chromium') or chromium.executable_path
    if not Path(program).exists():
        pytest.skip('needs Chromium: install it, or run `playwright install chromium`')
    browser = chromium.launch(executable_path=program)
    atexit.register(browser.close)
    return browser


@contextmanager
def opened(where, size=LAPTOP):
    """A file or an address in Chromium. The test fails if the page asks for more, or errs."""
    served = str(where).startswith('http://')
    address = where if served else Path(where).resolve().as_uri()
    # A new context starts with empty storage, as a new browser does.
    with _browser().new_context(viewport=size, has_touch=size is not LAPTOP) as context:
        page, requested, errors = context.new_page(), [], []
        context.on('weberror', lambda error: errors.append(error.error))
        context.on('request', lambda request: requested.append(request.url))
        page.goto(address)
        yield page
    own = address.partition('?')[0] if served else address
    assert not [url for url in requested if not url.startswith(('data:', 'blob:', own))]
    assert not errors


def picture_widths(page):
    """Zero for a picture that the browser could not decode."""
    return page.eval_on_selector_all(
        'img[src]', 'images => images.map(image => image.naturalWidth)'
    )
