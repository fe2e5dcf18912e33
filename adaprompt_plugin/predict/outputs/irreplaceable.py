"""Files that no run could write again, and that an output must therefore never replace."""

import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow.parquet

from ...images.catalog import Catalog
from ...images.finding import is_image_name
from ...methods.core.state import taught_in
from ...utils.errors import UserError
from ...utils.files import PathLike, file_digest
from ...utils.image_names import is_video
from ..inputs.label_tables import HEADINGS, has_columns

WRITTEN = 'written by a run'
WEIGHTS = 'weights or other data that no run of ours has saved'
END_BYTES = 2**22  # An export's metadata lies within so many bytes of its start or its end.


def refuse_replacing(outputs: Mapping[str, Any], saves_state: str = '--save-state') -> None:
    """`outputs` are paths by their roles. Saving state has its own check of taught labels."""
    for role, path in outputs.items():
        if path and Path(path).is_file() and (work := _work_in(Path(path), role == saves_state)):
            raise UserError(
                f'{role} would overwrite {path}, which holds {work}. Choose another name.'
            )


def note_as_ours(path: PathLike, uses_cache: bool) -> None:
    """Remember these predictions, so that a later run can tell if the user has edited them."""
    catalog, path = Catalog(cached=True), os.path.realpath(path)
    if uses_cache or catalog.noted(path, WRITTEN):  # An older note would make them look edited.
        catalog.note(path, WRITTEN, file_digest(path))
        catalog.save()


def _work_in(path: Path, saves_state: bool) -> str | None:
    path = path.resolve()
    if is_image_name(path.name):
        return 'a picture'
    if is_video(path.name):
        return 'a video'
    if path.suffix.lower() == '.tar' and not zipfile.is_zipfile(path):  # State may be a .pth.tar.
        return 'an archive' if path.stat().st_size else None
    if path.suffix.lower() == '.parquet':
        return _work_in_parquet(path)
    if path.suffix == '.py':
        return 'a program or a config'
    if path.suffix in ('.safetensors', '.onnx'):
        return None if b'adaprompt classifier' in (ends := _ends(path)) or not ends else WEIGHTS
    if path.suffix in ('.html', '.htm'):
        ours = b'<title>Review the labels</title>' in (ends := _ends(path))
        return None if ours or b'<' not in ends else 'another page'
    if zipfile.is_zipfile(path):
        with suppress(UserError):
            return 'taught labels' if taught_in(path) and not saves_state else None
        return WEIGHTS
    return _labels_in(path)


def _labels_in(path: Path) -> str | None:
    written = Catalog(cached=True).noted(str(path), WRITTEN)
    if file_digest(path) in written or not has_columns(path, HEADINGS):
        return None
    if not has_columns(path, dict(confidence=[])):
        return 'labels'
    return 'predictions that have been edited' if written else None


def _work_in_parquet(path: Path) -> str | None:
    if not path.stat().st_size:
        return None
    with suppress(OSError, pyarrow.ArrowException), path.open('rb') as file:
        if b'adaprompt' in (pyarrow.parquet.read_schema(file).metadata or {}):
            written = Catalog(cached=True).noted(str(path), WRITTEN)
            is_edited = written and file_digest(path) not in written
            return 'predictions that have been edited' if is_edited else None
    return 'a table that no run of ours has written'


def _ends(path: Path) -> bytes:
    with path.open('rb') as file:
        start = file.read(END_BYTES)
        file.seek(max(len(start), path.stat().st_size - END_BYTES))
        return start + file.read()
