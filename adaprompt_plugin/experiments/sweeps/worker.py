"""Runs one unit, in a local worker or in a Slurm task."""

import logging
import os
import shutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.utils import import_modules_from_strings
from torch import nn

from ...engine.runner import StreamRunner
from ...evaluation.record import FILE_NAME
from ...utils.devices import forget_peak_memory
from ...utils.errors import UserError, first_line
from ...utils.files import write_bytes
from ...utils.signals import Stopped
from ..sweep_folder import ERROR, LOCK, LOG, is_damaged_archive
from .backbones import BackboneCopies
from .planning import PlannedUnit

KILLED = 'Its process ended without a word: killed, perhaps for lack of memory.'
EDITED = 'Its code was edited after the sweep began. Run the sweep again.'
LOCK_SECONDS = 2  # `Unit.state` takes the lock too, but only for a moment.


class UnitRunner(StreamRunner):
    """Copies the backbone of the last unit, since loading it can take longer than a stream."""

    backbones = BackboneCopies()
    warnings = BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)

    def build_method(self, model: Any) -> nn.Module:
        return super().build_method({**model, 'backbone': self.backbones.fresh(model['backbone'])})

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        logger.addHandler(self.warnings)
        return logger


def run_unit(unit: PlannedUnit) -> list[str]:
    """Return the unit's warnings. A failure is written to its folder; only a stop is raised."""
    unit.folder.mkdir(parents=True, exist_ok=True)
    UnitRunner.warnings.flush()
    try:
        lock = FileLock(unit.folder / LOCK).acquire(timeout=LOCK_SECONDS)
    except Timeout:  # Another job is running this unit.
        return []
    with lock, output_to(unit.folder / LOG):
        if unit.done:
            return []
        notices = _set_damage_aside(unit)
        if unit.features is None:  # Its peak memory must not include that of earlier units.
            forget_peak_memory()
        _attempt(unit)
    return notices + [record.getMessage() for record in UnitRunner.warnings.buffer]


def _set_damage_aside(unit: PlannedUnit) -> list[str]:
    """The run would refuse a damaged snapshot, and keep damaged results."""
    paths = list(filter(is_damaged_archive, unit.folder.glob('snapshots/*.pth')))
    if unit.damage:
        paths.append(unit.folder / FILE_NAME)
    for path in paths:
        path.replace(f'{path}.damaged')
    return [f'{unit.folder} had a damaged file, so its stream is run again.'] if paths else []


def _attempt(unit: PlannedUnit) -> None:
    write_bytes(unit.folder / ERROR, KILLED.encode())  # A killed process cannot write it later.
    try:
        import_modules_from_strings(**unit.cfg.get('custom_imports') or dict(imports=[]))
        if unit.code and unit.code.has_changed():  # The key would name the wrong code.
            raise UserError(EDITED)
        place = dict(work_dir=str(unit.folder), experiment_name=unit.folder.name)
        UnitRunner.from_cfg(Config({**unit.cfg, **place, 'resume': True})).test()
    except (Stopped, KeyboardInterrupt):
        unit.clear_error()
        raise
    except (UserError, OSError) as error:
        unit.fail(str(error))
    except Exception as error:
        traceback.print_exc()
        unit.fail(f'{type(error).__name__}: {first_line(error)}')
    else:
        unit.clear_error()
        shutil.rmtree(unit.folder / 'snapshots', ignore_errors=True)


@contextmanager
def output_to(path: Path) -> Iterator[None]:
    """Redirect the file descriptors, which also catches C code and existing loggers."""
    saved = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    with path.open('ab') as log:
        for stream in saved:
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())
    try:
        yield
    finally:
        for stream, descriptor in saved.items():
            stream.flush()
            os.dup2(descriptor, stream.fileno())
            os.close(descriptor)
