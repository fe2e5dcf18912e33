"""The time and memory that `adaprompt predict` takes for very many encoded images."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...backbones import OpenCLIP
from ...evaluation.table import text_table
from ...predict.model_spec import specify_model
from .encoded import shards_in, write_encoded_images
from .timing import in_new_process, time_bare
from .workload import BATCH, names_of

BARE_CHUNK = 8
SIZES = (1, 1000), (1, 100), (10, 100)  # A factor on the number of images, and the classes.


def report(backbone: Mapping[str, Any], images: int) -> str:
    rows = []
    for count, classes in ((factor * images, classes) for factor, classes in SIZES):
        with tempfile.TemporaryDirectory() as root:
            encoding = count * in_new_process(_prepare, backbone, Path(root), count, classes)
            seconds, peak = _predict(backbone, Path(root), classes)
        figures = f'{seconds:,.0f}', f'{seconds / encoding:.1%}', f'{peak / 2**30:.2f}'
        rows.append([f'{count:,}', f'{classes:,}', *figures])
    table = text_table(rows, ['images', 'classes', 'seconds', 'of bare encoding', 'peak GiB'])
    return f'The whole of predict on cached features, from its start to its exit\n{table}'


def _prepare(backbone: Mapping[str, Any], root: Path, count: int, classes: int) -> float:
    """Returns the seconds that bare encoding takes for one image."""
    os.environ['ADAPROMPT_CACHE'] = os.fspath(root / 'cache')
    model = specify_model('auto', _names(classes), **_options(backbone)).build()
    write_encoded_images(model, root / 'images', count)
    assert isinstance(model.backbone, OpenCLIP)
    return min(time_bare(model.backbone, None, BARE_CHUNK, BATCH // 2) for _ in range(2))


def _predict(backbone: Mapping[str, Any], root: Path, classes: int) -> tuple[float, int]:
    """The seconds of the command, and its peak memory in bytes."""
    command: list[Any] = [sys.executable, '-m', 'adaprompt_cli', 'predict']
    command += [*shards_in(root / 'images'), '--method', 'auto', '--out', root / 'labels.parquet']
    command += [f'--{flag}={value}' for flag, value in _options(backbone).items()]
    command += ['--classes', *_names(classes)]
    environment = dict(os.environ, ADAPROMPT_CACHE=os.fspath(root / 'cache'))
    started = time.perf_counter()
    with (log := root / 'log').open('wb') as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise RuntimeError(log.read_text('utf-8'))
    return time.perf_counter() - started, 1024 * usage.ru_maxrss


def _names(count: int) -> list[str]:
    """ImageNet repeats a few names, which a user may not."""
    names = [name.lower() for name in names_of(count)]
    return [f'other {name}' if name in names[:at] else name for at, name in enumerate(names)]


def _options(backbone: Mapping[str, Any]) -> dict[str, Any]:
    return dict(backbone=backbone['name'], pretrained=backbone['pretrained'] or 'none')
