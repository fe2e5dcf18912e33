"""`predict --fast` on a GPU, against the bare tower and the script that a user would write."""

import os
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from tabulate import tabulate
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from ....images.catalog import Catalog
from ....methods import ZeroShot
from ....registry import MODELS, build
from ....streams.loader import LARGE_BATCH, default_workers
from ....streams.loading import load_images
from ..timing import now, spread, time_bare
from ..workload import BATCH, names_of
from .made_up import write_jpegs
from .running import Outcome, attempt, command, public

IMAGES, CLASSES = 40_000, 10
FEW = 20  # Start-up is taken out by subtracting a run on one image in this many.
NO_GPU = 'No GPU is used here, so its throughput was not timed.'
BARE, SCRIPT = 'The half-precision tower on ready tensors', 'A DataLoader script with open_clip'

Cfg = Mapping[str, Any]


def report(backbone: Cfg, rounds: int, images: int = IMAGES) -> str:
    if not torch.cuda.is_available():
        return NO_GPU
    contenders: dict[str, Callable[[Cfg, Path, int], np.ndarray]] = {
        BARE: _bare,
        SCRIPT: _script,
        '`predict --fast`': _predict,
        '`predict --fast --gpu-decode`': partial(_predict, flags=('--gpu-decode',)),
        'Its encoding alone, with `--fast`': _encoding,
        'Its encoding alone, with `--fast --gpu-decode`': partial(_encoding, gpu_decode=True),
    }
    with tempfile.TemporaryDirectory() as scratch:
        write_jpegs(Path(scratch, 'all', 'photos'), images)
        write_jpegs(Path(scratch, 'few', 'photos'), max(1, images // FEW))
        rates = {
            name: attempt(work, backbone, Path(scratch), rounds)
            for name, work in contenders.items()
        }
    rows = [[name, *_cells(own, rates[BARE], rates[SCRIPT])] for name, own in rates.items()]
    header = [f'{images:,} JPEGs', 'Images a second', 'Over the tower', 'Over the script']
    return (
        f'{tabulate(rows, header, "pipe", disable_numparse=True)}\n\n'
        f'{public(backbone["name"])}, {CLASSES} classes, start-up aside. The median and range of '
        f'{rounds} rounds. The aim for `predict` is 0.7 of the tower, and twice the script.'
    )


def _cells(own: Outcome, *rivals: Outcome) -> list[str]:
    if own.error:
        return [own.failure, '', '']
    rate = np.median(own.value)
    ratios = ['' if rival.error else f'{rate / np.median(rival.value):.2f}' for rival in rivals]
    return [spread(own.value, ',.0f'), *ratios]


def _rates(run: Callable[[Path], object], folder: Path, rounds: int) -> np.ndarray:
    """Images a second, from how much longer all the images take than a few."""

    def seconds(name: str) -> float:
        started = now(device := torch.device('cuda'))
        run(folder / name)
        return now(device) - started

    seconds('few')  # A warm-up, which also compiles the tower.
    more = np.array([seconds('all') - seconds('few') for _ in range(rounds)])
    if more.min() <= 0:
        raise ValueError('There are too few images to time.')
    return (len(_files(folder / 'all')) - len(_files(folder / 'few'))) / more


def _files(folder: Path) -> list[str]:
    return list(map(str, folder.glob('*/*.jpg')))


def _bare(cfg: Cfg, folder: Path, rounds: int) -> np.ndarray:
    backbone, images = build(MODELS, cfg).cuda(), len(_files(folder / 'all'))
    backbone.set_amp(True)
    bare = partial(time_bare, backbone, backbone.amp_dtype, min(LARGE_BATCH, images))
    bare(1)  # A warm-up.
    return 1 / np.array([bare(images) for _ in range(rounds)])


def _script(cfg: Cfg, folder: Path, rounds: int) -> np.ndarray:
    """It is given as many workers as `predict` takes."""
    model, _, preprocess = open_clip.create_model_and_transforms(cfg['name'])
    tokens = open_clip.get_tokenizer(cfg['name'])(names_of(CLASSES))
    model = model.cuda().eval()

    @torch.no_grad()
    def run(photos: Path) -> torch.Tensor:
        images = ImageFolder(photos, preprocess)
        loader = DataLoader(images, BATCH, num_workers=default_workers(), pin_memory=True)
        with torch.autocast('cuda'):
            texts = model.encode_text(tokens.cuda(), normalize=True)
            features = (model.encode_image(pixels.cuda(non_blocking=True)) for pixels, _ in loader)
            return torch.cat([(part @ texts.T).argmax(dim=1) for part in features]).cpu()

    return _rates(run, folder, rounds)


def _predict(cfg: Cfg, folder: Path, rounds: int, flags: tuple[str, ...] = ()) -> np.ndarray:
    model = ['--backbone', cfg['name'], '--pretrained', cfg['pretrained'] or 'none', '--fast']

    def run(photos: Path) -> None:
        os.environ['ADAPROMPT_CACHE'] = empty = os.path.abspath(tempfile.mkdtemp(dir='.'))
        out = Path(empty, 'out.csv')
        command('predict', photos, '--classes', *names_of(CLASSES), '--out', out, *model, *flags)

    return _rates(run, folder, rounds)


def _encoding(cfg: Cfg, folder: Path, rounds: int, gpu_decode: bool = False) -> np.ndarray:
    """The loader and the tower, without listing, fingerprinting, fitting and writing."""
    model = ZeroShot(dict(cfg)).cuda()
    model.set_fast(True)
    model.backbone.gpu_decode = gpu_decode
    files = {photos: _files(photos) for photos in folder.iterdir()}

    def run(photos: Path) -> None:
        order = np.arange(len(files[photos]))
        for batch in load_images(model, files[photos], order, BATCH, 0, Catalog()):
            batch['features'].cpu()

    return _rates(run, folder, rounds)
