"""The results in a folder: sweeps, laid out as planned, and single runs by their settings."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from ...config.defaults import Settings, comparable
from ...config.description import with_defaults
from ...evaluation.record import FILE_NAME, Record, read_record
from ...utils.errors import UserError, abridge, require_choice
from ...utils.files import digest
from ...utils.log import warn
from ..sweep_folder import MANIFEST, UNITS_FOLDER, read_manifest
from .choice import values_title
from .exhibits import EXHIBITS
from .results import Entry, Grid, Section
from .titles import backbone_title, dataset_title

SHOWN_OF_SINGLE_RUNS = ['summary', 'domains', 'calibration', 'cost', 'running', 'reliability']
SHOWN_OF_SINGLE_RUNS += ['paper', 'diagnosis']
METHOD_KEYS = ('method.', 'batch_size', 'checkpoint')


def collect(folder: Path) -> list[Section]:
    sweeps = sorted(path.parent for path in folder.rglob(MANIFEST))
    planned = {sweep / UNITS_FOLDER for sweep in sweeps}
    single = [path for path in folder.rglob(FILE_NAME) if path.parent.parent not in planned]
    sections = [section for sweep in sweeps for section in _sweep_sections(sweep, folder)]
    single.sort(key=lambda path: path.stat().st_mtime)
    if records := list(filter(None, map(_read, single))):
        sections.append(_single_runs_section(records))
    if not sections:
        raise UserError(f'{folder} has no {FILE_NAME} that can be read. Give a work directory.')
    return sections


def _read(path: Path) -> Record | None:
    if not path.exists():
        return None
    try:
        record = read_record(path)
    except UserError as error:
        warn(f'Left out of the report: {error}')
        return None
    if record.get('config'):  # The options of a run that was built without a config are unknown.
        record['settings'] = with_defaults(record['settings'])
    return dict(record, folder=str(path.parent))


def _sweep_sections(sweep: Path, root: Path) -> Iterator[Section]:
    read = cache(lambda key: _read(sweep / UNITS_FOLDER / key / FILE_NAME))

    def entry(method: str, condition: str, runs: list[list[str]], baseline: Any = None) -> Entry:
        found = [list(map(read, keys)) for keys in runs]
        return Entry(method, condition, found, baseline and entry('', condition, baseline))

    def cell(grid: dict[str, Any] | None = None, **stored: Any) -> Entry:
        found = entry(**stored)
        if grid:
            tried = [entry(values_title(c['values']), '', c['runs']) for c in grid['candidates']]
            found.grid = Grid(grid['validation'], tried, grid['chosen'])
        return found

    place = sweep.relative_to(root).parts
    for name, part in read_manifest(sweep).items():
        for exhibit in part['show']:
            require_choice(f'table or figure in {sweep / MANIFEST}:', exhibit, EXHIBITS)
        title, entries = ': '.join([*place, part['title']]), [cell(**c) for c in part['cells']]
        show = [exhibit for exhibit in part['show'] if exhibit != 'grid']
        show += ['grid'] * any(found.grid for found in entries)  # A choice is always shown.
        yield Section('-'.join([*place, name]), title, show, entries)


def _single_runs_section(records: list[Record]) -> Section:
    """Runs are averaged only if nothing but the seed differs. The latest repeat counts."""
    methods = _tell_apart(records, lambda settings: settings['method']['type'], of_method=True)
    conditions = _tell_apart(records, _data_title, of_method=False)
    seeds: dict[tuple[str, str], dict[int, Record]] = {}
    for method, condition, record in zip(methods, conditions, records, strict=True):
        seeds.setdefault((method, condition), {})[record['settings']['seed']] = record
    entries = []
    for (method, condition), found in seeds.items():
        # A seed that other methods have under this condition counts as missing here.
        expected = sorted({seed for key in seeds if key[1] == condition for seed in seeds[key]})
        entries.append(Entry(method, condition, [[found.get(seed)] for seed in expected]))
    entries.sort(key=lambda entry: (entry.condition, entry.method != 'ZeroShot', entry.method))
    return Section('runs', 'Single runs', SHOWN_OF_SINGLE_RUNS, entries, named_by_type=True)


def _tell_apart(records: list[Record], title: Callable[..., str], of_method: bool) -> list[str]:
    """Extend each record's title by the settings that differ from those of its namesakes."""
    flats = [comparable(record['settings']) for record in records]
    names = [title(record['settings']) for record in records]
    keys = dict.fromkeys(key for flat in flats for key in flat if key != 'seed')
    relevant = [key for key in keys if key.startswith(METHOD_KEYS) == of_method]
    # Checksums and lists of classes make poor titles, so they are tried last.
    for key in sorted(relevant, key=lambda key: key.startswith(('data.', 'classes', 'backbone.'))):
        pairs = [(name, flat.get(key)) for name, flat in zip(names, flats, strict=True)]
        variants = Counter(name for name, _ in {(name, digest(value)) for name, value in pairs})
        names = [f'{n}, {_setting(key, value)}' if variants[n] > 1 else n for n, value in pairs]
    return names


def _setting(key: str, value: Any) -> str:
    text = abridge(map(str, value), 3) if isinstance(value, list) else str(value)
    shortened = len(text) > 60 or (isinstance(value, list) and len(value) > 3)
    text = f'{text[:40]}… ({digest(value)[:6]})' if shortened else text
    return f'{key.removeprefix("method.")}={text}'


def _data_title(settings: Settings) -> str:
    dataset = settings['dataset']
    severity = f', severity {dataset["severity"]}' if 'severity' in dataset else ''
    protocol, backbone = settings['protocol']['name'], backbone_title(settings['backbone']['name'])
    return f'{dataset_title(dataset["type"])}{severity}, {protocol}, {backbone}'
