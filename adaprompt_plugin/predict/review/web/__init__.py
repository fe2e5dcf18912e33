"""The HTML, style and scripts of the review's two pages: the one-file page and the live one."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup
from more_itertools import map_reduce

from ...inputs.label_rows import CANNOT_TELL_LABEL, NONE_OF_THESE_LABEL

SHARED = ('dom', 'folder', 'view', 'groups', 'sheet', 'answers', 'choices', 'chooser', 'viewer')
OWN = dict(
    file=('storage', 'file'), live=('server', 'tabs', 'hunts', 'live', 'progress', 'results')
)


def script(page: str) -> str:
    """The page's scripts as one, in which they share their top-level names."""
    parts = (_read(f'{name}.js') for name in (*SHARED, *OWN[page], 'main'))
    return '\n'.join(["'use strict';", *parts])


def render(
    page: str, paths: Sequence[str], fingerprints: Sequence[str], data: Any, **values: Any
) -> Iterator[str]:
    """The parts of a page's HTML. Its scripts get `data`, with the images' paths and copies."""
    by_picture = map_reduce(range(len(paths)), fingerprints.__getitem__).values()
    copies = [images for images in by_picture if len(images) > 1]
    data = dict(data, paths=list(map(as_text, paths)), copies=copies)
    data |= dict(none=NONE_OF_THESE_LABEL, cannotTell=CANNOT_TELL_LABEL)
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__name__, '.'), autoescape=True)
    return templates.get_template(f'{page}.html').generate(
        data=data, style=Markup(_read('page.css')), script=Markup(script(page)), **values
    )


def as_text(path: str) -> str:
    """A file's name need not be valid Unicode."""
    return path.encode('utf-8', 'backslashreplace').decode()


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text('utf-8')
