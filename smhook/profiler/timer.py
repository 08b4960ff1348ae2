"""The recording of one stretch of profiled steps."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from smhook.capture.backend import NUMPY
from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.model.info import Kind
from smhook.profiler import stored
from smhook.profiler.phases import PhaseClock, Span, on_device, totals
from smhook.profiler.system import ResidentMemory, Sampler

_BATCH_SECS = 1.0
_MEMORY_SECS = 0.01
#: Bounds what waits in memory when no step ends, or the accelerator never answers.
_MOST_ROWS, _MOST_STEPS_ON_DEVICE = 100_000, 1000

#: Gives the `load_batch` events since the last call, as rows of `stored.EVENTS`.
EventSource = Callable[[], Iterable[Sequence[float]]]


class StepTimer:
    """Stores each step's phases with the step, and events and samples about once a second."""

    def __init__(
        self, recorder: Recorder, sample_secs: float, sources: Sequence[EventSource]
    ) -> None:
        self.clock = PhaseClock(recorder)
        self.has_steps = False
        self._recorder = recorder
        self._sources = sources
        self._pid = os.getpid()
        self._epoch = time.time() - time.perf_counter()
        self._entries = [
            recorder.declare(name, Kind.TIMING)
            for name in (*stored.PHASES, stored.STEP, stored.START)
        ]
        self._memory_entry = recorder.declare(stored.MEMORY, Kind.TIMING)
        self._memory = ResidentMemory()
        self._memory_due = self._batch_due = 0.0
        self._rows: dict[str, deque[Sequence[float]]] = {
            name: deque(maxlen=_MOST_ROWS) for name in stored.COLUMNS
        }
        self._steps: list[tuple[int, list[Span]]] = []
        self._on_device: deque[tuple[int, list[Span]]] = deque(maxlen=_MOST_STEPS_ON_DEVICE)
        self._notes: list[tuple[str, dict[str, Any]]] = []
        self.sampler = Sampler(
            sample_secs, self._add_row, self._device_bytes, recorder.failed_in_background
        )

    def note(self, kind: str, data: dict[str, Any]) -> None:
        """Add a note to the next step that ends, where live rules see it too."""
        self._notes.append((kind, data))

    def store_step(self, step: OpenStep) -> float | None:
        """Add the step's phases to it, and return when it ended, since the epoch."""
        spans = self.clock.take_step()
        if not spans:
            return None
        self.has_steps = True
        seconds = totals(spans)
        seconds += (sum(seconds), spans[0][1] + self._epoch)
        scalar = step.scalar
        for entry, value in zip(self._entries, seconds, strict=True):
            scalar(entry, value)
        self._steps.append((step.global_step, spans))
        now = time.perf_counter()
        if now >= self._memory_due:
            self._memory_due = now + _MEMORY_SECS
            scalar(self._memory_entry, self._memory.read())
        if now >= self._batch_due or self._notes:
            self._batch_due = now + _BATCH_SECS
            self.store_batch(step)
        return seconds[-1] + seconds[-2]

    def store_batch(self, step: OpenStep) -> None:
        """Add all that has gathered to `step`."""
        while self._notes:
            kind, data = self._notes.pop(0)
            step.note(kind, **data)
        steps, self._steps = self._steps, []
        self._resolve_device_times(steps)
        events: list[Sequence[float]] = [
            (phase, start + self._epoch, seconds, self._pid, global_step, own)
            for global_step, spans in steps
            for phase, start, seconds, own, _, _ in spans
        ]
        for source in self._sources:
            events += source()
        for name, waiting in self._rows.items():
            rows = events if name == stored.EVENTS else _take_all(waiting)
            if rows:
                entry = self._recorder.declare(name, Kind.TIMING)
                step.capture([entry], [np.array(rows, np.float64)], NUMPY)

    def close(self) -> None:
        self.sampler.stop()
        self._memory.close()

    def _resolve_device_times(self, steps: list[tuple[int, list[Span]]]) -> None:
        device, waiting = self.clock.device, self._on_device
        if device is None:
            return
        for global_step, spans in steps:
            if all(span[4] is not None and span[5] is not None for span in spans):
                waiting.append((global_step, spans))
        try:
            while waiting and all(device.has_passed(span[5]) for span in waiting[0][1]):
                global_step, spans = waiting.popleft()
                self._add_row(stored.DEVICE, (global_step, *totals(on_device(spans, device))))
        except Exception as error:
            self.clock.device = None
            self._recorder.failed_in_background("timing the accelerator", error)

    def _add_row(self, name: str, row: Sequence[float]) -> None:
        self._rows[name].append(row)

    def _device_bytes(self) -> float:
        device = self.clock.device
        return math.nan if device is None else device.allocated_bytes()


def _take_all(rows: deque[Sequence[float]]) -> list[Sequence[float]]:
    """Safe while another thread appends."""
    return [rows.popleft() for _ in range(len(rows))]
