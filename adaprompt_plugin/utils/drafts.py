"""Drafts are hidden temporary files. This module makes them and clears abandoned ones."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

try:
    import fcntl
except ImportError:  # On Windows.
    fcntl = None  # type: ignore[assignment]

PATTERN = '.adaprompt-{}.part'


@contextmanager
def draft_in(folder: Path, mode: int) -> Iterator[Path]:
    """An empty file, which is deleted at the end unless it has been renamed."""
    with ExitStack() as stack:
        while True:
            draft = folder / PATTERN.format(uuid.uuid4().hex)
            draft.touch(mode, exist_ok=False)
            stack.callback(draft.unlink, missing_ok=True)
            stack.enter_context(locked(draft))
            if draft.exists():  # Another run may have cleared it before it was locked.
                break
        yield draft


def clear_drafts(folder: Path) -> None:
    """Delete the drafts that nobody is writing. A writer's lock ends with its process."""
    for draft in folder.glob(PATTERN.format('?' * 32)):
        with suppress(OSError), ExitStack() as stack:
            if fcntl:  # Windows refuses to delete a file that is open.
                fcntl.flock(stack.enter_context(draft.open('rb')), fcntl.LOCK_SH | fcntl.LOCK_NB)
            draft.unlink()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lock a file or folder, waiting if necessary. Without file system locks, do nothing."""
    with ExitStack() as stack:
        with suppress(OSError):
            if fcntl:
                descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
