"""`--out` as Parquet has the columns of the CSV, with their types."""

import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from containers import counting_frames, write_video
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


def test_a_column_keeps_its_type_where_the_first_rows_are_empty(predict):
    write_video('clip.mp4', counting_frames(20))
    for name in ('out.csv', 'out.parquet'):
        assert predict('clip.mp4', '--fps', 1, '--out', name).status == 0
    assert pq.read_table('out.parquet')['time'].to_pylist() == [None] * 40 + [0.0, 1.0]
    assert [row['time'] for row in read_rows('out.csv')] == [''] * 40 + ['0.0', '1.0']
