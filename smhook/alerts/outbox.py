"""A thread for each receiver, so that a dead one holds up neither training nor the others."""

import functools
import os
import queue
import threading
import time
from collections.abc import Callable

from smhook._messages import log

PATIENCE_SECS = 4.0
#: A receiver that has used up the patience gets none for this long, or each fold would wait.
_IMPATIENT_SECS = 60.0

_outboxes: list[tuple[int, "Outbox"]] = []


class Outbox:
    """Runs what is put into `jobs`, in order. It lasts as long as the process."""

    def __init__(self, name: str) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._warn = functools.cache(functools.partial(log.warning, "smhook: %s %s.", name))
        self._impatient_until = 0.0
        threading.Thread(target=self._work, name="smhook-alerts", daemon=True).start()
        _outboxes.append((os.getpid(), self))

    def wait(self, deadline: float) -> None:
        if time.monotonic() >= self._impatient_until:
            self.jobs.put((done := threading.Event()).set)
            if not done.wait(max(deadline - time.monotonic(), 0.05)):
                self._impatient_until = deadline + _IMPATIENT_SECS
                self._warn("has not taken a message yet, and is waited for no longer")

    def _work(self) -> None:
        while True:
            try:
                self.jobs.get()()
            except Exception as error:  # whose text may hold the URL
                self._warn(f"did not take a message ({type(error).__name__})")


def wait_for_all() -> None:
    """Give this process's messages a few seconds to go out."""
    deadline = time.monotonic() + PATIENCE_SECS
    for pid, outbox in list(_outboxes):
        if pid == os.getpid():
            outbox.wait(deadline)
