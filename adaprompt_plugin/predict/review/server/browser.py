"""Opening the page in the user's browser."""

import os
import sys
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ....utils.drafts import draft_in

FILE = 'open.html'


def has_desktop() -> bool:
    """Elsewhere, a text browser would take over the terminal."""
    shown = os.environ.get('DISPLAY') or os.environ.get('WAYLAND_DISPLAY')
    return bool(shown or sys.platform in ('darwin', 'win32')) and 'SSH_CONNECTION' not in os.environ


@contextmanager
def opened_in_browser(address: str, folder: Path) -> Iterator[None]:
    """Other users can read a command's arguments, so the token goes through a private file."""
    path = folder.absolute() / FILE
    with draft_in(folder, 0o600) as draft:
        draft.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={address}">')
        draft.replace(path)
    # Some browsers return only when they are closed.
    threading.Thread(target=webbrowser.open, args=[path.as_uri()], daemon=True).start()
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
