"""The annotations in Label Studio's JSON, JSON-MIN, CSV and TSV exports."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from ...images.storage.credentials import public_name
from ...utils.errors import UserError, abridge, first_line
from ...utils.files import PathLike
from ...utils.text_files import read_text
from .label_rows import LabelRow

LOCAL_FILES = '/data/local-files/?d='
COPIES = '.images'  # The suffix of the folder of viewable copies.
CONTROLS = ('label', 'choice')  # The name of the choices in our interface, and in its templates.
SHA256 = '[0-9a-f]{64}'

Record = Mapping[str, Any]  # One annotation with its task's data, as JSON-MIN has it.


def read_export(path: PathLike) -> list[LabelRow] | None:
    """A row for each annotated image, or None if the file is no export of Label Studio."""
    text = read_text(path)
    is_json = re.match(r'\s*\[\s*\{', text)
    records = _json_records(path, text) if is_json else _table_records(path, text)
    if records is None:
        return None
    control = next((name for name in CONTROLS if any(name in record for record in records)), '')
    rows: dict[tuple[str, str], LabelRow] = {}
    for number, record in enumerate(records, start=1):
        place = f'{path}, task {record.get("id") or number}'
        if label := _label(place, record.get(control)):
            image, fingerprint = _image(place, record)
            first = rows.setdefault(
                (image, fingerprint), LabelRow(place, image, label, fingerprint)
            )
            if first.label != label:
                raise UserError(
                    f'{place}: the annotations of {image} disagree, {first.label!r} against '
                    f'{label!r}. Correct or delete one in Label Studio, and export again.'
                )
    if not rows:
        raise UserError(
            f'{path} has no annotation with a choice named "label", and predictions do not count. '
            'Submit labels in Label Studio, and give its export.'
        )
    return list(rows.values())


def _json_records(path: PathLike, text: str) -> list[Record] | None:
    try:
        items = json.loads(text)
        if not any(isinstance(item, dict) and _is_task(item) for item in items):
            return None
        return [record for item in items for record in _flattened(item)]
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f'{path} is damaged ({first_line(error)}). Export it again.') from error


def _is_task(item: Record) -> bool:
    if isinstance(item.get('data'), dict):
        return 'annotations' in item or 'predictions' in item or _is_task(item['data'])
    return {'annotation_id', 'annotator'} <= item.keys() or LOCAL_FILES in str(item.get('image'))


def _flattened(item: Record) -> Iterator[Record]:
    if not isinstance(item.get('data'), dict):
        yield item
        return
    data = {key: value for key, value in item['data'].items() if key not in CONTROLS}
    for annotation in item.get('annotations') or ():
        if not annotation.get('was_cancelled'):
            results = (r for r in annotation.get('result') or () if r.get('type') == 'choices')
            yield data | {r['from_name']: r['value'] for r in results} | dict(id=item.get('id'))


def _table_records(path: PathLike, text: str) -> list[Record] | None:
    for separator in ',\t;':  # A spreadsheet may have saved the export with semicolons.
        reader = csv.DictReader(io.StringIO(text), delimiter=separator, strict=True)
        try:
            first = next(reader, None)
        except csv.Error:
            continue
        if first and _is_task(first):
            try:
                return [first, *reader]
            except csv.Error as error:
                raise UserError(f'{path} is damaged ({error}). Export it again.') from error
    return None


def _label(place: str, value: Any) -> str:
    if isinstance(value, str) and value.startswith('{"choices"'):  # Several, in a table's cell.
        with suppress(ValueError):
            value = json.loads(value)
    choices = value.get('choices', []) if isinstance(value, dict) else value
    if not isinstance(choices, list):
        return '' if choices is None else str(choices)
    if len(choices) > 1:
        raise UserError(
            f'{place} has several labels: {abridge(map(repr, choices))}. '
            'Keep one in Label Studio, and export again.'
        )
    return str(choices[0]) if choices else ''


def _image(place: str, record: Record) -> tuple[str, str]:
    """The file's path, and its SHA-256 if the task has it."""
    if record.get('path') and re.fullmatch(SHA256, str(record.get('sha256'))):
        return record['path'], record['sha256']
    if not isinstance(address := record.get('image'), str) or not address:
        raise UserError(f'{place} has no "image". Export the tasks that --label-studio wrote.')
    if LOCAL_FILES in address:
        query = parse_qs(urlsplit(address).query, errors='backslashreplace', keep_blank_values=True)
        path = Path(query['d'][0].lstrip('/'))
        # Our addresses start at the root. With another document root, only the path's end is known.
        path = '/' / path if Path('/', *path.parts[:2]).exists() else path
        # Syncing the folder of copies as a storage makes tasks of them.
        is_copy = path.parent.name.endswith(COPIES) and re.fullmatch(SHA256, path.stem)
        return str(path), path.stem if is_copy else ''
    if upload := re.search(r'/data/upload/\d+/(?:[0-9a-f]{8}-)?(.+)', address):
        return unquote(upload[1]), ''
    return public_name(address, remember=False), ''
