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
from smhook.profiler.phases import (
    DeviceClock,
    Phase,
    PhaseClock,
    Span,
    before_update,
    on_device,
    totals,
)
from smhook.profiler.system import ResidentMemory, Sampler

_MEMORY_SECS = 0.01
#: Batches come this often at first, then less often: a reader fetches each one by itself.
_FIRST_BATCH_SECS = 0.5
#: Converting a batch holds up its step, so a batch of very short steps is ended early.
_MOST_STEPS_IN_BATCH = 500
#: These bound what waits in memory when no step ends, or the accelerator never answers.
_MOST_SAMPLES, _MOST_STEPS_ON_DEVICE = 100_000, 1000

#: Gives the `load_batch` events since the last call, as rows of `stored.EVENTS`.
EventSource = Callable[[], Iterable[Sequence[float]]]


class StepTimer:
    """Stores each step's phases with the step, and events and samples in batches."""

    def __init__(
        self, recorder: Recorder, sample_secs: float, sources: Sequence[EventSource]
    ) -> None:
        self.clock = PhaseClock(recorder)
        self.has_steps = False
        self.workers_started_at = math.inf
        self._recorder = recorder
        self._sources = sources
        self._pid = os.getpid()
        self._began = time.perf_counter()
        self._epoch = time.time() - self._began
        self._entries = [
            recorder.declare(name, Kind.TIMING)
            for name in (*stored.TIMES, stored.STEP, stored.START)
        ]
        self._memory = ResidentMemory()
        self._memory_due = self._batch_due = 0.0
        self._samples: dict[str, deque[Sequence[float]]] = {
            name: deque(maxlen=_MOST_SAMPLES) for name in (stored.SYSTEM, stored.GPUS)
        }
        self._steps: list[tuple[int, list[Span]]] = []
        self._on_device: deque[tuple[int, list[Span]]] = deque(maxlen=_MOST_STEPS_ON_DEVICE)
        self._notes: list[tuple[str, dict[str, Any]]] = []
        self._last_batch: tuple[int, dict[str, list[Sequence[float]]]] = (-1, {})
        self.sampler = Sampler(
            sample_secs,
            lambda name, row: self._samples[name].append(row),
            recorder.failed_in_background,
        )

    def note(self, kind: str, data: dict[str, Any]) -> None:
        """Add a note to the next step that ends, where rules see it."""
        self._notes.append((kind, data))

    def store(self, step: OpenStep, name: str, value: float) -> None:
        step.scalar(self._recorder.declare(name, Kind.TIMING), value)

    def store_step(self, step: OpenStep) -> float | None:
        """Add the step's phases to it, and return when it ended, since the epoch."""
        spans = self.clock.take_step()
        if not spans:
            return None
        self.has_steps = True
        seconds = totals(spans)
        start, length = spans[0][1], sum(seconds)
        seconds += (before_update(spans), length, start + self._epoch)
        scalar = step.scalar
        for entry, value in zip(self._entries, seconds, strict=True):
            scalar(entry, value)
        if self.workers_started_at < start + length:
            self.workers_started_at = math.inf
            self.store(step, stored.WORKERS_STARTED, 1.0)
        now = time.perf_counter()
        if now >= self._memory_due:
            self._memory_due = now + _MEMORY_SECS
            self.store(step, stored.MEMORY, self._memory.read())
        is_batch_due = now >= self._batch_due or len(self._steps) >= _MOST_STEPS_IN_BATCH
        if self.clock.device is not None:
            try:
                self._store_device(step, spans, self.clock.device, is_batch_due)
            except Exception as error:
                self.clock.give_up_device(error)
        self._steps.append((step.global_step, spans))
        if is_batch_due or self._notes:
            period = max((now - self._began) / 10, _FIRST_BATCH_SECS)
            self._batch_due = now + min(period, self._recorder.settings.flush_secs / 2)
            self.store_batch(step)
        return start + length + self._epoch

    def store_batch(self, step: OpenStep) -> None:
        """Add all that has gathered to `step`."""
        notes, self._notes = self._notes, []
        for kind, data in notes:
            step.note(kind, **data)
        steps, self._steps = self._steps, []
        batches = {stored.EVENTS: [*self._events_of(steps), *self._events_of_loaders()]}
        for name, waiting in self._samples.items():
            batches[name] = [waiting.popleft() for _ in range(len(waiting))]
        earlier_step, earlier = self._last_batch
        if earlier_step == step.global_step:  # the last step can get two, and keeps only the later
            batches = {name: earlier[name] + rows for name, rows in batches.items()}
        self._last_batch = (step.global_step, batches)
        self.store(step, stored.BATCH, 1.0)
        for name, rows in batches.items():
            if rows:
                entry = self._recorder.declare(name, Kind.TIMING)
                step.capture([entry], [np.array(rows, np.float64)], NUMPY)

    def close(self) -> None:
        self.sampler.stop()
        self._memory.close()

    def _events_of(self, steps: list[tuple[int, list[Span]]]) -> list[Sequence[float]]:
        epoch, pid = self._epoch, self._pid
        kinds = {phase: float(phase) for phase in Phase}  # NumPy is slow to convert an enum
        return [
            (kinds[phase], start + epoch, seconds, pid, global_step, own)
            for global_step, spans in steps
            for phase, start, seconds, own, _, _ in spans
        ]

    def _events_of_loaders(self) -> list[Sequence[float]]:
        return [row for source in self._sources for row in source()]

    def _store_device(
        self, step: OpenStep, spans: list[Span], device: DeviceClock, with_memory: bool
    ) -> None:
        """Store the oldest step that the device has finished, without waiting for any."""
        waiting = self._on_device
        if all(span[4] is not None and span[5] is not None for span in spans):
            waiting.append((step.global_step, spans))
            self.store(step, stored.ON_DEVICE, 1.0)
        if waiting and all(device.has_passed(span[5]) for span in waiting[0][1]):
            global_step, spans = waiting.popleft()
            spans = on_device(spans, device)
            self.store(step, stored.DEVICE_STEP, global_step)
            times = (*totals(spans), before_update(spans))
            for name, value in zip(stored.DEVICE_TIMES, times, strict=True):
                self.store(step, name, value)
        if with_memory:
            self.store(step, stored.DEVICE_MEMORY, device.allocated_bytes())
