"""Encoding chunks in parallel on a CPU. Threads that share a chunk sync after every layer."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def side_by_side(encode: Callable[[Tensor], Tensor], chunks: Sequence[Tensor]) -> list[Tensor]:
    """Encode the chunks without gradients, dividing torch's threads into equal teams."""
    threads = torch.get_num_threads()
    teams = math.gcd(threads, len(chunks)) if len(chunks[0]) == len(chunks[-1]) else 1
    # A program that calls us from its own threads manages the cores itself.
    in_main = (main := threading.main_thread()) is threading.current_thread() and main.is_alive()
    if teams == 1 or not in_main or is_observed():
        return list(map(encode, chunks))

    def start_team() -> None:
        torch.get_num_threads()  # A thread's first use of torch resets its count.
        torch.set_num_threads(threads // teams)
        torch.set_grad_enabled(False)

    try:
        with ThreadPoolExecutor(teams, initializer=start_team) as pool:
            return list(pool.map(encode, chunks))
    finally:
        torch.set_num_threads(threads)  # The teams also changed the default for new threads.


def is_observed() -> bool:
    """Whether a tracer, profiler, mode or global hook is active. These expect one thread."""
    return bool(
        torch.jit.is_tracing()
        or torch.autograd._profiler_enabled()
        or is_in_torch_dispatch_mode()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch.nn.modules.module._global_forward_hooks
        or torch.nn.modules.module._global_forward_pre_hooks
    )
