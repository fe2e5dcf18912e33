"""The paper's own figures, for runs that had its weights and all of its data."""

from functools import cache
from pathlib import Path

import pandas as pd

from ..datasets.corruptions import BENCHMARK
from ..evaluation.record import Record
from .cells import Cell
from .labels import backbone_title

RELEASED = ' (released code)'  # Both forms of AdaPrompt stand beside the same figures.


@cache
def _figures() -> pd.DataFrame:
    table = pd.read_csv(Path(__file__).with_name('published.csv'), comment='#')
    return table.fillna({'severity': 0}).set_index(['method', 'backbone', 'dataset', 'severity'])


def published(cell: Cell, column: str = 'mean') -> float | None:
    """`column` is a corruption, 'mean' or 'seconds'. The method goes by its name in the paper."""
    if not cell.records or cell.conflict or not all(map(_as_in_the_paper, cell.records)):
        return None
    settings = cell.records[0]['settings']
    dataset = settings['dataset']
    if 'corruptions' in dataset and column not in BENCHMARK and set(cell.domains) != set(BENCHMARK):
        return None
    method, backbone = cell.method.removesuffix(RELEASED), settings['backbone']['name']
    row = method, backbone_title(backbone), dataset['type'], dataset.get('severity', 0)
    figure = _figures()[column].get(row) if column in _figures() else None
    return None if figure is None or pd.isna(figure) else float(figure)


def _as_in_the_paper(record: Record) -> bool:
    settings = record['settings']
    return (
        record['published_data']
        and settings['backbone']['pretrained'] == 'openai'
        and settings['protocol']['name'] == 'reset'
        and settings['protocol']['limit'] is None
        and not settings['checkpoint']
    )
