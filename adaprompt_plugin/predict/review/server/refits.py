"""Refitting in a thread of its own, so that no question has to wait for it."""

import threading
import traceback
from typing import Self

from ....utils.errors import UserError, first_line
from ..loop import ReviewLoop


class Refits:
    def __init__(self, review: ReviewLoop) -> None:
        self.count = 0  # It tells a page when to fetch the predictions again.
        self.failure: str | None = None
        self.first = threading.Event()  # It is set when the first fit has ended.
        self.pause = threading.Lock()  # No fit runs while another thread holds it.
        self._review, self._stopping, self._wanted = review, False, threading.Event()
        self._thread = threading.Thread(target=self._run, name='refits', daemon=True)

    def wake(self) -> None:
        self._wanted.set()

    def __enter__(self) -> Self:
        self.wake()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        # torch aborts the process if it ends in the middle of a fit.
        self._stopping = True
        self.wake()
        self._thread.join()

    def _run(self) -> None:
        while self._wanted.wait() and not self._stopping:
            self._wanted.clear()
            try:
                while self._review.refit_due and not self._stopping:
                    with self.pause:
                        self._review.refit()
                    self.count += 1
                self.failure = None
            except Exception as error:  # The user can go on answering, and each answer tries again.
                if not isinstance(error, UserError) and not self.failure:
                    traceback.print_exc()
                self.failure = first_line(error)
            self.first.set()
