"""Starts several ranks, and lets them wait for each other for as long as all are alive."""

import math
import os
import subprocess
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import get_dist_info

from ..utils.errors import UserError, first_line, require_choice
from ..utils.log import info
from ..utils.signals import StopRequest

START_PATIENCE = timedelta(minutes=10)  # Every rank must have imported torch by then.
PATIENCE = timedelta(days=365)  # One rank may download, or finish days after another.
STOP_SECONDS = 20  # The other ranks may save this long. Launchers kill 30 s after their signal.
POLL_SECONDS = 0.05


def start_process_group(launcher: str) -> None:
    """mmengine's own launchers need a GPU, and give every Slurm job the same port."""
    require_choice('launcher', launcher, ['pytorch', 'slurm'])
    env = os.environ
    # A batch script has SLURM_PROCID too, but it is no step, and no other task would come.
    needed, tool = (
        ('SLURM_STEP_ID', 'slurm_test.sh') if launcher == 'slurm' else ('RANK', 'dist_test.sh')
    )
    if needed not in env:
        raise UserError(f'--launcher {launcher} found no {needed}. Start it with tools/{tool}.')
    if launcher == 'slurm':
        _read_slurm_environment()
    if gpus := torch.cuda.device_count() * torch.cuda.is_available():
        # Under --gpus-per-task each rank sees one GPU. mmengine indexes them by LOCAL_RANK too.
        env['LOCAL_RANK'] = str(int(env.get('LOCAL_RANK', 0)) % gpus)
        torch.cuda.set_device(int(env['LOCAL_RANK']))
    try:
        dist.init_process_group('gloo', timeout=START_PATIENCE)  # No tensor passes between GPUs.
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f'The ranks could not meet at {env.get("MASTER_ADDR")}:{env.get("MASTER_PORT")} '
            f'({first_line(error)}). Check MASTER_ADDR, MASTER_PORT and GLOO_SOCKET_IFNAME.'
        ) from error


def _read_slurm_environment() -> None:
    env = os.environ
    env.update(
        RANK=env['SLURM_PROCID'],
        WORLD_SIZE=env.get('SLURM_STEP_NUM_TASKS') or env['SLURM_NTASKS'],
        LOCAL_RANK=env['SLURM_LOCALID'],
    )
    if 'MASTER_ADDR' not in env:
        nodes = env.get('SLURM_STEP_NODELIST') or env['SLURM_NODELIST']
        names = subprocess.check_output(['scontrol', 'show', 'hostnames', nodes], text=True)
        env['MASTER_ADDR'] = names.split()[0]
    step = 16 * int(env['SLURM_JOB_ID']) + int(env['SLURM_STEP_ID'])
    env.setdefault('MASTER_PORT', str(20000 + step % 12000))


class RankDied(UserError):
    """Another rank has ended before this one was done with it."""


class Ranks:
    """Keeps an asynchronous all-reduce going, which never blocks a rank that is working.

    Each rank answers whether it is still working, and which signal has asked it to stop. Make
    this before anything that may fail: until then, a rank's death goes unnoticed.
    """

    def __init__(self, way_on: str = 'Go on with --resume.') -> None:
        self.rank, self.size = get_dist_info()
        self._on_death = f'Another rank has died; see its error. {way_on}'
        self._group: Any = None
        if self.size > 1:
            self._group = dist.new_group(backend='gloo', timeout=PATIENCE)
        self._call: Any = None
        self._answers = torch.zeros(2, dtype=torch.int32)

    def check(self, stop: StopRequest | None = None) -> None:
        """Raise RankDied if a rank has died. Another rank's signal is put in `stop`."""
        if self.size > 1:
            self._answer(working=True, stop=stop or StopRequest())

    def wait(self, stop: StopRequest | None = None) -> None:
        """Wait for every rank. After a signal, wait only for as long as saving may take."""
        stop, deadline = stop or StopRequest(), math.inf
        while self.size > 1 and not self._answer(working=False, stop=stop):
            if stop.signal:
                deadline = min(deadline, time.monotonic() + STOP_SECONDS)
            if time.monotonic() > deadline:
                return
            time.sleep(POLL_SECONDS)

    def finish(self, stop: StopRequest) -> None:
        """Wait, also after a signal: a launcher kills all ranks once the first has exited."""
        if self.size > 1 and not stop.signal:
            info('Rank 0 has finished its streams, and waits for the others.')
        try:
            self.wait(stop)
        except RankDied:
            if not stop.signal:
                raise

    def share(self, value: Any) -> Any:
        """Wait for every rank, and return the value of rank 0."""
        box = [value]
        if self.size > 1:
            self.wait()
            try:
                dist.broadcast_object_list(box, group=self._group)
            except RuntimeError as error:
                raise RankDied(self._on_death) from error
        return box[0]

    def _answer(self, working: bool, stop: StopRequest) -> bool:
        """Whether the last round found no rank working. If not, join the next."""
        if self._call is not None and not self._call.is_completed():
            return False
        call, self._call = self._call, None
        try:
            if call is not None:
                call.wait()
                any_working, number = self._answers.tolist()
                stop.ask(number)
                if not any_working:
                    return True
            self._answers = torch.tensor([working, stop.signal or 0], dtype=torch.int32)
            self._call = dist.all_reduce(
                self._answers, dist.ReduceOp.MAX, self._group, async_op=True
            )
        except RuntimeError as error:
            raise RankDied(self._on_death) from error
        return False
