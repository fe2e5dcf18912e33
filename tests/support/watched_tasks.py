"""Imported by a method's config, this notes what each task encodes, and can make one die.

It does nothing in pytest's own process. Tests steer it through files in the current folder.
"""

import os
import signal
from pathlib import Path

from adaprompt_plugin.streams import cache

CONFIG = """
_base_ = 'adaprompt::_base_/methods/auto.py'
custom_imports = dict(imports=['adaprompt_plugin', 'watched_tasks'])
"""
BATCH = 8


def encoded():
    """For each process that has encoded any image, the cache keys of those images."""
    return [path.read_text().split() for path in Path().glob('encoded.*')]


def interrupt_one(name):
    """One task gets this signal at its third batch. It has cached the first two."""
    Path(f'signal.{name}').touch()


def _add(self, addresses, features, add=cache.FeatureCache.add):
    with Path(f'encoded.{os.getpid()}').open('a') as log:
        log.writelines(f'{key.hex()}\n' for _, key in addresses)
        third = len(Path(log.name).read_text().split()) == 2 * BATCH
    for order in Path().glob('signal.*') if third else ():
        try:
            order.unlink()
        except FileNotFoundError:  # The other task was quicker.
            continue
        signal.raise_signal(signal.Signals[order.suffix[1:]])
    add(self, addresses, features)


if {'SLURM_JOB_ID', 'TORCHELASTIC_RUN_ID'} & os.environ.keys():
    cache.FLUSH_IMAGES, cache.FeatureCache.add = BATCH, _add
