"""The recording of one stretch of profiled steps."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from smhook.capture.backend import NUMPY
from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.profiler import stored
from smhook.profiler.phases import (
    DeviceClock,
    FlatMarks,
    PhaseClock,
    Spans,
    totals,
    totals_on_device,
)
from smhook.profiler.system import ResidentMemory, Sampler
from smhook.values.info import Kind
from smhook.values.statistics import Floats

_MEMORY_SECS = 0.01
#: Batches come this often at first, then less often: a reader fetches each one by itself.
_FIRST_BATCH_SECS = 0.5
#: These bound what waits in memory when no step ends, or the accelerator never answers.
_MOST_SAMPLES, _MOST_STEPS_ON_DEVICE = 100_000, 1000

#: Gives the `load_batch` events since the last call, as rows of `stored.EVENTS`.
EventSource = Callable[[], Floats]

_EVERY_STEP = (*stored.TIMES, stored.STEP, stored.START)


class StepTimer:
    """Stores each step's phases with the step, and events and samples in batches."""

    def __init__(
        self,
        recorder: Recorder,
        clock: PhaseClock,
        sample_secs: float,
        sources: Sequence[EventSource],
    ) -> None:
        self.has_steps = False
        self.workers_started_at = math.inf
        self._recorder = recorder
        self._clock = clock
        self._sources = sources
        self._began = time.perf_counter()
        self._epoch = time.time() - self._began
        for name in stored.NUMBERS:
            recorder.declare(name, Kind.TIMING)
        self._memory = ResidentMemory()
        self._memory_due = self._batch_due = 0.0
        # Flat, since containers that outlive their step would bring on garbage collections.
        self._ended_marks: FlatMarks = []
        #: Each ended step's number, and how many spans it has.
        self._ended_steps: list[int] = []
        self._samples: dict[str, deque[Sequence[float]]] = {
            name: deque(maxlen=_MOST_SAMPLES) for name in (stored.SYSTEM, stored.GPUS)
        }
        self._on_device: deque[tuple[int, Spans]] = deque(maxlen=_MOST_STEPS_ON_DEVICE)
        self._notes: list[tuple[str, dict[str, Any]]] = []
        self._last_batch: tuple[int, dict[str, Floats]] = (-1, {})
        self.sampler = Sampler(
            sample_secs,
            lambda name, row: self._samples[name].append(row),
            recorder.failed_in_background,
        )

    def note(self, kind: str, data: dict[str, Any]) -> None:
        """Add a note to the next step that ends, where rules see it."""
        self._notes.append((kind, data))

    def store_step(self, step: OpenStep) -> float | None:
        """Add the step's phases to it, and return when it ended, since the epoch."""
        phases, marks, _ = spans = self._clock.take_step()
        if not phases:
            return None
        self.has_steps = True
        start: float = marks[1]
        end: float = marks[-2]
        numbers = totals(phases, marks)
        numbers += (end - start, start + self._epoch)
        values = dict(zip(_EVERY_STEP, numbers))  # noqa: B905
        if self.workers_started_at < end:
            self.workers_started_at, values[stored.WORKERS_STARTED] = math.inf, 1.0
        if end >= self._memory_due:
            self._memory_due, values[stored.MEMORY] = end + _MEMORY_SECS, self._memory.read()
        if (device := self._clock.device) is not None:
            try:
                values |= self._device_times(step.global_step, spans, device)
                if end >= self._batch_due:
                    values[stored.DEVICE_MEMORY] = device.allocated_bytes()
            except Exception as error:
                self._clock.give_up_device(error)
        step.timings(values)
        self._ended_marks[-3:] = marks  # a step starts where the one before it ended
        self._ended_steps += (step.global_step, len(phases))
        if end >= self._batch_due or self._notes:
            period = max((end - self._began) / 10, _FIRST_BATCH_SECS)
            self._batch_due = end + min(period, self._recorder.settings.flush_secs / 2)
            self.store_batch(step)
        return end + self._epoch

    def store_batch(self, step: OpenStep) -> None:
        """Add all that has gathered to `step`."""
        notes, self._notes = self._notes, []
        for kind, data in notes:
            step.note(kind, **data)
        events = [self._take_spans(), *(source() for source in self._sources)]
        batch = {stored.EVENTS: np.vstack(events)}
        for name, waiting in self._samples.items():
            rows = [waiting.popleft() for _ in range(len(waiting))]
            batch[name] = np.array(rows, np.float64).reshape(-1, len(stored.COLUMNS[name]))
        earlier_step, earlier = self._last_batch
        if earlier_step == step.global_step:  # the last step can get two, and keeps only the later
            batch = {name: np.vstack([earlier[name], each]) for name, each in batch.items()}
        self._last_batch = (step.global_step, batch)
        step.timings({stored.BATCH: 1.0})
        for name, matrix in batch.items():
            if len(matrix):
                step.capture([self._recorder.declare(name, Kind.TIMING)], [matrix], NUMPY)

    def close(self) -> None:
        self.sampler.stop()
        self._memory.close()

    def _take_spans(self) -> Floats:
        """Those of the steps that have ended, as rows of `stored.EVENTS`."""
        marks, self._ended_marks = self._ended_marks, []
        ended, self._ended_steps = self._ended_steps, []
        phases, starts = np.frombuffer(bytes(marks[:-3:3]), np.uint8), np.array(marks[1::3])
        lengths = np.diff(starts)
        own = np.clip(lengths - np.diff(marks[2::3]), 0.0, lengths)
        steps = np.repeat(ended[::2], np.array(ended[1::2], int))
        pids = np.full(len(steps), os.getpid())
        return np.column_stack([phases, starts[:-1] + self._epoch, lengths, pids, steps, own])

    def _device_times(
        self, global_step: int, spans: Spans, device: DeviceClock
    ) -> dict[str, float]:
        """Queue this step, and give the oldest that the device has finished. It never waits."""
        waiting, values = self._on_device, {}
        if spans[-1]:
            waiting.append((global_step, spans))
            values[stored.ON_DEVICE] = 1.0
        if waiting and all(map(device.has_passed, reversed(waiting[0][1][-1]))):
            values[stored.DEVICE_STEP], spans = waiting.popleft()
            values.update(zip(stored.DEVICE_TIMES, totals_on_device(spans, device), strict=True))
        return values
