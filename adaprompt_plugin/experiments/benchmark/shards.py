"""The speed of reading from archives, against that of the same images as loose files."""

import io
import json
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...config.loading import read_config
from ...evaluation.table import text_table
from ...images.catalog import Catalog
from ...images.storage.indexes import forget_indexes
from ...methods import Method
from ...predict.folder import Folder
from ...predict.inputs.paths import Inputs
from ...predict.predictions import Predictions
from ...registry import MODELS
from ...streams.loading import shuffled_rows
from .timing import spread
from .workload import BATCH, names_of

SIZE, QUALITY = (500, 375), 92  # As in ImageNet.
SHARDS, SHARD, WHOLE_RUN = 16, 64, 2  # The whole run takes only the first shards.
FORMS = {'loose': '', 'tar': '.tar', 'stored zip': '.0.zip', 'deflated zip': '.zip'}
CLASSES = 10


def report(backbone: dict[str, Any], rounds: int) -> str:
    model = MODELS.build(dict(read_config('auto', '_base_/methods').model, backbone=dict(backbone)))
    with tempfile.TemporaryDirectory() as folder:
        shards = [_write_shard(Path(folder, f'{number:02}'), number) for number in range(SHARDS)]
        reading = _times(partial(_decode, model), shards, rounds)
        whole = _times(partial(_predict, model), shards[:WHOLE_RUN], rounds)
    tasks = [('Reading and decoding', SHARDS, reading), ('The whole run', WHOLE_RUN, whole)]
    rows = [
        (
            name,
            count * SHARD,
            spread(count * SHARD / seconds[:, 0], '.0f'),
            *(spread(seconds[:, 0] / own, '.2f') for own in seconds.T[1:]),
        )
        for name, count, seconds in tasks
    ]
    return (
        f"JPEGs of {SIZE[0]} x {SIZE[1]} pixels with two sidecars each, in WebDataset's layout. "
        'Listing and fingerprinting count, and nothing is cached.\n'
        "An archive's column is its speed as a share of that of the loose files.\n"
        + text_table(rows, ['', 'images', 'loose files a second', *[*FORMS][1:]])
    )


def _times(task: Callable[[list[str]], Any], shards: list[Path], rounds: int) -> np.ndarray:
    """Seconds (rounds, forms). The forms take turns, and must all give the same result."""
    seconds = np.zeros((rounds, len(FORMS)))
    expected = task([str(shard) for shard in shards])  # A warm-up.
    for turn in range(rounds):
        for form in np.roll(range(len(FORMS)), turn):
            forget_indexes()
            started = time.perf_counter()
            result = task([f'{shard}{[*FORMS.values()][form]}' for shard in shards])
            seconds[turn, form] = time.perf_counter() - started
            if result != expected:
                raise RuntimeError('An archive gave other results than its loose files.')
    return seconds


def _surveyed(sources: list[str]) -> tuple[list[str], Catalog]:
    paths, catalog = Inputs(sources).paths, Catalog()
    catalog.survey(paths)
    return paths, catalog


def _decode(model: Method, sources: list[str]) -> list[Any]:
    paths, catalog = _surveyed(sources)
    order = shuffled_rows(len(paths), 0).tolist()
    return [model.backbone.fit(catalog.read(paths[row])).getpixel((0, 0)) for row in order]


def _predict(model: Method, sources: list[str]) -> list[int]:
    model.set_classes(names_of(CLASSES))
    paths, catalog = _surveyed(sources)
    Folder(model, paths, catalog, BATCH).fit(found := Predictions(paths, model.classes, 1, catalog))
    return found.labels[:, 0].tolist()


def _write_shard(folder: Path, seed: int) -> Path:
    """Write the same files into a folder and into each kind of archive."""
    folder.mkdir()
    with (
        tarfile.open(f'{folder}.tar', 'w') as tar,
        zipfile.ZipFile(f'{folder}.0.zip', 'w') as stored,
        zipfile.ZipFile(f'{folder}.zip', 'w', zipfile.ZIP_DEFLATED) as zipped,
    ):
        for name, data in _samples(np.random.default_rng(seed)):
            (folder / name).write_bytes(data)
            tar.add(folder / name, name)
            stored.writestr(name, data)
            zipped.writestr(name, data)
    return folder


def _samples(rng: np.random.Generator) -> Iterator[tuple[str, bytes]]:
    grain = rng.integers(0, 32, (*SIZE[::-1], 1), np.uint8)
    for number in range(SHARD):
        scene = Image.fromarray(rng.integers(0, 224, (12, 16, 3), np.uint8)).resize(SIZE)
        Image.fromarray(scene + grain).save(jpeg := io.BytesIO(), 'JPEG', quality=QUALITY)
        yield f'{number:06}.cls', b'%d' % (number % CLASSES)
        yield f'{number:06}.jpg', jpeg.getvalue()
        yield f'{number:06}.json', json.dumps(dict(width=SIZE[0], height=SIZE[1])).encode()
