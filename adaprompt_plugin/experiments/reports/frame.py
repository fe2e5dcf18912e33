"""The results in a folder as one tidy data frame."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from ...config.defaults import flatten
from ...evaluation.record import AVERAGED
from ...utils.files import PathLike
from .collect import collect
from .results import Entry

SCORES = (*AVERAGED, 'images', 'updates', 'seconds')
COLUMNS = (
    *('part', 'method', 'condition', 'seed', 'domain', *SCORES, 'baseline_accuracy'),
    *('dataset', 'severity', 'protocol', 'backbone', 'hardware', 'peak_memory', 'folder'),
    'stored_images',
)


def load_results(folder: PathLike) -> pd.DataFrame:
    """A row for each part, method, condition, seed and domain that has a result.

    `folder` is a sweep's work directory, finished or not, or any folder with results below it.
    """
    rows = [
        dict(row, part=section.name)
        for section in collect(Path(folder))
        for entry in section.entries
        for row in _rows(entry)
    ]
    options = dict.fromkeys(key for row in rows for key in row if key not in COLUMNS)
    return pd.DataFrame(rows, columns=[*COLUMNS, *options])


def _rows(entry: Entry) -> Iterator[dict[str, Any]]:
    for number, run in enumerate(entry.runs):
        baseline = entry.baseline.domains_by_seed[number] if entry.baseline else {}
        for record in filter(None, run):
            settings = record['settings']
            about = dict(
                method=entry.method,
                condition=entry.condition,
                seed=settings['seed'],
                dataset=settings['dataset']['type'],
                severity=settings['dataset'].get('severity'),
                protocol=settings['protocol']['name'],
                backbone=settings['backbone']['name'],
                **{
                    key: record[key]
                    for key in ('hardware', 'peak_memory', 'folder', 'stored_images')
                },
                **flatten(settings['method'], 'model.'),
            )
            for domain, scores in record['domains'].items():
                theirs = baseline[domain]['accuracy'] if domain in baseline else float('nan')
                own = {key: scores[key] for key in (*SCORES, 'auroc') if key in scores}
                yield dict(about, **own, domain=domain, baseline_accuracy=theirs)
