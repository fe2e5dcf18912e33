"""Choosing the device of a run, describing it, and controlling its precision and memory."""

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
    # Stored runs are compared by the text of `hardware`, so only this line gets the singular.
    cpu = hardware(device).replace(' 1 threads', ' 1 thread')
    return f'Device: {cpu}. No GPU is used, since {why_no_gpu()}.'


def why_no_gpu() -> str:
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
    """Turn off TF32, which a GPU uses for float32 convolutions by default."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    switches = [
        (cudnn, 'allow_tf32', True, False),
        (matmul, 'allow_tf32', True, False),
        (getattr(cudnn, 'conv', None), 'fp32_precision', 'tf32', 'ieee'),  # From torch 2.9 on.
        (matmul, 'fp32_precision', 'tf32', 'ieee'),
    ]
    with ExitStack() as afterwards:
        for owner, name, rounding, exact in switches if device.type == 'cuda' else ():
            with suppress(RuntimeError):  # torch refuses the older flag once the newer was set.
                if getattr(owner, name, None) == rounding:
                    setattr(owner, name, exact)
                    afterwards.callback(setattr, owner, name, rounding)
        yield


def cpu_has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if platform.machine().lower() in ('aarch64', 'arm64'):
        # On Arm, oneDNN checks for real instructions. On x86 it would also accept emulation.
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _from_glibc(name: str) -> Any:
    """The glibc function of this name, or None if the system has another C library."""
    try:
        return getattr(ctypes.CDLL(None), name, None)
    except (OSError, TypeError):  # Windows has no handle for the process's own symbols.
        return None


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, which makes every layer slower."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := _from_glibc('mallopt'):
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 32 * 2**20)


def peak_memory(device: torch.device) -> int:
    """The peak memory in bytes: of torch's tensors on a GPU, or of the process on a CPU."""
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
    """Reset the peak before another run in this process. On a CPU, only Linux allows this."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    if malloc_trim := _from_glibc('malloc_trim'):
        malloc_trim(0)
        with suppress(OSError):
            Path('/proc/self/clear_refs').write_bytes(b'5')  # The code for resetting the peak.
