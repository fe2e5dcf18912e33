"""Running one check or timing so that its failure, even a crash, is only a row of the report."""

import getpass
import io
import os
import re
import socket
import tempfile
from collections.abc import Callable
from contextlib import chdir, redirect_stderr, suppress
from pathlib import Path
from typing import Any, NamedTuple

from adaprompt_cli import main

from ....utils.errors import first_line
from ...sweeps.worker import output_to
from ..timing import in_new_process

PATH = re.compile(r'(?<![\w.])(?:[A-Za-z]:|~)?[\\/][^\s\'"]+')


class Outcome(NamedTuple):
    value: Any = None
    error: str | None = None

    @property
    def failure(self) -> str:
        """The error as a cell of a Markdown table."""
        return f'**Failed:** `{re.sub("[`|]", " ", self.error or "")}`'


def attempt(work: Callable[..., Any], *arguments: Any) -> Outcome:
    """Call `work` in a new process, in an empty folder and with an empty cache."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            return in_new_process(_in_folder, folder, work, *arguments)
        except Exception as error:  # The process has crashed.
            return _failure(error)


def _in_folder(folder: str, work: Callable[..., Any], *arguments: Any) -> Outcome:
    os.environ['ADAPROMPT_CACHE'] = os.path.join(folder, 'cache')
    with chdir(folder), output_to(Path(os.devnull)):
        try:
            return Outcome(work(*arguments))
        except Exception as error:  # Not every error can be pickled.
            return _failure(error)


def _failure(error: Exception) -> Outcome:
    # The message is shortened only afterwards, since that could leave a part of a private name.
    said = first_line(Exception(public(str(error))))
    return Outcome(error=f'{type(error).__name__}: {said}')


def public(text: str) -> str:
    """The text without paths, and without the names of the user and the machine."""
    names = [socket.gethostname()]
    with suppress(KeyError, OSError, RuntimeError):  # A container's user may have no name.
        text = text.replace(f'{Path.home()}{os.sep}', f'~{os.sep}')  # It may contain spaces.
        names.append(getpass.getuser())
    return re.sub(rf'\b({"|".join(map(re.escape, names))})\b', 'NAME', PATH.sub('PATH', text))


def command(*arguments: Any, status: int = 0) -> None:
    """Run `adaprompt` in this process, and raise its last words if it ends with another status."""
    with redirect_stderr(said := io.StringIO()):
        found = main(list(map(str, arguments)))
    if found != status:
        raise RuntimeError(last_line(said.getvalue()) or f'The exit status is {found}.')


def last_line(text: str) -> str:
    return text.strip().rpartition('\n')[2]
