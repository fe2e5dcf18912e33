"""Two one-thread tasks against one, as torchrun starts them for `adaprompt predict`."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...evaluation.table import text_table
from ...utils.errors import UserError
from .timing import spread
from .workload import names_of

IMAGES, SIZE = 256, (500, 375)  # The commonest size among ImageNet's photos.
TASKS = (1, 2)
TARGET = 1.8
ENCODING = re.compile(r'filled the feature cache in ([\d,.]+) s')


def report(backbone: dict[str, Any], rounds: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        _write_images(folder := Path(scratch))
        seconds = np.array(
            [[_time(backbone, folder, tasks) for tasks in TASKS] for _ in range(rounds)]
        )
    encoding, rest = seconds[..., 0].T, seconds[..., 1].T
    rows = [
        (
            str(tasks),
            spread(IMAGES / own, '.1f'),
            spread(encoding[0] / own, '.2f'),
            spread(r, '.1f'),
        )
        for tasks, own, r in zip(TASKS, encoding, rest, strict=True)
    ]
    headings = ['tasks', 'images/s', 'speed-up', 'seconds to start, fit and write']
    return (
        f'Fingerprinting and encoding {IMAGES} JPEGs in one-thread CPU tasks. '
        f'The target for two tasks is {TARGET}.\n{text_table(rows, headings)}'
    )


def _write_images(folder: Path) -> None:
    """Every image is different, or the cache would serve the copies."""
    rng = np.random.default_rng(0)
    for number in range(IMAGES):
        blotches = Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8))
        blotches.resize(SIZE).save(folder / f'{number:04}.jpg')


def _time(backbone: Mapping[str, Any], folder: Path, tasks: int) -> tuple[float, float]:
    """The seconds of encoding, as the command reports them, and the rest of its time."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, '-m', 'torch.distributed.run', '--standalone']
        command += ['--local-addr=127.0.0.1', f'--nproc-per-node={tasks}', '-m', 'adaprompt_cli']
        command += ['predict', str(folder), '--classes', *names_of(10), '--method', 'zeroshot']
        command += [
            '--backbone',
            backbone['name'],
            '--pretrained',
            backbone['pretrained'] or 'none',
        ]
        command += ['--device', 'cpu', '--out', os.path.join(scratch, 'out.parquet')]
        environment = dict(os.environ, ADAPROMPT_CACHE=scratch, OMP_NUM_THREADS='1')
        started = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        whole = time.perf_counter() - started
    if done.returncode or not (found := ENCODING.search(done.stdout)):
        reason = re.search(r'^error: (.*)', done.stderr, re.MULTILINE)
        raise UserError(reason[1] if reason else f'torchrun failed: {done.stderr[-500:]}')
    encoding = float(found[1].replace(',', ''))
    return encoding, whole - encoding
