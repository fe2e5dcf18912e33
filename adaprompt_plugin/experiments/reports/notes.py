"""What a reader must know about the runs behind a table or figure."""

from collections.abc import Iterable, Sequence

from ...backbones.loading.weights import Weights
from ...evaluation.metrics import at_chance
from ...evaluation.record import Record
from ...utils.errors import abridge
from . import choice
from .results import FEWER_IMAGES, Entry, domain_names
from .titles import data_title, weights_title


def notes(entries: Sequence[Entry], timed: bool) -> list[str]:
    records = [record for entry in entries for record in entry.records]
    lines = [_describe_setup(entries, records)] if records else []
    lines += choice.notes(entries)
    if fewer := [entry for entry in entries if entry.has_fewer_images]:
        counts = _listed(f'{entry.title} on {entry.images_per_domain:,}' for entry in fewer)
        lines.append(f'{FEWER_IMAGES} Ran on fewer images of each domain: {counts}.')
    unlike = [entry for entry in entries if entry.conflict]
    lines += [f'Not averaged: runs of {e.title} differ in {e.conflict}.' for e in unlike]
    streams = [stream for entry in entries for run in entry.runs for stream in run]
    if missing := streams.count(None):
        lines.append(f'{missing:,} of {len(streams):,} streams are missing.')
    backbones = [record['settings']['backbone'] for record in records]
    if any(Weights(backbone['name'], backbone['pretrained']).random for backbone in backbones):
        lines.append('THE WEIGHTS WERE RANDOM, so accuracy means nothing here.')
    elif records and all(map(_at_chance, records)):
        lines.append('Accuracy is at chance: check the labels, class names and weights.')
    if timed and records:
        lines.append(f'Hardware: {_listed(record["hardware"] for record in records)}.')
        lines += _describe_timing(entries)
    return list(dict.fromkeys(lines))


def _describe_timing(entries: Sequence[Entry]) -> list[str]:
    untimed = [entry.title for entry in entries if not entry.is_timed]
    timed = [(e, record) for e in entries if e.is_timed for record in e.records]
    charged = [e.title for e, record in timed if e.timing.is_charged(record)]
    spared = [e.title for e, r in timed if r['stored_images'] and not e.timing.is_charged(r)]
    remarks = {
        'These methods share cached features, and each is charged the time that reading and '
        'encoding took once': charged,
        'The feature cache spared these methods the encoding': spared,
        'The feature cache spared these methods the encoding, so they are timed only with '
        'store_features=False': untimed,
    }
    return [f'{remark}: {_listed(titles)}.' for remark, titles in remarks.items() if titles]


def _describe_setup(entries: Sequence[Entry], records: Sequence[Record]) -> str:
    settings = [record['settings'] for record in records]
    whole = [entry for entry in entries if entry.records and not entry.has_fewer_images]
    facts = {
        'Backbone': (weights_title(s['backbone']) for s in settings),
        'Precision': (s['precision'] for s in settings),
        'Data': map(data_title, records),
        'Severity': (
            '1 to 5' if s['protocol']['gradual'] else s['dataset'].get('severity') for s in settings
        ),
        'Domains': (len(domain_names([entry])) for entry in entries),
        'Images of each': (f'{entry.images_per_domain:,}' for entry in whole),
        'Seeds': map(str, sorted(s['seed'] for s in settings)),
    }
    texts = {name: _listed(values) for name, values in facts.items()}
    return ' '.join(f'{name}: {values}.' for name, values in texts.items() if values)


def _listed(values: Iterable[object]) -> str:
    return abridge(dict.fromkeys(str(value) for value in values if value), 10)


def _at_chance(record: Record) -> bool:
    classes = len(record['settings']['classes'])
    return at_chance(record['accuracy_before'], record['images'], classes)
