"""Stopping a run cleanly between two batches when a signal arrives."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Slurm sends SIGTERM, or the one named in --signal. submitit names SIGUSR2. A closing
# terminal sends SIGHUP. Windows has none of those three, but SIGBREAK.
NAMES = ('SIGHUP', 'SIGINT', 'SIGTERM', 'SIGUSR1', 'SIGUSR2', 'SIGBREAK')
SIGNALS = tuple(getattr(signal, name) for name in NAMES if hasattr(signal, name))


class Stopped(SystemExit):
    """The run ended early and saved its work. The exit status is the shell's for that signal."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(128 + number)
        self.signal = number
        self.message = message

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        return type(self), (self.signal, self.message)


class StopRequest:
    """Records the first signal that arrives while `listening`. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._interrupted = False

    def ask(self, number: int) -> None:
        if number and not self.signal:
            self.signal = number

    def raise_if_asked(self, advice: str = '.') -> None:
        if self.signal:
            raise Stopped(self.signal, f'Stopped by {signal.Signals(self.signal).name}{advice}')

    @contextmanager
    def listening(self) -> Iterator['StopRequest']:
        allowed = set(SIGNALS if threading.current_thread() is threading.main_thread() else ())
        hangup = getattr(signal, 'SIGHUP', None)
        if hangup and signal.getsignal(hangup) is signal.SIG_IGN:  # Under nohup the run goes on.
            allowed.discard(hangup)
        before = {number: signal.signal(number, self._note) for number in allowed}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)  # None if set outside Python.

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
        self.ask(number)
