"""Rounds that store only their scores are noted as they pass, and recorded together.

A round empties the processor's caches. After it, a step's usual way through the recorder would
take a tenth as long as a short round does.
"""

import time
from collections.abc import Callable, Iterable

from smhook.adapter.boosting.model import Score
from smhook.capture.recorder import Recorder

#: After this long a round takes the usual way, at which the listeners see those that passed.
_MOST_SECS = 0.25


class Passing:
    """Whatever reads the recorder's steps, or adds to one, first calls `catch_up`."""

    def __init__(
        self, recorder: Recorder, by_name: Callable[[Iterable[Score]], dict[str, float]]
    ) -> None:
        self._recorder, self._by_name, self._lock = recorder, by_name, recorder.commits.lock
        #: How many have ended in passing.
        self.count = 0
        self._left, self._until, self._mode = 0.0, 0.0, recorder.fixed_mode
        self._is_in_round = False
        self._passed: list[tuple[float, list[Score]]] = []

    def allow(self, rounds: float) -> None:
        """So many after the one that has just ended may pass."""
        recorder = self._recorder
        with self._lock:
            self._left, self._until = rounds, time.monotonic() + _MOST_SECS
            self._mode, recorder.catch_up = recorder.fixed_mode, self.catch_up

    def begin(self) -> bool:
        """False if the round has to take the usual way."""
        recorder = self._recorder
        with self._lock:
            is_unedited = recorder.selection.is_unedited and recorder.fixed_mode is self._mode
            self._is_in_round = self._left > 0 and is_unedited and time.monotonic() < self._until
            return self._is_in_round

    def end(self, scores: Iterable[Score]) -> bool:
        with self._lock:
            if not self._is_in_round:
                return False
            passed = (time.time(), list(scores))
            self._is_in_round = False
            self._left -= 1
            self.count += 1
            self._passed.append(passed)
            return True

    def catch_up(self) -> None:
        """From any thread. A round that is under way becomes the recorder's open step."""
        with self._lock:
            passed, is_in_round = self._passed, self._is_in_round
            self._passed, self._is_in_round, self._left = [], False, 0
            if passed or is_in_round:
                rows = [(at, self._by_name(scores)) for at, scores in passed]
                self._recorder.add_passed(rows, is_in_round)
            self._recorder.catch_up = None
