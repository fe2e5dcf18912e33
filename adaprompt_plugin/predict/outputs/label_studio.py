"""Predictions as tasks that Label Studio imports, with the labelling interface that they fit."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from ...images.opening import is_plain_file
from ...utils.errors import UserError
from ...utils.files import PathLike, digest, require_writable, write_bytes, write_json
from ...utils.image_names import absolute
from ...utils.log import warn
from ...utils.privacy import Privacy
from ..inputs.label_studio_exports import COPIES, LOCAL_FILES, read_export
from ..predictions import Predictions
from .viewable import is_viewable, write_copy

__all__ = ['check_tasks', 'interface_path', 'read_export', 'write_tasks']

STAMP = '  <!-- Written by AdaPrompt, checksum {} -->\n'
WORD_JOINER = '\u2060'  # This character is invisible.


def interface_path(path: PathLike) -> Path:
    return Path(path).with_suffix('.interface.xml')


def check_tasks(path: PathLike, classes: Sequence[str] = ()) -> None:
    """We replace only tasks and an interface that nobody has put work into."""
    if Path(path).suffix.lower() != '.json':
        raise UserError(f'Give --label-studio a file that ends in .json, not {path}.')
    interface = interface_path(path)
    require_writable(path)
    require_writable(interface)
    if (text := _text(Path(path))) and not _are_our_tasks(text):
        raise UserError(
            f'{path} holds annotations, or something else that --label-studio did not write. '
            'Move it away, or choose another name.'
        )
    if (text := _text(interface)) and not _is_our_interface(text, classes):
        raise UserError(
            f'{interface} may have been edited, and --label-studio would overwrite it. '
            'Move it away, or choose another name.'
        )


def write_tasks(path: PathLike, predictions: Predictions, method: str) -> None:
    check_tasks(path, predictions.classes)  # An export may have been saved there during the run.
    # The folder is hidden, so that a later run does not take the copies for input.
    copies = Path(os.path.abspath(path)).with_name(f'.{Path(path).stem}{COPIES}')
    tasks, copied = [], 0
    for row in predictions.rows():
        shown = file = absolute(predictions.paths[row])
        fingerprint = predictions.fingerprints[row]
        if not (is_plain_file(file) and is_viewable(file)):
            with Privacy([file]).applied():
                shown = str(write_copy(predictions.picture(row), copies / fingerprint))
            copied += 1
        data = dict(
            image=LOCAL_FILES + quote(os.fsencode(shown).lstrip(b'/')),
            path=file.encode('utf-8', 'backslashreplace').decode(),
            sha256=fingerprint,
            source=predictions.source(row),
        )
        best = [
            _prediction(method, predictions.classes[label], confidence)
            for label, confidence in predictions.ranking(row)[:1]
        ]
        tasks.append(dict(data=data, predictions=best))
    interface = _interface(predictions.classes)
    stamped = interface.replace('\n', '\n' + STAMP.format(digest(interface)), 1)
    write_bytes(interface_path(path), stamped.encode())
    write_json(path, tasks)
    if copied:
        warn(
            f'Browsers cannot show {copied:,} of the images as they are. In Label Studio, '
            f'add {copies} as a local storage too: it holds their copies.'
        )


def _prediction(method: str, name: str, confidence: float) -> dict[str, Any]:
    result = dict(from_name='label', to_name='image', type='choices', value=dict(choices=[name]))
    return dict(model_version=method, score=round(confidence, 6), result=[result])


def _interface(classes: Sequence[str]) -> str:
    view = ElementTree.Element('View')
    ElementTree.SubElement(view, 'Image', name='image', value='$image')
    choices = ElementTree.SubElement(view, 'Choices', name='label', toName='image')
    for name in classes:
        # In a value, `$20` would be read as a variable. Annotations hold the alias, which is text.
        shown = name.replace('$', f'${WORD_JOINER}')
        alias = {} if shown == name else dict(alias=name)
        ElementTree.SubElement(choices, 'Choice', dict(value=shown, **alias))
    ElementTree.indent(view)
    return ElementTree.tostring(view, 'unicode') + '\n'


def _text(path: Path) -> str:
    try:
        return path.read_text('utf-8', 'replace') if path.exists() else ''
    except OSError as error:
        raise UserError(f'Cannot read {path}: {error.strerror}. Choose another name.') from error


def _are_our_tasks(text: str) -> bool:
    with suppress(ValueError, AttributeError, KeyError, TypeError):
        return isinstance(tasks := json.loads(text), list) and all(
            task.keys() == {'data', 'predictions'}
            and task['data'].keys() <= {'image', 'path', 'sha256', 'source'}
            and task['data']['image'].startswith(LOCAL_FILES)
            for task in tasks
        )
    return False


def _is_our_interface(text: str, classes: Sequence[str]) -> bool:
    if stamp := re.search(STAMP.format(r'(\w+)'), text):
        return digest(text.replace(stamp[0], '')) == stamp[1]
    return text == _interface(classes)
