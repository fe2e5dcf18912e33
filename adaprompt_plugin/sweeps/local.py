"""Workers on this machine, one for each GPU."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress

import torch

from ..engine.stopping import Stopped, StopRequest
from .units import PlannedUnit
from .work import SILENT_END, run_unit

Ended = Callable[[PlannedUnit, list[str]], None]


def run_locally(groups: Sequence[Sequence[PlannedUnit]], workers: int | None, ended: Ended) -> None:
    """Each group gets a process of its own, so a crash or a memory peak stays within it."""
    gpus = _visible_gpus()
    workers = workers or len(gpus) or 1
    environment = dict(os.environ, LOCAL_WORLD_SIZE=str(workers))
    threads = int(os.environ.get('OMP_NUM_THREADS') or max(1, torch.get_num_threads() // workers))
    # Importing mmengine must not start CUDA in the server that the workers are forked from.
    os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'
    multiprocessing.set_forkserver_preload([__name__, 'mmpretrain.models'])
    queue = deque(deque(members) for members in groups)

    def work(number: int) -> None:
        own = dict(CUDA_VISIBLE_DEVICES=gpus[number % len(gpus)]) if gpus else {}
        while not stop.signal:
            try:
                units = queue.popleft()
            except IndexError:
                return
            while units and not stop.signal:
                _run_in_one_process(units, environment | own, threads, stop, ended)

    with StopRequest().listening() as stop, ThreadPoolExecutor(workers) as pool:
        running = [pool.submit(work, number) for number in range(workers)]
        while wait(running, timeout=0.2).not_done:
            for child in multiprocessing.active_children() if stop.signal else ():
                child.terminate()  # It saves its stream first.
    for worker in running:
        worker.result()
    if stop.signal:
        raise Stopped(stop.signal, 'Stopped, with the work saved. The same command goes on.')


def _run_in_one_process(
    units: deque[PlannedUnit],
    environment: dict[str, str],
    threads: int,
    stop: StopRequest,
    ended: Ended,
) -> None:
    """Takes from `units` until none is left, or the process has died."""
    context = multiprocessing.get_context('forkserver')
    with ProcessPoolExecutor(1, context, _prepare, (environment, threads)) as process:
        while units and not stop.signal:
            unit = units.popleft()
            try:
                warnings = process.submit(_run, unit).result()
            except BrokenProcessPool:
                if stop.signal:
                    unit.error_file.unlink(missing_ok=True)
                elif unit.state != 'done':
                    unit.fail(SILENT_END)
                    ended(unit, [])
                return
            ended(unit, warnings)


def _prepare(environment: dict[str, str], threads: int) -> None:
    os.environ.clear()
    os.environ.update(environment, OMP_NUM_THREADS=str(threads))
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The sweep passes Ctrl-C on.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _run(unit: PlannedUnit) -> list[str]:
    with suppress(Stopped):
        return run_unit(unit)
    return []


def _visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    named = os.environ.get('CUDA_VISIBLE_DEVICES')
    return named.split(',')[:count] if named else list(map(str, range(count)))
