"""The end of a run: its files, its table, and what the user should be warned of."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..evaluation.metrics import at_chance
from ..evaluation.record import (
    AVERAGED,
    FILE_NAME,
    PREDICTIONS,
    PREDICTIONS_FORMAT,
    Columns,
    Record,
    read_record,
)
from ..methods import Method
from ..methods.core.state import read_state
from ..utils.errors import abridge
from ..utils.files import write_bytes, write_checked_json
from ..utils.log import warn

PREDICTION_COLUMNS = ('domain', 'row', 'label', 'before', 'predicted', 'confidence')


def write_results(
    work_dir: Path, record: Record, columns: Columns, names: Sequence[str], model: Method
) -> None:
    arrays: dict[str, Any] = {name: columns[name] for name in PREDICTION_COLUMNS}
    archive = io.BytesIO()
    np.savez_compressed(archive, format=PREDICTIONS_FORMAT, domains=names, **arrays)
    write_bytes(work_dir / PREDICTIONS, archive.getvalue())
    model.provenance.settings = record['settings']['method']
    model.save_state(work_dir / 'adapted.pth')
    write_checked_json(work_dir / FILE_NAME, record)  # Last, since it marks the run as done.


def has_results(work_dir: Path) -> bool:
    """Whether all three result files exist and are undamaged."""
    try:
        read_record(work_dir / FILE_NAME), read_state(work_dir / 'adapted.pth')
        with zipfile.ZipFile(work_dir / PREDICTIONS) as archive:
            return archive.testzip() is None
    except Exception:  # What zipfile raises depends on where the damage lies.
        return False


def warn_of_doubts(record: Record, columns: Columns, names: Sequence[str], model: Method) -> None:
    idle = [name for name, scores in record['domains'].items() if not scores['updates']]
    if idle and (advice := model.idle_advice()):
        warn(f'On {abridge(idle)}, {advice}')
    harmed = {
        name: advice
        for index, name in enumerate(names)
        if name in record['domains'].keys() - idle
        if (advice := model.harm_advice(columns['before'][columns['domain'] == index]))
    }
    if harmed:
        warn(f'On {abridge(harmed)}, {next(iter(harmed.values()))}')
    if model.backbone.random_weights:
        warn('THESE FIGURES COME FROM RANDOM WEIGHTS, and mean nothing. Set --pretrained.')
    elif at_chance(record['accuracy_before'], record['images'], len(model.classes)):
        warn('Accuracy is at chance. Check that the labels, class names and weights go together.')


def scalars(record: Record) -> dict[str, float]:
    values = {
        key: record[key] for key in (*AVERAGED, 'worst_domain_accuracy', 'auroc') if key in record
    }
    return values | {f'{name}/accuracy': d['accuracy'] for name, d in record['domains'].items()}
