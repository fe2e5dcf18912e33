"""The results in a folder: sweeps, laid out as planned, and loose runs by their settings."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import UserError, abridge
from ..evaluation.record import FILE_NAME, Record, read_record
from ..files import digest
from ..log import warn
from ..settings import Settings, comparable
from ..sweeps import manifest
from .cells import Cell, Run, Section
from .labels import backbone_title, dataset_title

LOOSE_VIEWS = ['summary', 'domains', 'calibration', 'cost', 'running', 'reliability']
METHOD_KEYS = ('method.', 'batch_size', 'checkpoint')


def collect(folder: Path) -> list[Section]:
    sweeps = sorted(path.parent for path in folder.rglob(manifest.FILE_NAME))
    planned = {sweep / manifest.UNITS_FOLDER for sweep in sweeps}
    loose = [path for path in folder.rglob(FILE_NAME) if path.parent.parent not in planned]
    sections = [section for sweep in sweeps for section in _planned(sweep, folder)]
    loose.sort(key=lambda path: path.stat().st_mtime)
    if records := list(filter(None, map(_read, loose))):
        sections.append(_loose(records))
    if not sections:
        raise UserError(f'There is no {FILE_NAME} under {folder}. Give a work directory.')
    return sections


def _read(path: Path) -> Record | None:
    try:
        return read_record(path) if path.exists() else None
    except UserError as error:
        warn(f'Left out of the report: {error}')
        return None


def _planned(sweep: Path, root: Path) -> Iterator[Section]:
    read = cache(lambda key: _read(sweep / manifest.UNITS_FOLDER / key / FILE_NAME))

    def cell(method: str, condition: str, runs: Sequence[Sequence[str]], baseline: Any) -> Cell:
        found = [Run([read(key) for key in keys]) for keys in runs]
        return Cell(method, condition, found, baseline and cell('', condition, baseline, None))

    for name, part in manifest.read_manifest(sweep).items():
        place = sweep.relative_to(root).parts
        title = ': '.join([*place, part['title']])
        yield Section(
            '-'.join([*place, name]), title, part['show'], [cell(**c) for c in part['cells']]
        )


def _loose(records: list[Record]) -> Section:
    """Runs are averaged only if nothing but the seed differs. Of repeats, the latest counts."""
    methods = _name_apart(records, lambda key: key.startswith(METHOD_KEYS), _method_title)
    conditions = _name_apart(records, lambda key: not key.startswith(METHOD_KEYS), _data_title)
    seeds: dict[tuple[str, str], dict[int, Record]] = {}
    for method, condition, record in zip(methods, conditions, records, strict=True):
        seeds.setdefault((method, condition), {})[record['settings']['seed']] = record
    cells = []
    for (method, condition), found in seeds.items():
        # A seed that other methods have under this condition is missing here.
        expected = sorted({seed for key in seeds if key[1] == condition for seed in seeds[key]})
        cells.append(Cell(method, condition, [Run([found.get(seed)]) for seed in expected]))
    cells.sort(key=lambda cell: (cell.condition, cell.method != 'ZeroShot', cell.method))
    return Section('runs', 'Single runs', LOOSE_VIEWS, cells)


def _name_apart(
    records: list[Record], concerns: Callable[[str], bool], title: Callable[[Settings], str]
) -> list[str]:
    """Each record's title, with as many settings added as it takes to tell unlike ones apart."""
    flats = [
        {k: v for k, v in comparable(record['settings']).items() if concerns(k) and k != 'seed'}
        for record in records
    ]
    names = [title(record['settings']) for record in records]
    keys = dict.fromkeys(key for flat in flats for key in flat)
    for key in sorted(keys, key=lambda key: key.startswith(('data.', 'classes', 'backbone.'))):
        values: dict[str, set[str]] = {}
        for name, flat in zip(names, flats, strict=True):
            values.setdefault(name, set()).add(digest(flat.get(key)))
        names = [
            f'{name}, {_setting(key, flat.get(key))}' if len(values[name]) > 1 else name
            for name, flat in zip(names, flats, strict=True)
        ]
    return names


def _setting(key: str, value: Any) -> str:
    text = abridge(map(str, value), 3) if isinstance(value, list) else str(value)
    shortened = len(text) > 60 or (isinstance(value, list) and len(value) > 3)
    text = f'{text[:40]}… ({digest(value)[:6]})' if shortened else text
    return f'{key.removeprefix("method.")}={text}'


def _method_title(settings: Settings) -> str:
    return settings['method']['type']


def _data_title(settings: Settings) -> str:
    dataset = settings['dataset']
    severity = f', severity {dataset["severity"]}' if 'severity' in dataset else ''
    protocol, backbone = settings['protocol']['name'], backbone_title(settings['backbone']['name'])
    return f'{dataset_title(dataset["type"])}{severity}, {protocol}, {backbone}'
