"""Predictions as CSV, JSON Lines or Parquet, in the order of the input."""

import codecs
import csv
import json
import os
from itertools import chain, count
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import chunked

from ...utils.errors import UserError
from ...utils.files import PathLike, replacing, require_writable, spreadsheet_text
from ..predictions import Predictions
from .irreplaceable import note_as_ours

FORMAT = 1
DIGITS = 6
ROW_GROUP = 65_536
ESCAPED = 'backslashreplace'  # A file's name need not be valid Unicode.
ARROW_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


def check_output(path: PathLike, size: int) -> None:
    if Path(path).suffix.lower() not in WRITERS:
        raise UserError(f'Give --out a file that ends in .csv, .jsonl or .parquet, not {path}.')
    require_writable(path, size)


def write_predictions(path: PathLike, predictions: Predictions) -> None:
    with replacing(path) as file:
        WRITERS[Path(path).suffix.lower()](file, predictions)
    note_as_ours(path, predictions.catalog.cached)


def write_unfinished(path: PathLike, predictions: Predictions) -> Path:
    """Write to `path` if nothing is there, and else beside it. Returns where."""
    path = Path(path)
    beside = (path.with_stem(f'{path.stem}.partial{number}') for number in count(1))
    free = next(place for place in chain([path], beside) if not os.path.lexists(place))
    write_predictions(free, predictions)
    return free


def _write_csv(file: IO[bytes], predictions: Predictions) -> None:
    writer = csv.writer(_as_text(file))
    writer.writerow(['path', *_ranked_columns(predictions), *predictions.extras(0)])
    for row in predictions.rows():
        cells = [spreadsheet_text(predictions.paths[row])]
        for name, confidence in (ranking := _named_ranking(predictions, row)):
            cells += [spreadsheet_text(name or ''), f'{confidence:.{DIGITS}f}']
        cells += ['', ''] * (predictions.top_k - len(ranking))
        writer.writerow([*cells, *map(_cell, predictions.extras(row).values())])


def _cell(value: object) -> str:
    if isinstance(value, str):
        return spreadsheet_text(value)
    return '' if value is None else json.dumps(value)


def _write_json_lines(file: IO[bytes], predictions: Predictions) -> None:
    text = _as_text(file)
    for row in predictions.rows():
        top = [
            dict(label=name, confidence=round(confidence, DIGITS))
            for name, confidence in _named_ranking(predictions, row)
        ]
        entry: dict[str, Any] = dict(format=FORMAT, path=predictions.paths[row], **top[0])
        if predictions.top_k > 1:
            entry['top'] = top
        text.write(json.dumps(entry | predictions.extras(row), ensure_ascii=False) + '\n')


def _write_parquet(file: IO[bytes], predictions: Predictions) -> None:
    columns = dict(path=pa.string()) | _ranked_columns(predictions) | _extra_columns(predictions)
    about = json.dumps(dict(kind='predictions', format=FORMAT))
    schema = pa.schema(columns, metadata=dict(adaprompt=about))

    def cells(row: int) -> list[Any]:
        ranking = _named_ranking(predictions, row)
        gap = [None, None] * (predictions.top_k - len(ranking))
        return [predictions.paths[row], *chain(*ranking), *gap, *predictions.extras(row).values()]

    with pq.ParquetWriter(file, schema) as writer:
        # A large --top-k makes the rows wide, so a group then has fewer of them.
        for rows in chunked(predictions.rows(), max(1, ROW_GROUP // predictions.top_k)):
            arrays = map(_array, zip(*map(cells, rows), strict=True), schema.types)
            writer.write_batch(pa.record_batch(list(arrays), schema=schema))


def _array(values: tuple[Any, ...], kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        return pa.array([text and text.encode('utf-8', ESCAPED) for text in values], kind)
    return pa.array(values, kind)


def _ranked_columns(predictions: Predictions) -> dict[str, pa.DataType]:
    ranks = ['', *(f'_{rank}' for rank in range(2, predictions.top_k + 1))]
    pair = dict(label=pa.string(), confidence=pa.float32())
    return {name + rank: kind for rank in ranks for name, kind in pair.items()}


def _extra_columns(predictions: Predictions) -> dict[str, pa.DataType]:
    """A column has the type of its first value, which a whole row group may lack."""

    def type_of(name: str) -> pa.DataType:
        values = (predictions.extras(row)[name] for row in range(len(predictions.paths)))
        return ARROW_TYPES[next((type(value) for value in values if value is not None), str)]

    return {name: type_of(name) for name in predictions.extras(0)}


def _as_text(file: IO[bytes]) -> codecs.StreamWriter:
    return codecs.getwriter('utf-8')(file, ESCAPED)


def _named_ranking(predictions: Predictions, row: int) -> list[tuple[str | None, float]]:
    """An image that the user called none of the classes has the label None."""
    ranking = predictions.ranking(row)
    return [(predictions.classes[label], chance) for label, chance in ranking] or [(None, 1.0)]


WRITERS = {'.csv': _write_csv, '.jsonl': _write_json_lines, '.parquet': _write_parquet}
