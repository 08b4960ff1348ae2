"""Dividing a job's time into steps, and each step's into phases."""

import time
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Protocol

from smhook.capture.recorder import Recorder

_MOST_SPANS = 10_000


class Phase(IntEnum):
    """What the training thread is doing. The numbers are stored in runs."""

    DATA_WAIT = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    SMHOOK = 4
    OTHER = 5


PHASE_NAMES = tuple(phase.name.lower() for phase in Phase)
# An enum's attributes are slow to look up, and these are needed on every step.
_DATA_WAIT, _OPTIMIZER = Phase.DATA_WAIT, Phase.OPTIMIZER
_SMHOOK, _OTHER = Phase.SMHOOK, Phase.OTHER
_COMPUTING = frozenset({Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER})


class DeviceClock(Protocol):
    """An accelerator's time, read from events in its queue of work. No method may wait for it."""

    def stamp(self) -> Any:
        """Queue an event. None if that cannot be done now."""

    def has_passed(self, stamp: Any) -> bool: ...

    def seconds(self, first: Any, second: Any) -> float:
        """The time between two stamps that have passed."""

    def allocated_bytes(self) -> float:
        """The memory that tensors hold on the device."""


#: Phase, start, seconds, the hook's own seconds among them, and the device's stamps at both ends.
Span = tuple[Phase, float, float, float, Any, Any]


class PhaseClock:
    """Every moment from the first mark on belongs to one phase of one step.

    A step's time ends with its update, or, if a wait for data comes next, where that begins:
    logging and checkpoints then count to the step that they are about.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.reset(is_running=False)

    def reset(self, is_running: bool) -> None:
        self.device: DeviceClock | None = None
        self._is_running = is_running
        self._phase = Phase.OTHER
        self._since: float | None = None
        self._own_before = 0.0
        self._stamp: Any = None
        self._has_carved = False
        self._spans: list[Span] = []
        #: How many spans are the open step's, once it has finished.
        self._cut: int | None = None

    def enter(self, phase: Phase) -> Phase:
        """Count time as `phase` from now on, and return the phase that it replaces."""
        previous, since = self._phase, self._since
        if not self._is_running:
            return previous
        # `recorder.clocks()`, spelled out: this is the profiler's hottest path.
        now, recorder = time.perf_counter(), self._recorder
        own = recorder.own_seconds + (now - recorder.own_since if recorder.own_since else 0.0)
        stamp = None if self.device is None else self._take_stamp(self.device)
        if since is not None:
            spans = self._spans
            spans.append((previous, since, now - since, own - self._own_before, self._stamp, stamp))
            if len(spans) > _MOST_SPANS:
                self._compact()
        self._phase, self._since, self._own_before, self._stamp = phase, now, own, stamp
        return previous

    def carve(self, phase: Phase, seconds: float) -> None:
        """Say afterwards that the first `seconds` since the last mark were `phase`."""
        if self._since is not None and seconds > 0:
            seconds = min(seconds, time.perf_counter() - self._since)
            self._spans.append((phase, self._since, seconds, 0.0, None, None))
            self._since += seconds
            self._has_carved = True

    def step_began(self) -> None:
        if self._since is None:
            self.enter(self._phase)

    def step_finished(self) -> None:
        spans = self._spans
        # An update that has only just been left needs no second mark.
        if not spans or spans[-1][0] is not _OPTIMIZER or self._has_carved:
            self.enter(self._phase)
        self._cut = len(self._spans)

    def take_step(self) -> list[Span]:
        """The spans of the step that is ending."""
        if self._cut is None:
            self.enter(self._phase)
        spans = self._spans
        cut = _end_of_step(spans, len(spans) if self._cut is None else self._cut)
        self._spans, self._cut = spans[cut:], None
        return spans[:cut]

    def give_up_device(self, error: Exception) -> None:
        self.device = None
        self._recorder.failed_in_background("timing the accelerator", error)

    def _take_stamp(self, device: DeviceClock) -> Any:
        try:
            return device.stamp()
        except Exception as error:
            self.give_up_device(error)
            return None

    def _compact(self) -> None:
        """A loop that marks phases and never ends a step must not fill the memory."""
        if self._cut is None:
            self._spans = _one_per_phase(self._spans)
        else:
            finished = _one_per_phase(self._spans[: self._cut])
            self._spans = finished + _one_per_phase(self._spans[self._cut :])
            self._cut = len(finished)


def _end_of_step(spans: Sequence[Span], finished: int) -> int:
    """The first wait for data after the step's last computation, else where it finished."""
    idle_from = finished
    while idle_from and spans[idle_from - 1][0] not in _COMPUTING:
        idle_from -= 1
    for index in range(idle_from or finished, len(spans)):
        if spans[index][0] is _DATA_WAIT:
            return index
        if spans[index][0] in _COMPUTING:
            break
    return finished


def totals(spans: Sequence[Span]) -> list[float]:
    """Seconds by phase, with the hook's own time taken out of the others.

    One more number follows: the `other` seconds that lead up to the last update, where gradients
    are clipped or all-reduced by hand.
    """
    seconds, hook, leading = [0.0] * (len(PHASE_NAMES) + 1), 0.0, 0.0
    for phase, _, length, own, _, _ in spans:
        if own > 0:
            if own > length:
                own = length
            hook += own
            length -= own
        seconds[phase] += length
        if phase is _OTHER:
            leading += length
        else:
            if phase is _OPTIMIZER:
                seconds[-1] = leading
            leading = 0.0
    seconds[_SMHOOK] += hook
    return seconds


def on_device(spans: Sequence[Span], device: DeviceClock) -> list[Span]:
    """The spans with the lengths that they had on the device."""
    return [
        (phase, start, device.seconds(first, last), own, None, None)
        for phase, start, _, own, first, last in spans
    ]


def _one_per_phase(spans: Sequence[Span]) -> list[Span]:
    joined: list[Span] = []
    start = spans[0][1] if spans else 0.0
    for phase, seconds in zip(Phase, totals(spans), strict=False):
        if seconds:
            joined.append((phase, start, seconds, 0.0, None, None))
            start += seconds
    return joined
