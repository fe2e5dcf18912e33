"""A page of ours as a reader's browser shows it."""

import atexit
import functools
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright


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
def opened(path):
    """The page in Chromium. It fails the test if the page asks for another file, or errs."""
    with _browser().new_context() as context:  # Its storage starts empty, as a new browser's does.
        page, requested, errors = context.new_page(), [], []
        page.on('pageerror', lambda error: errors.append(error))
        page.on('request', lambda request: requested.append(request.url))
        page.goto(address := Path(path).resolve().as_uri())
        yield page
    assert {url for url in requested if not url.startswith(('data:', 'blob:'))} == {address}
    assert not errors


def picture_widths(page):
    """Zero for a picture that the browser could not decode."""
    return page.eval_on_selector_all('img', 'images => images.map(image => image.naturalWidth)')
