"""An account of what a failing store cost."""

import threading
import time
from collections import Counter
from typing import Any

from smhook.values.step import Note

_NOTE_EVERY_SECS = 5.0


class Gaps:
    def __init__(self) -> None:
        #: How many steps were lost ("steps"), and how many lost their whole tensors ("tensors").
        self.totals: Counter[str] = Counter()
        self._unrecorded: dict[str, dict[str, Any]] = {}
        self._taken_at = -_NOTE_EVERY_SECS
        self._lock = threading.RLock()

    def add(self, lost: str, global_step: int, cause: BaseException) -> None:
        with self._lock:
            new = {"lost": lost, "first": global_step, "count": 0, "cause": str(cause)}
            gap = self._unrecorded.setdefault(lost, new)
            if gap.get("last") != global_step:
                gap["last"] = global_step
                gap["count"] += 1
                self.totals[lost] += 1

    def take(self, including_recent: bool) -> list[Note]:
        """The gaps not yet in the run. A lasting failure gives a note now and then, not a step."""
        is_time = including_recent or time.monotonic() - self._taken_at >= _NOTE_EVERY_SECS
        if not (self._unrecorded and is_time):
            return []
        with self._lock:
            gaps, self._unrecorded, self._taken_at = self._unrecorded, {}, time.monotonic()
        return [Note("gap", gap, gap["last"], time.time()) for gap in gaps.values()]

    def __str__(self) -> str:
        said = {"steps": "{} steps were lost", "tensors": "{} steps lost their whole tensors"}
        return " and ".join(said[lost].format(count) for lost, count in self.totals.items())
