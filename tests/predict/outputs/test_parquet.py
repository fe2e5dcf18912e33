"""`--out` as Parquet has the columns of the CSV, with their types."""

import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from photos import CLASSES, read_rows, write_photos


@pytest.fixture
def predict(adaprompt, tiny_clip, monkeypatch):
    monkeypatch.setattr('adaprompt_plugin.predict.outputs.table.ROW_GROUP', 32)
    write_photos('photos', 40)
    flags = ['--backbone', tiny_clip, '--classes', *CLASSES]
    return lambda *more: adaprompt('predict', 'photos', *more, *flags)


def test_it_holds_what_the_csv_holds(predict):
    shutil.copy('photos/bear/000.png', os.fsdecode(b'photos/bear/caf\xe9.png'))
    Path('answers.csv').write_text('path,label,answer\nphotos/fox/001.png,,none of these\n')
    flags = ['--top-k', 2, '--zero-shot', '--reject', '--teach', 'answers.csv']
    assert predict(*flags, '--out', 'out.csv').status == 0
    assert predict(*flags, '--out', 'out.parquet').status == 0

    file, rows = pq.ParquetFile('out.parquet'), read_rows('out.csv')
    schema = file.schema_arrow
    assert schema.names == list(rows[0]) and file.num_row_groups == 3
    assert json.loads(schema.metadata[b'adaprompt']) == dict(kind='predictions', format=1)
    readers = dict(string=str, float=float, double=float, bool=json.loads)
    for ours, row in zip(file.read().to_pylist(), rows, strict=True):
        cells = {f.name: readers[str(f.type)](row[f.name]) if row[f.name] else None for f in schema}
        assert ours == pytest.approx(cells, abs=1e-6)
    assert {'rejected', 'belonging', 'confidence_2'} < {
        f.name for f in schema if f.type != 'string'
    }
    assert file.read()['label'].null_count == 1
