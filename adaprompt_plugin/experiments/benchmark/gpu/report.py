"""The report in Markdown, for pasting into an issue."""

import platform
from collections.abc import Iterator
from importlib.metadata import version

import torch

from ....backbones.loading.weights import Weights
from ....streams.loader import default_workers
from ....utils.devices import hardware, why_no_gpu
from ....utils.errors import UserError, require_count
from ....version import __version__
from . import throughput
from .checks import CHECKS
from .running import attempt

LIBRARIES = ('torch', 'torchvision', 'open_clip_torch', 'pillow')


def gpu_report(backbone: str, images: int, rounds: int) -> Iterator[str]:
    """The report piece by piece, so that one which is interrupted is still of use."""
    require_count('--images', images, least=2)
    require_count('--rounds', rounds)
    if not torch.cuda.is_available():
        raise UserError(f'This report needs a GPU, and {why_no_gpu()}.')
    Weights.find(backbone, None)  # This refuses an unknown name before the long work.
    yield f'{_machine()}\n\n| Check | Result |\n| --- | --- |'
    for title, check in CHECKS.items():
        outcome = attempt(check)
        passed = f'Passed: {outcome.value}' if outcome.value else 'Passed'
        yield f'| {title} | {outcome.failure if outcome.error else passed} |'
    cfg = dict(type='OpenCLIP', name=backbone, pretrained=None)
    yield f'\n{throughput.report(cfg, rounds, images)}'


def _machine() -> str:
    gpu, memory = hardware(torch.device('cuda')), torch.cuda.get_device_properties(0).total_memory
    libraries = ', '.join(f'{name} {version(name)}' for name in LIBRARIES)
    return (
        f'{gpu} with {memory / 2**30:.0f} GiB, fed by {default_workers()} workers on '
        f'{platform.system()} {platform.machine()}.\n'
        f'adaprompt {__version__}, Python {platform.python_version()}, {libraries}, '
        f'CUDA {torch.version.cuda}.'
    )
