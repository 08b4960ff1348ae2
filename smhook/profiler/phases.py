"""Dividing a job's time into steps, and each step's into phases."""

import functools
import time
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Protocol

from smhook.capture.recorder import Recorder

_MOST_NUMBERS = 30_000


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
_OPTIMIZER, _SMHOOK = int(Phase.OPTIMIZER), int(Phase.SMHOOK)
COMPUTING = (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)


class DeviceClock(Protocol):
    """An accelerator's time, read from events in its queue of work. No method may wait for it."""

    def stamp(self) -> Any:
        """Queue an event. None if that cannot be done now."""

    def has_passed(self, stamp: Any) -> bool: ...

    def seconds(self, first: Any, second: Any) -> float:
        """The time between two stamps that have passed."""

    def allocated_bytes(self) -> float:
        """The memory that tensors hold on the device."""


#: Three numbers a mark, end to end: the phase that begins, the time, and the time by a clock that
#: stands still while the hook works. A span reaches from one mark to the next.
FlatMarks = list[Any]
#: A step's phases in order, their marks and the one after, and a device's stamp for each or none.
Spans = tuple[bytes, FlatMarks, Sequence[Any]]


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
        self._marks: FlatMarks = []
        #: Those of the latest marks, as far back as all have one.
        self._stamps: list[Any] = []
        #: How many spans are the open step's, once it has finished.
        self._cut: int | None = None

    def enter(self, phase: Phase) -> Phase:
        """Count time as `phase` from now on, and return the phase that it replaces."""
        previous = self._phase
        if not self._is_running:
            return previous
        now, recorder = time.perf_counter(), self._recorder
        self._phase = phase
        self._marks.extend((phase, now, (recorder.own_since or now) - recorder.own_seconds))
        if self.device is not None:
            self._take_stamp(self.device)
        if len(self._marks) > _MOST_NUMBERS:
            self._compact()
        return previous

    def step_began(self) -> None:
        if not self._marks:
            self.enter(self._phase)

    def step_finished(self) -> None:
        marks = self._marks
        # An update that has only just been left needs no second mark.
        if len(marks) < 6 or marks[-6] != _OPTIMIZER:
            self.enter(self._phase)
        self._cut = len(self._marks) // 3 - 1

    def take_step(self) -> Spans:
        """The spans of the step that is ending."""
        if self._cut is None:
            self.enter(self._phase)
        marks = self._marks
        phases, self._cut = _of_one_step(bytes(marks[:-3:3]), self._cut), None
        end = 3 * len(phases)
        stamps = self._take_stamps(len(phases)) if self._stamps else ()
        spans = phases, marks[: end + 3], stamps
        del marks[:end]
        return spans

    def give_up_device(self, error: Exception) -> None:
        self.device, self._stamps = None, []
        self._recorder.failed_in_background("timing the accelerator", error)

    def _take_stamp(self, device: DeviceClock) -> None:
        try:
            stamp = device.stamp()
        except Exception as error:
            self.give_up_device(error)
            return
        if stamp is None:
            self._stamps = []
        else:
            self._stamps.append(stamp)

    def _take_stamps(self, spans: int) -> Sequence[Any]:
        stamps, marks = self._stamps, len(self._marks) // 3
        self._stamps = stamps[spans - marks :]
        return stamps[: spans + 1] if len(stamps) == marks else ()

    def _add_span(self, phase: int, seconds: float, own: float) -> None:
        """Put a span before the one that is under way."""
        current, start, outside = self._marks[-3:]
        self._marks[-3] = phase
        self._marks += (current, start + seconds, outside + seconds - own)

    def _compact(self) -> None:
        """One span a phase: a loop that marks phases and ends no step must not fill the memory."""
        marks, cut = self._marks, 3 * (self._cut or 0)
        self._marks, self._stamps = [self._phase, *marks[1:3]], []
        for part in (marks[: cut + 3], marks[cut:]):
            if self._cut is not None:
                self._cut = len(self._marks) // 3 - 1
            joined = totals(bytes(part[:-3:3]), part)
            own = (part[-2] - part[1]) - (part[-1] - part[2])
            for phase in Phase:
                if joined[phase]:
                    self._add_span(phase, joined[phase], own if phase is Phase.SMHOOK else 0.0)


@functools.lru_cache(maxsize=64)
def _of_one_step(phases: bytes, finished: int | None) -> bytes:
    """Up to the first wait for data after the step's last computation, else where it finished."""
    idle_from = finished = len(phases) if finished is None else finished
    while idle_from and phases[idle_from - 1] not in COMPUTING:
        idle_from -= 1
    for index in range(idle_from or finished, len(phases)):
        if phases[index] == Phase.DATA_WAIT:
            return phases[:index]
        if phases[index] in COMPUTING:
            break
    return phases[:finished]


@functools.lru_cache(maxsize=64)
def _before_update(phases: bytes) -> tuple[int, int]:
    """The marks at which the `other` time before the last update begins and ends."""
    end = max(phases.rfind(Phase.OPTIMIZER), 0)
    return len(phases[:end].rstrip(bytes([Phase.OTHER]))), end


def totals(phases: bytes, marks: FlatMarks) -> list[float]:
    """Seconds by phase. What the spans lack of their whole length is the hook's own time.

    One more number follows: the `other` seconds that lead up to the last update, where gradients
    are clipped or all-reduced by hand.
    """
    first, end = _before_update(phases)
    before_update = marks[3 * end + 2] - marks[3 * first + 2]
    by_phase = [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, before_update if before_update > 0.0 else 0.0]
    # A plain loop: between a framework's calls, built-ins are out of the CPU's cache, and slower.
    index, reached = 2, marks[2]
    for phase in phases:
        index += 3
        if (outside := marks[index]) > reached:
            by_phase[phase] += outside - reached
            reached = outside
    if (own := (marks[-2] - marks[1]) - (reached - marks[2])) > 0.0:
        by_phase[_SMHOOK] += own
    return by_phase


def totals_on_device(spans: Spans, device: DeviceClock) -> list[float]:
    """`totals`, with the lengths that the spans had on the device."""
    phases, marks, stamps = spans
    own_so_far = [now - outside for now, outside in zip(marks[1::3], marks[2::3], strict=True)]
    on_device: FlatMarks = [None, 0.0, 0.0]
    for index in range(len(phases)):
        length = device.seconds(stamps[index], stamps[index + 1])
        own = own_so_far[index + 1] - own_so_far[index]
        on_device += (None, on_device[-2] + length, on_device[-1] + max(length - own, 0.0))
    return totals(phases, on_device)
