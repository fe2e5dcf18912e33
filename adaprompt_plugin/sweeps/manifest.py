"""`sweep.json`: which units make up each table, so that a folder can report on itself."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..errors import UserError
from ..files import check_format, write_json
from .units import Unit

FILE_NAME, FORMAT = 'sweep.json', 1
UNITS_FOLDER = 'units'

Parts = dict[str, dict[str, Any]]  # Each has title, show, cells, and the labels of its units.


def read_manifest(folder: Path) -> Parts:
    path = folder / FILE_NAME
    if not path.is_file():
        raise UserError(f"{folder} has no {FILE_NAME}. Give a sweep's work directory.")
    try:
        manifest = json.loads(path.read_bytes())
        check_format(path, manifest['format'], FORMAT)
        return manifest['parts']
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise UserError(f'{path} is damaged. Remove it, and run the sweep again.') from error


def update_manifest(folder: Path, parts: Mapping[str, Any], names: Collection[str]) -> None:
    """Parts that were run on their own before stay, while the experiment still `names` them."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / '.lock'):
        merged = {**(read_manifest(folder) if (folder / FILE_NAME).exists() else {}), **parts}
        kept = {name: merged[name] for name in names if name in merged}
        write_json(folder / FILE_NAME, dict(format=FORMAT, parts=kept))


def units_in(folder: Path) -> list[Unit]:
    parts = read_manifest(folder).values()
    labels = {key: label for part in parts for key, label in part['units'].items()}
    return [Unit(folder / UNITS_FOLDER / key, label) for key, label in labels.items()]
