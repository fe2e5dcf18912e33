"""The device that a run takes: which, why, how exact, and how much of its memory was used."""

import ctypes
import gc
import multiprocessing
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from mmengine.device import get_device

from .errors import UserError, first_line


def find_device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=name or get_device()).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f'Cannot use the device {name!r}: {first_line(error)}') from error


def hardware(device: torch.device) -> str:
    if device.type == 'cuda':
        return torch.cuda.get_device_name(device)
    if device.type != 'cpu':
        return device.type.upper()
    return f'CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads'


def device_notice(device: torch.device) -> str:
    if device.type != 'cpu':
        return f'Device: {device}, {hardware(device)}.'
    return f'Device: {hardware(device)}. No GPU is used, since {_why_no_gpu()}.'


def _why_no_gpu() -> str:
    if torch.cuda.is_available():
        return 'the CPU was asked for'
    if (visible := os.environ.get('CUDA_VISIBLE_DEVICES')) in ('', '-1'):
        return f'CUDA_VISIBLE_DEVICES={visible!r} hides them all'
    if not torch.backends.cuda.is_built():
        return f'torch {torch.__version__} was built without CUDA'
    try:
        if not multiprocessing.parent_process():  # In a forked worker, torch would blame the fork.
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # Such as a driver too old for this torch.
        return f'torch says: {first_line(error).split(". Please")[0]}'
    return 'torch finds none'


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """A GPU would round float32 to TF32's ten bits, in convolutions even by default."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    switches = [
        (cudnn, 'allow_tf32', True, False),
        (matmul, 'allow_tf32', True, False),
        (getattr(cudnn, 'conv', None), 'fp32_precision', 'tf32', 'ieee'),  # From torch 2.9 on.
        (matmul, 'fp32_precision', 'tf32', 'ieee'),
    ]
    with ExitStack() as afterwards:
        for owner, name, rounding, exact in switches if device.type == 'cuda' else ():
            with suppress(RuntimeError):  # Once a newer switch is used, the older cannot be read.
                if getattr(owner, name, None) == rounding:
                    setattr(owner, name, exact)
                    afterwards.callback(setattr, owner, name, rounding)
        yield


def cpu_has_bfloat16() -> bool:
    """Whether it has instructions for that. Emulated bfloat16 is slower than float32."""
    if platform.machine().lower() in ('aarch64', 'arm64'):
        # On Arm, oneDNN answers for the instructions. On x86 it would count emulation too.
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _from_glibc(name: str) -> Any:
    """That function, or None with another C library."""
    try:
        return getattr(ctypes.CDLL(None), name, None)
    except (OSError, TypeError):  # Windows has no handle for the process's own symbols.
        return None


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system at once, and the next layer pays anew."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := _from_glibc('mallopt'):
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 32 * 2**20)


def peak_memory(device: torch.device) -> int:
    """Bytes: the most that torch has held on a GPU, or that the process has held."""
    if device.type == 'cuda':
        return torch.cuda.max_memory_allocated(device)
    try:
        import resource
    except ImportError:  # Windows
        import psutil

        return psutil.Process().memory_info().peak_wset
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == 'darwin' else 1024 * peak


def forget_peak_memory() -> None:
    """For a process that goes on to another run. On a CPU, only Linux can do that."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    if malloc_trim := _from_glibc('malloc_trim'):
        malloc_trim(0)
        with suppress(OSError):
            Path('/proc/self/clear_refs').write_bytes(b'5')  # The code for resetting the peak.
