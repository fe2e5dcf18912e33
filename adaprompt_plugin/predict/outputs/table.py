"""Predictions as CSV or JSON Lines, in the order of the input."""

import codecs
import csv
import json
import os
from itertools import chain, count
from pathlib import Path
from typing import Any

from ...utils.errors import UserError
from ...utils.files import PathLike, replacing, require_writable, spreadsheet_text
from ..predictions import Predictions
from .irreplaceable import note_as_ours

FORMAT = 1
DIGITS = 6


def check_output(path: PathLike, size: int) -> None:
    if Path(path).suffix.lower() not in WRITERS:
        raise UserError(f'Give --out a file that ends in {" or ".join(WRITERS)}, not {path}.')
    require_writable(path, size)


def write_predictions(path: PathLike, predictions: Predictions) -> None:
    with replacing(path) as file:
        # A file's name need not be valid Unicode.
        text = codecs.getwriter('utf-8')(file, 'backslashreplace')
        WRITERS[Path(path).suffix.lower()](text, predictions)
    note_as_ours(path, predictions.catalog.cached)


def write_unfinished(path: PathLike, predictions: Predictions) -> Path:
    """Write to `path` if nothing is there, and else beside it. Returns where."""
    path = Path(path)
    beside = (path.with_stem(f'{path.stem}.partial{number}') for number in count(1))
    free = next(place for place in chain([path], beside) if not os.path.lexists(place))
    write_predictions(free, predictions)
    return free


def _write_csv(text: codecs.StreamWriter, predictions: Predictions) -> None:
    writer = csv.writer(text)
    ranks = ['', *(f'_{rank}' for rank in range(2, predictions.top_k + 1))]
    ranked = (name + rank for rank in ranks for name in ('label', 'confidence'))
    writer.writerow(['path', *ranked, *predictions.extras(0)])
    for row in predictions.rows():
        cells = [spreadsheet_text(predictions.paths[row])]
        for name, confidence in (ranking := _named_ranking(predictions, row)):
            cells += [spreadsheet_text(name or ''), f'{confidence:.{DIGITS}f}']
        cells += ['', ''] * (predictions.top_k - len(ranking))
        extras = predictions.extras(row).values()
        cells += [spreadsheet_text(e) if isinstance(e, str) else json.dumps(e) for e in extras]
        writer.writerow(cells)


def _write_json_lines(text: codecs.StreamWriter, predictions: Predictions) -> None:
    for row in predictions.rows():
        top = [
            dict(label=name, confidence=round(confidence, DIGITS))
            for name, confidence in _named_ranking(predictions, row)
        ]
        entry: dict[str, Any] = dict(format=FORMAT, path=predictions.paths[row], **top[0])
        if predictions.top_k > 1:
            entry['top'] = top
        text.write(json.dumps(entry | predictions.extras(row), ensure_ascii=False) + '\n')


def _named_ranking(predictions: Predictions, row: int) -> list[tuple[str | None, float]]:
    """An image that the user called none of the classes has the label None."""
    ranking = predictions.ranking(row)
    return [(predictions.classes[label], chance) for label, chance in ranking] or [(None, 1.0)]


WRITERS = {'.csv': _write_csv, '.jsonl': _write_json_lines}
