"""`results.json`: the scores of a run, and all that is needed to repeat it."""

import platform
from collections.abc import Mapping, Sequence
from importlib import metadata
from operator import itemgetter
from typing import Any

import numpy as np

from ..datasets.base import UNKNOWN
from ..utils.errors import UserError
from ..utils.files import PathLike, read_checked_json
from ..version import __version__
from . import metrics

FORMAT = 1
FILE_NAME = 'results.json'
PREDICTIONS, PREDICTIONS_FORMAT = 'predictions.npz', 1
METRIC = 'top-1 accuracy of the online predictions, in percent; the mean over domains'
AVERAGED = ('accuracy', 'accuracy_before', 'mean_class_accuracy', 'calibration_error')
RECORD_KEYS = (*AVERAGED, 'images', 'hardware', 'peak_memory', 'stored_images', 'published_data')
SETTINGS_KEYS = (
    'method',
    'backbone',
    'dataset',
    'protocol',
    'seed',
    'precision',
    'classes',
    'data',
)
# How many images a buffer took in and held at each check, and how many had the right pseudo-label.
PURITY_COUNTS = ('taken', 'taken_right', 'held', 'held_right')
PACKAGES = ('torch', 'torchvision', 'open_clip_torch', 'timm', 'mmengine', 'mmpretrain', 'pillow')

Record = dict[str, Any]
Columns = Mapping[str, np.ndarray]  # Each has one value per image, in the order of the stream.


def score_domains(columns: Columns, names: Sequence[str]) -> dict[str, Record]:
    """In an open set, all scores but `auroc` are over the images of the known classes."""
    scores, known = {}, columns['label'] != UNKNOWN
    for index in np.unique(columns['domain']):
        name, own = names[index], columns['domain'] == index
        label, predicted = columns['label'][own & known], columns['predicted'][own & known]
        bins = metrics.reliability(columns['confidence'][own & known], predicted == label)
        scores[name] = dict(
            accuracy=metrics.accuracy(predicted, label),
            accuracy_before=metrics.accuracy(columns['before'][own & known], label),
            mean_class_accuracy=metrics.mean_class_accuracy(predicted, label),
            calibration_error=metrics.calibration_error(bins),
            images=int(own.sum()),
            updates=int(columns['updates'][own].sum()),
            seconds=float(columns['seconds'][own].sum()),
            reliability=bins.round(4).tolist(),
            running_accuracy=metrics.running_accuracy(predicted == label),
        )
        if not known[own].all():
            scores[name]['auroc'] = metrics.auroc(columns['confidence'][own], known[own])
        if 'held' in columns:
            counts = np.stack([columns[key][own] for key in PURITY_COUNTS], axis=1)
            scores[name]['purity'] = metrics.window_sums(counts)
    return scores


def summarise(domains: Mapping[str, Record]) -> Record:
    """Each domain counts the same, whatever its size."""
    worst = min(domains, key=lambda name: domains[name]['accuracy'])
    aurocs = [scores['auroc'] for scores in domains.values() if 'auroc' in scores]
    return dict(
        **(dict(auroc=float(np.mean(aurocs))) if aurocs else {}),
        **{key: float(np.mean([d[key] for d in domains.values()])) for key in AVERAGED},
        worst_domain=worst,
        worst_domain_accuracy=domains[worst]['accuracy'],
        **{key: sum(d[key] for d in domains.values()) for key in ('images', 'updates', 'seconds')},
    )


def make_record(domains: Mapping[str, Record], **context: Any) -> Record:
    installed = {name: found.version for name in PACKAGES for found in _distributions(name)}
    versions = dict(adaprompt=__version__, python=platform.python_version(), **installed)
    summary = summarise(domains)
    return dict(
        format=FORMAT, metric=METRIC, **summary, **context, versions=versions, domains=domains
    )


def _distributions(name: str) -> list[metadata.Distribution]:
    return list(metadata.distributions(name=name))  # This is empty if a fork is installed.


def read_record(path: PathLike) -> Record:
    try:
        record = read_checked_json(path, FORMAT)
        # In a record without a checksum, missing keys are the only sign of damage.
        summarise(record['domains']), itemgetter(*RECORD_KEYS)(record)
        itemgetter(*SETTINGS_KEYS)(record['settings'])
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f'{path} is damaged, or not a result of ours. Remove it, or repeat that run.'
        ) from error
    return record
