"""Checks that a GPU gives what the CPU gives. Each needs an empty working folder and cache.

A check raises an error if it fails. Otherwise it may return what it has measured.
"""

import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ....backbones import Backbone, OpenCLIP
from ....config.loading import load_config, shipped
from ....evaluation.record import FILE_NAME, Record, read_record
from ....images.catalog import Catalog
from ....methods import Method, ZeroShot
from ....registry import MODELS
from ....streams.gpu_decoding import TOLERANCE
from ....streams.loading import load_images
from ....utils.errors import UserError, first_line
from . import made_up
from .running import command, last_line

METHODS = [name for name in shipped() if name.endswith('_cifar10c')]
CLASSES = ['cat', 'dog', 'sea lion', 'fire truck']
EXACT, HALF = 2e-3, 0.1  # How far a confidence may move in float32, and in half precision.
TOO_MANY_IMAGES = 50_000
DECODED_SIDE, BUSY_IMAGES = 224, 2048
PROGRAM_SECONDS = 300


@contextmanager
def _tf32_allowed() -> Iterator[None]:
    """As a user's program may have it. The plugin turns it off for its own work."""
    torch.backends.cuda.matmul.allow_tf32 = True  # Convolutions have it by default.
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@_tf32_allowed()
def methods_adapt() -> str:
    def check(cpu: Method, gpu: Method) -> None:
        for batch in _batches(cpu):
            _require((logits := gpu.step(batch)).is_cuda, 'The logits are not on the GPU.')
            _require_near(_scores(logits), _scores(cpu.step(batch)), EXACT)
        _require(gpu.updates == cpu.updates, 'The numbers of updates differ.')

    return _for_each_method(check)


@_tf32_allowed()
def state_moves() -> str:
    def check(cpu: Method, gpu: Method) -> None:
        first, second = _batches(cpu)
        gpu.step(first)
        gpu.save_state(path := f'{len(os.listdir())}.pth')
        cpu.load_state(path)
        _require_near(_scores(cpu.step(second)), _scores(gpu.step(second)), EXACT)

    return _for_each_method(check)


@_tf32_allowed()
def host_waits() -> None:
    def waits(config: str, size: int) -> int:
        model = _build(config, 'cuda')
        first, second = _batches(model, size).cuda()
        model.step(first)
        with warnings.catch_warnings(record=True, action='always') as told:
            torch.cuda.set_sync_debug_mode('warn')
            try:
                model.step(second)
            finally:
                torch.cuda.set_sync_debug_mode('default')
        return sum('synchronizing' in str(warning.message) for warning in told or ())

    for config in ('adaprompt_cifar10c', 'adaprompt_plus_cifar10c'):
        few, many = waits(config, 32), waits(config, 256)
        _require(0 < many <= few, f'{config} waits {few} times for 32 images, {many} for 256.')


@_tf32_allowed()
def whole_run() -> str:
    _program('-m', 'adaprompt_cli', *_adapting('cpu'), CUDA_VISIBLE_DEVICES='')
    for folder, flags in dict(gpu=[], stored=[], amp=['--amp']).items():
        command(*_adapting(folder), *flags)
    gpu, stored, amp = map(_record, ('gpu', 'stored', 'amp'))
    _require(gpu['hardware'] == torch.cuda.get_device_name(), 'The run did not use the GPU.')
    counts = [record['stored_images'] for record in (gpu, stored, amp)]
    _require(counts == [0, 120, 0], f'The runs took {counts} features from the cache.')
    _require(amp['settings']['precision'] in ('bfloat16', 'float16'), '--amp had no effect.')
    _require_near(_confidences('stored'), _confidences('gpu'), 0)
    _require_near(_confidences('amp'), _confidences('gpu'), HALF)
    return _require_near(_confidences('gpu'), _confidences('cpu'), EXACT)


@_tf32_allowed()
def fast_tower() -> str:
    for folder, flags in dict(plain=[], fast=['--fast']).items():
        command('test', 'zeroshot_cifar10c', *_small_run(), '--work-dir', folder, *flags)
    tower = _record('fast')['settings']['fast']
    _require('compiled' in tower, f'The tower is {tower}, so torch.compile has failed.')
    return f'{tower}; {_require_near(_confidences("fast"), _confidences("plain"), HALF)}'


@_tf32_allowed()
def two_ranks() -> str:
    """The ranks meet on gloo, and so may share a GPU."""
    command(*_adapting('alone'), '--no-store')
    launch = ['-m', 'torch.distributed.run', '--standalone', '--local-addr=127.0.0.1']
    launch += ['--nproc-per-node=2', '-m', 'adaprompt_cli']
    _program(*launch, *_adapting('ranks'), '--no-store', '--launcher', 'pytorch')
    return _require_near(_confidences('ranks'), _confidences('alone'), EXACT)


def sweep_workers() -> None:
    command('sweep', 'adaprompt_cifar10c', *_small_run(), '--work-dir', 'out')
    used = [_record(path.parent)['hardware'] for path in Path('out').rglob(FILE_NAME)]
    _require(used == [torch.cuda.get_device_name()] * 3, f'The workers used {set(used)}.')


@torch.no_grad()
def out_of_memory() -> None:
    backbone = _build('adaprompt_cifar10c', 'cuda').backbone
    pixels = torch.zeros(TOO_MANY_IMAGES, 3, 32, 32, dtype=torch.uint8)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2 * pixels.numel()  # Half of their size as floats.
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        told = ''
        try:
            backbone(pixels)
        except UserError as error:
            told = str(error)
        _require('Lower model.backbone.chunk_size' in told, 'The setting was not named.')
        backbone.chunk_size = len(pixels) // 100
        _require(len(backbone(pixels)) == len(pixels), 'Some features are missing.')
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def decoded_pixels() -> str:
    sizes = 2 * DECODED_SIDE + 5, 3 * DECODED_SIDE // 2 + 1
    files = made_up.jpegs_for_gpu(*sizes) | made_up.jpegs_for_cpu(*sizes)
    paths, worst = made_up.write_files(Path('photos'), files), 0.0
    loaded = OpenCLIP(_small_model())
    for mode, kind in dict(shortest='bicubic', squash='bilinear', longest='bicubic').items():
        cfg = dict(loaded.preprocess_cfg, size=DECODED_SIDE, resize_mode=mode, interpolation=kind)
        backbone = Backbone()
        backbone.freeze(loaded.clip.cuda(), loaded.text.tokenizer, cfg, 'small')
        cpu, gpu = (loaded_pixels(backbone, paths, decode) for decode in (False, True))
        _require(cpu.keys() == gpu.keys(), 'The decoders find different files unreadable.')
        errors = {path: float((cpu[path] - gpu[path]).abs().mean()) for path in cpu}
        path = max(errors, key=errors.__getitem__)
        _require(errors[path] <= TOLERANCE, f'{Path(path).name} is off by {errors[path]:.1f}.')
        worst = max(worst, errors[path])
    return f"the worst image's pixels are {worst:.2f} of 255 apart on average"


def loaded_pixels(backbone: Backbone, paths: list[str], gpu_decode: bool) -> dict[str, Tensor]:
    """The pixels of each readable file, as the loader gives them to the image tower."""
    backbone.gpu_decode = gpu_decode
    pixels: dict[str, Tensor] = {}
    loader = load_images(ZeroShot(backbone), paths, np.arange(len(paths)), 8, 0, Catalog())
    loader.prepare, loader.on_unreadable = Tensor.float, lambda error: None
    for batch in loader:
        pixels |= zip([paths[row] for row in batch.rows], batch['features'].cpu(), strict=True)
    return pixels


def decoded_predictions() -> str:
    """A race between the decoder and the image tower would show as runs that differ."""
    made_up.write_jpegs(Path('photos'), BUSY_IMAGES)
    made_up.write_files(Path('photos'), made_up.jpegs_for_cpu(500, 375))

    def predict(out: str, *flags: str) -> pd.DataFrame:
        flags += ('--method', 'zeroshot', '--backbone', _small_model(), '--no-store')
        command('predict', 'photos', '--classes', *CLASSES, '--out', out, *flags, status=3)
        return pd.read_csv(out)

    cpu = predict('cpu.csv')
    first, second = (predict(out, '--gpu-decode') for out in ('first.csv', 'second.csv'))
    _require(cpu.path.equals(first.path), 'The decoders find different files unreadable.')
    _require_near(first.confidence, second.confidence, EXACT)
    return _require_near(first.confidence, cpu.confidence, HALF)


CHECKS: dict[str, Callable[[], str | None]] = {
    'Each method adapts as on the CPU': methods_adapt,
    'State from the GPU goes on on the CPU': state_moves,
    'Waits on the host do not grow with the batch': host_waits,
    'A whole run matches the CPU, its cache and `--amp`': whole_run,
    '`--fast` compiles a tower near the plain one': fast_tower,
    'Two ranks match one process': two_ranks,
    "A sweep's workers use the GPU": sweep_workers,
    'Running out of memory names the setting to lower': out_of_memory,
    "`--gpu-decode` gives the CPU's pixels": decoded_pixels,
    "`--gpu-decode` gives the CPU's predictions, twice": decoded_predictions,
}


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)


def _require_near(found: Any, expected: Any, most: float) -> str:
    _require(np.shape(found) == np.shape(expected), 'The numbers of predictions differ.')
    error = np.abs(np.asarray(found) - np.asarray(expected)).max()
    _require(error <= most, f'Confidences are {error:.2g} apart, and may be {most}.')
    return f'confidences are at most {error:.2g} apart'


def _for_each_method(check: Callable[[Method, Method], None]) -> str:
    errors = {}
    for config in METHODS:
        try:
            check(_build(config, 'cpu'), _build(config, 'cuda'))
        except Exception as error:  # The other methods are still worth checking.
            errors[config.removesuffix('_cifar10c')] = first_line(error)
    _require(not errors, f'{", ".join(errors)}: {next(iter(errors.values()), "")}')
    return f'{len(METHODS)} methods'


def _small_model() -> str:
    folder = Path('clip').absolute()
    return f'local-dir:{folder}' if folder.exists() else made_up.write_clip(folder)


def _build(config: str, device: str) -> Method:
    cfg = load_config(config, backbone=_small_model())
    if 'buffer' in cfg.model:
        cfg.model.buffer.update(capacity=8, threshold=0.2)
    model = MODELS.build(cfg.model).to(device)
    model.set_classes(CLASSES)
    return model


def _batches(model: Method, size: int = 16) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    if model.tunes_image_tower:
        return torch.randint(256, (2, size, 3, 32, 32), generator=generator, dtype=torch.uint8)
    return torch.randn(2, size, model.views, made_up.DIM, generator=generator)


def _scores(logits: Tensor) -> np.ndarray:
    return logits.detach().softmax(-1).cpu().numpy()


def _small_run() -> list[str]:
    if not Path('data').exists():
        made_up.write_cifar_c(Path('data/CIFAR-10-C'))
    flags = ['--backbone', _small_model(), '--data-root', 'data', '--batch-size', '8']
    return [*flags, '--corruptions', 'fog', 'snow', 'contrast']


def _adapting(folder: str) -> list[str]:
    return ['test', 'adaprompt_cifar10c', *_small_run(), *made_up.EAGER, '--work-dir', folder]


def _program(*arguments: str, **environment: str) -> None:
    done = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=PROGRAM_SECONDS,
    )
    said = [line for line in done.stderr.splitlines() if 'rror: ' in line]
    _require(not done.returncode, said[0] if said else last_line(done.stderr))


def _record(folder: str | Path) -> Record:
    return read_record(Path(folder, FILE_NAME))


def _confidences(folder: str) -> np.ndarray:
    with np.load(Path(folder, 'predictions.npz')) as predictions:
        return predictions['confidence']
