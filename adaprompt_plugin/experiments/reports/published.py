"""The paper's own figures, for runs that had its weights and all of its data."""

import re
from functools import cache
from pathlib import Path

import pandas as pd

from ...datasets.corruptions import BENCHMARK
from ...evaluation.record import Record
from .results import Entry, domain_names
from .titles import backbone_title

FORMS = r' \((released code|as written)\)$'  # AdaPrompt's forms stand beside the same figures.


@cache
def _paper_results() -> dict[tuple[str | float, ...], float]:
    table = pd.read_csv(Path(__file__).with_name('published.csv'), comment='#')
    table = table.fillna({'severity': 0}).set_index(['method', 'backbone', 'dataset', 'severity'])
    return table.stack().dropna().to_dict()


def published(entry: Entry, column: str = 'mean') -> float | None:
    """`column` is a corruption, 'mean' or 'seconds'. The method goes by its name in the paper."""
    if not entry.records or entry.conflict or not all(map(_as_in_the_paper, entry.records)):
        return None
    settings = entry.records[0]['settings']
    dataset, ran = settings['dataset'], set(domain_names([entry]))
    if 'corruptions' in dataset and column not in BENCHMARK and ran != set(BENCHMARK):
        return None
    method, backbone = re.sub(FORMS, '', entry.method), settings['backbone']['name']
    row = method, backbone_title(backbone), dataset['type'], dataset.get('severity', 0)
    return _paper_results().get((*row, column))


def _as_in_the_paper(record: Record) -> bool:
    settings = record['settings']
    return (
        record['published_data']
        and settings['backbone']['pretrained'] == 'openai'
        and settings['protocol']['name'] == 'reset'
        and settings['protocol']['limit'] is None
        and not settings['checkpoint']
        and not settings.get('fast')
        and not settings['method'].get('prompts', {}).get('source')
    )
