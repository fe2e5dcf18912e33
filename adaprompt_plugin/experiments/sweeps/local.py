"""Workers on this machine, one for each GPU."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.context import BaseContext

import torch
from more_itertools import iter_except

from ...utils.signals import Stopped, StopRequest
from .planning import PlannedUnit
from .worker import KILLED, run_unit

OnEnd = Callable[[PlannedUnit, list[str]], None]  # Takes a unit that has ended, and its warnings.


def run_locally(groups: list[list[PlannedUnit]], workers: int | None, on_end: OnEnd) -> None:
    """Each group gets a process of its own, so a crash or a memory peak stays within it."""
    count, named = torch.cuda.device_count(), os.environ.get('CUDA_VISIBLE_DEVICES')
    gpus = named.split(',')[:count] if named else list(map(str, range(count)))
    workers = workers or len(gpus) or 1
    threads = os.environ.get('OMP_NUM_THREADS') or str(max(1, torch.get_num_threads() // workers))
    shared = dict(os.environ, LOCAL_WORLD_SIZE=str(workers), OMP_NUM_THREADS=threads)
    # Importing mmengine must not start CUDA in the server that the workers are forked from.
    os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'
    queue = deque(map(deque, groups))

    def take_groups(worker: int) -> None:
        own = dict(CUDA_VISIBLE_DEVICES=gpus[worker % len(gpus)]) if gpus else {}
        for units in iter_except(queue.popleft, IndexError):
            while units and not stop.signal:
                _run_in_one_process(units, shared | own, stop, on_end)

    with StopRequest().listening() as stop, ThreadPoolExecutor(workers) as pool:
        running = [pool.submit(take_groups, worker) for worker in range(workers)]
        while wait(running, timeout=0.2).not_done:
            for child in multiprocessing.active_children() if stop.signal else ():
                child.terminate()  # It saves its stream first.
    for future in running:
        future.result()
    if stop.signal:
        raise Stopped(stop.signal, 'Stopped, with the work saved. The same command goes on.')


def _run_in_one_process(
    units: deque[PlannedUnit], environment: dict[str, str], stop: StopRequest, on_end: OnEnd
) -> None:
    """Run `units` in one process, until none is left or the process has died."""
    with ProcessPoolExecutor(1, _context(), _prepare_process, (environment,)) as process:
        while units and not stop.signal:
            unit = units.popleft()
            try:
                on_end(unit, process.submit(run_unit, unit).result())
            except Stopped:
                on_end(unit, [])
            except BrokenProcessPool:
                if stop.signal:
                    unit.clear_error()
                elif not unit.done:
                    unit.fail(KILLED)
                    on_end(unit, [])
                return


def _context() -> BaseContext:
    if 'forkserver' not in multiprocessing.get_all_start_methods():  # Windows
        return multiprocessing.get_context('spawn')
    # Each runner's visualizer makes a figure, and importing matplotlib takes about a second.
    figures = ['matplotlib.figure', 'matplotlib.backends.backend_agg']
    multiprocessing.set_forkserver_preload([__name__, 'mmpretrain.models', *figures])
    return multiprocessing.get_context('forkserver')


def _prepare_process(environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(int(environment['OMP_NUM_THREADS']))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The sweep passes Ctrl-C on as SIGTERM.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)
