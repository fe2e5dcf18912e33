"""Files that no run could write again, and that an output must therefore never replace."""

import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..datasets.images import is_image_name
from ..errors import UserError
from ..methods.state import taught_in
from .label_tables import holds_reviewed_labels


def refuse_replacing(outputs: Mapping[str, Any]) -> None:
    """`outputs` are paths by their flags."""
    for flag, path in outputs.items():
        if path and Path(path).is_file() and (work := _work_in(Path(path), flag)):
            raise UserError(f'{flag} would overwrite {path}, which holds {work}. Choose another.')


def _work_in(path: Path, flag: str) -> str | None:
    if is_image_name(path.resolve().name):
        return 'a picture'
    if path.resolve().suffix == '.py':
        return 'a program or a config'
    if zipfile.is_zipfile(path):
        with suppress(UserError):
            # Saving state has its own check, which lets the labels that it keeps pass.
            return 'taught labels' if taught_in(path) and flag != '--save-state' else None
        return 'weights or other data that no run of ours has saved'
    return 'labels from a review' if holds_reviewed_labels(path) else None
