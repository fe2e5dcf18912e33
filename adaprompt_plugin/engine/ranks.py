"""Several ranks: starting them, and waiting for each other without end unless one has died."""

import os
import subprocess
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import get_dist_info

from ..errors import UserError, require_choice

PATIENCE = timedelta(days=365)  # One rank may download, or finish days after another.


def start_process_group(launcher: str) -> None:
    """mmengine's own launchers need a GPU, and give every Slurm job the same port."""
    require_choice('launcher', launcher, ['pytorch', 'slurm'])
    needed, tool = (
        ('SLURM_PROCID', 'slurm_test.sh') if launcher == 'slurm' else ('RANK', 'dist_test.sh')
    )
    if needed not in os.environ:
        raise UserError(f'--launcher {launcher} found no {needed}. Start it with tools/{tool}.')
    if launcher == 'slurm':
        _read_slurm_environment()
    if torch.cuda.is_available():
        # Under --gpus-per-task each rank sees one GPU, whatever its local rank.
        torch.cuda.set_device(int(os.environ['LOCAL_RANK']) % torch.cuda.device_count())
    dist.init_process_group('nccl' if torch.cuda.is_available() else 'gloo', timeout=PATIENCE)


def _read_slurm_environment() -> None:
    env = os.environ
    env.update(
        RANK=env['SLURM_PROCID'], WORLD_SIZE=env['SLURM_NTASKS'], LOCAL_RANK=env['SLURM_LOCALID']
    )
    if 'MASTER_ADDR' not in env:
        nodes = env.get('SLURM_STEP_NODELIST') or env['SLURM_NODELIST']
        names = subprocess.check_output(['scontrol', 'show', 'hostnames', nodes], text=True)
        env['MASTER_ADDR'] = names.split()[0]
    step = 16 * int(env['SLURM_JOB_ID']) + int(env.get('SLURM_STEP_ID', 0))
    env.setdefault('MASTER_PORT', str(20000 + step % 12000))


class RankDied(UserError):
    def __init__(self) -> None:
        super().__init__('Another rank has died; see its error. Go on with --resume.')


class Ranks:
    """A roll call goes round all the time, and never holds up a rank that is working."""

    def __init__(self) -> None:
        self.rank, self.size = get_dist_info()
        # Not NCCL, which would wait by spinning on the GPU.
        self._group = dist.new_group(backend='gloo', timeout=PATIENCE) if self.size > 1 else None
        self._call: Any = None
        self._waiting = torch.zeros(1)

    def check(self) -> None:
        """Raise RankDied if one has."""
        if self.size > 1:
            self._answer(waiting=False)

    def wait(self) -> None:
        """Until every rank is waiting."""
        while self.size > 1 and not self._answer(waiting=True):
            time.sleep(0.05)

    def share(self, value: Any) -> Any:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            self.wait()
            dist.broadcast_object_list(box, group=self._group)
        return box[0]

    def _answer(self, waiting: bool) -> bool:
        if self._call is not None and not self._call.is_completed():
            return False
        try:
            if self._call is not None:
                self._call.wait()
                if self._waiting.item() == self.size:
                    self._call = None
                    return True
            self._waiting.fill_(waiting)
            self._call = dist.all_reduce(self._waiting, group=self._group, async_op=True)
        except RuntimeError as error:
            raise RankDied from error
        return False
