"""A hook that brings trouble on a run at a chosen batch, and notes what each rank played."""

import json
import os
import resource
import select
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

from mmengine.hooks import Hook
from torch.distributed import distributed_c10d

DEADLINE = 180  # Seconds. Only a failing test waits this long.


def wait_for(condition, what):
    """The first true value of `condition`."""
    deadline = time.monotonic() + DEADLINE
    while not (value := condition()):
        assert time.monotonic() < deadline, f'Gave up waiting for {what}.'
        time.sleep(0.05)
    return value


class Trouble:
    """The test's side. It talks to the hook through files, so any launcher may stand between."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.plan()
        hook = 'default_hooks.trouble'
        self.overrides = {f'{hook}.type': 'trouble.TroubleHook', f'{hook}.folder': str(folder)}
        self.flags = ['--cfg-options', *(f'{k}={v}' for k, v in self.overrides.items())]

    def plan(self, *events):
        """Each event is (rank, batch of that run, method of the hook, *its arguments).

        It happens once. What was noted so far is forgotten.
        """
        for path in self.folder.iterdir():
            path.unlink()
        (self.folder / 'plan.json').write_text(json.dumps(events))

    def held(self, count=1, alive=lambda: True):
        """The ids of the processes that are held, once there are so many."""

        def enough():
            assert alive(), 'The job ended before it was held.'
            ids = [int(path.suffix[1:]) for path in sorted(self.folder.glob('held.*'))]
            return len(ids) >= count and ids

        return wait_for(enough, f'{count} held processes')

    def release(self):
        (self.folder / 'release').touch()

    def played(self, rank=0):
        """(domain, row) of each image that the rank has played."""
        path = self.folder / f'played.{rank}'
        lines = path.read_text().splitlines() if path.exists() else []
        return [tuple(map(int, line.split())) for line in lines]


class TroubleHook(Hook):
    def __init__(self, folder):
        self.folder = Path(folder)
        self.events = json.loads((self.folder / 'plan.json').read_text())
        self.noting, self.batches_to_live, self.delay = True, None, 0

    def before_test_iter(self, runner, batch_idx, data_batch=None):
        time.sleep(self.delay)
        if self.batches_to_live is not None:
            self.batches_to_live -= 1
            if self.batches_to_live < 0:
                time.sleep(DEADLINE)
        for number, (rank, batch, name, *arguments) in enumerate(self.events):
            if (rank, batch) == (runner.rank, batch_idx) and self._first_time(number):
                getattr(self, name)(*arguments)
                break
        if self.noting:
            with (self.folder / f'played.{runner.rank}').open('a') as file:
                file.writelines(f'{domain} {row}\n' for domain, row, _ in data_batch['samples'])

    def before_run(self, runner):
        for rank, batch, name, *arguments in self.events:
            if (rank, batch) == (runner.rank, 'start'):
                getattr(self, name)(*arguments)

    def _first_time(self, number):
        try:
            (self.folder / f'happened.{number}').touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def hold(self, release='release'):
        """Until the test releases it, or a signal comes. That goes to the run's own handler."""
        woken, waker = os.pipe()
        os.set_blocking(waker, False)
        before = signal.set_wakeup_fd(waker)
        (self.folder / f'held.{os.getpid()}').touch()
        released = (self.folder / release).exists
        wait_for(lambda: released() or select.select([woken], [], [], 0)[0], 'release')
        signal.set_wakeup_fd(before)
        if not released():
            time.sleep(2)  # As a real batch would. A launcher that kills at once then shows.

    def dawdle(self, seconds):
        """Before each batch from here on."""
        self.delay = seconds

    def hang(self):
        (self.folder / f'held.{os.getpid()}').touch()
        time.sleep(DEADLINE)

    def signal(self, name):
        signal.raise_signal(signal.Signals[name])

    def fail(self, message):
        raise OSError(message)

    def kill_after(self, seconds):
        """Wherever the run then is, but before the second batch from here."""
        threading.Timer(seconds, self.signal, ['SIGKILL']).start()
        self.batches_to_live = 1

    def kill_while_writing(self):
        os.fsync = lambda _descriptor: self.signal('SIGKILL')

    def fill_disk(self):
        """No file can grow past a kilobyte, so that writes fail half-way."""
        self.noting = False
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))

    def shorten_timeouts(self, seconds):
        distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))
