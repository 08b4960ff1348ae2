"""The profiler's data, as it comes back in a run's steps."""

from typing import NamedTuple

import numpy as np

from smhook.exceptions import TensorUnavailableForStep
from smhook.model.mode import Mode
from smhook.profiler import stored
from smhook.values.statistics import Floats
from smhook.values.step import Step

_MOST_AWAITED = 1000


class Place(NamedTuple):
    """Which step it was, without its data."""

    global_step: int
    mode: Mode
    mode_step: int
    worker: str

    @classmethod
    def of(cls, step: Step) -> "Place":
        return cls(step.global_step, step.mode, step.mode_step, step.worker)

    def as_step(self) -> Step:
        return Step(self.global_step, self.mode, self.mode_step, worker=self.worker)


class Timing(NamedTuple):
    place: Place
    #: In the order of `stored.TIMES`.
    seconds: tuple[float, ...]
    in_window: bool
    workers_started: bool


class Timings:
    """Takes steps in order, and gives each one's timing: the accelerator's, where there is one."""

    def __init__(self) -> None:
        self._awaited: dict[str, dict[int, Timing]] = {}

    def add(self, step: Step) -> list[Timing]:
        scalars, ready = step.scalars, []
        awaited = self._awaited.setdefault(step.worker, {})
        if stored.STEP in scalars:
            timing = Timing(
                Place.of(step),
                tuple(scalars[name] for name in stored.TIMES),
                stored.IN_WINDOW in scalars,
                stored.WORKERS_STARTED in scalars,
            )
            if stored.ON_DEVICE in scalars:
                awaited[step.global_step] = timing
                if len(awaited) > _MOST_AWAITED:
                    del awaited[next(iter(awaited))]
            else:
                ready.append(timing)
        if earlier := awaited.pop(int(scalars.get(stored.DEVICE_STEP, -1)), None):
            ready.append(earlier._replace(seconds=tuple(scalars[x] for x in stored.DEVICE_TIMES)))
        return ready


def read_columns(steps: list[Step], name: str) -> dict[str, Floats]:
    """The rows of one of `stored.COLUMNS` in these steps, by column."""
    columns = stored.COLUMNS[name]
    matrices = [np.empty((0, len(columns)))]
    for step in steps:
        try:
            if name in step.tensors:
                matrices.append(step.tensors[name][:, : len(columns)])
        except TensorUnavailableForStep:  # `max_bytes` has removed it
            continue
    return dict(zip(columns, np.concatenate(matrices).T, strict=True))


def loaded_batches(steps: list[Step]) -> tuple[Floats, Floats]:
    """The seconds that each batch took to load, and those of them in collate."""
    events = read_columns(steps, stored.EVENTS)
    is_batch = events["kind"] == stored.LOAD_BATCH
    return events["seconds"][is_batch], events["part"][is_batch]


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.3g} ms" if seconds < 0.1 else f"{1000 * seconds:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} minutes"
