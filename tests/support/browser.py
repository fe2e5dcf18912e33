"""A page of ours as a reader's browser shows it."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def opened(path):
    """The page in Chromium. It fails the test if the page asks for another file, or errs."""
    with sync_playwright() as playwright:
        program = shutil.which('chromium') or playwright.chromium.executable_path
        if not Path(program).exists():
            pytest.skip('needs Chromium: install it, or run `playwright install chromium`')
        browser = playwright.chromium.launch(executable_path=program)
        page, requested, errors = browser.new_page(), [], []
        page.on('pageerror', lambda error: errors.append(error))
        page.on('request', lambda request: requested.append(request.url))
        page.goto(address := Path(path).resolve().as_uri())
        yield page
        browser.close()
    assert {url for url in requested if not url.startswith(('data:', 'blob:'))} == {address}
    assert not errors


def picture_widths(page):
    """Zero for a picture that the browser could not decode."""
    return page.eval_on_selector_all('img', 'images => images.map(image => image.naturalWidth)')
