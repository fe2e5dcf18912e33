"""What a reader must know about the runs behind a table or figure."""

from collections.abc import Iterable, Sequence

from ..backbones.weights import Weights
from ..errors import abridge
from ..evaluation.metrics import at_chance
from ..evaluation.record import Record
from .cells import Cell, Section
from .labels import backbone_title, dataset_title

FEWER = '†'


def notes(section: Section, cells: Sequence[Cell], timed: bool = False) -> list[str]:
    records = [record for cell in cells for record in cell.records]
    lines = [_setup(section, cells, records)] if records else []
    fewer = [cell for cell in cells if section.has_fewer_images(cell)]
    if fewer:
        counts = _each(f'{cell.method} on {cell.images_per_domain:,}' for cell in fewer)
        lines.append(f'{FEWER} Ran on fewer images of each domain: {counts}.')
    for cell in cells:
        if cell.conflict:
            lines.append(f'Not averaged: runs of {cell.method} differ in {cell.conflict}.')
    streams = [stream for cell in cells for run in cell.runs for stream in run.streams]
    if missing := streams.count(None):
        lines.append(f'{missing:,} of {len(streams):,} streams are missing.')
    if any(map(_random_weights, records)):
        lines.append('THE WEIGHTS WERE RANDOM, so accuracy means nothing here.')
    elif records and all(map(_at_chance, records)):
        lines.append('Accuracy is at chance: check the labels, class names and weights.')
    if timed and records:
        lines.append(f'Hardware: {_each(record["hardware"] for record in records)}.')
        stored = [c.method for c in cells if any(record['stored_images'] for record in c.records)]
        if stored:
            lines.append(f'Stored features spared these from encoding: {_each(stored)}.')
    return list(dict.fromkeys(lines))


def _setup(section: Section, cells: Sequence[Cell], records: Sequence[Record]) -> str:
    settings = [record['settings'] for record in records]
    whole = [cell for cell in cells if cell.records and not section.has_fewer_images(cell)]
    facts = {
        'Backbone': (backbone_title(s['backbone']['name']) for s in settings),
        'Precision': (s['precision'] for s in settings),
        'Data': (dataset_title(s['dataset']['type']) for s in settings),
        'Severity': (
            '1 to 5' if s['protocol']['gradual'] else s['dataset'].get('severity') for s in settings
        ),
        'Domains': (len(cell.domains) for cell in cells),
        'Images of each': (f'{cell.images_per_domain:,}' for cell in whole),
        'Seeds': map(str, sorted(s['seed'] for s in settings)),
    }
    told = {name: _each(values) for name, values in facts.items()}
    return ' '.join(f'{name}: {values}.' for name, values in told.items() if values)


def _each(values: Iterable[object]) -> str:
    return abridge(dict.fromkeys(str(value) for value in values if value), 10)


def _random_weights(record: Record) -> bool:
    backbone = record['settings']['backbone']
    return Weights(backbone['name'], backbone['pretrained']).random


def _at_chance(record: Record) -> bool:
    classes = len(record['settings']['classes'])
    return at_chance(record['accuracy_before'], record['images'], classes)
