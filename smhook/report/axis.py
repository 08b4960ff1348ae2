"""The axis that all plots share: training steps, and the time at which each was reached."""

import numpy as np

from smhook.model.mode import Mode
from smhook.reader.journal import Integers
from smhook.reader.timeline import Timeline
from smhook.report.thinning import bucket_starts
from smhook.values.statistics import Array, Floats

_MODES = (Mode.TRAIN, Mode.GLOBAL, Mode.EVAL, Mode.PREDICT)
_CLOCK_POINTS = 500


class Axis:
    """A step of another mode lies at the last training step before it."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        #: Those that the run has. The first is the one that the axis counts.
        self.modes = [x for x in _MODES if (timeline.modes == x.value).any()] or [Mode.TRAIN]
        self._is_counted = timeline.modes == self.modes[0].value
        #: Where each of the timeline's steps lies.
        self.steps: Integers = np.where(self._is_counted, timeline.mode_steps, self._last_trained())

    def in_mode(self, mode: Mode) -> Array:
        return np.asarray(self.timeline.in_mode(Mode.GLOBAL) & (self.timeline.modes == mode.value))

    def step_at(self, mode: Mode, step: int, global_step: int) -> int:
        if mode is self.modes[0] or not len(self.steps):
            return step
        after = self.timeline.global_steps.searchsorted(global_step, "right")
        return int(self.steps[max(int(after) - 1, 0)])

    def clock(self) -> dict[str, list[float]]:
        """Seconds since the first step, at some of the steps. No time passes between attempts."""
        times, attempts = np.zeros((2, len(self.steps)))
        for view in reversed(self.timeline.views):
            places = self.timeline.global_steps.searchsorted(view.global_steps)
            times[places], attempts[places] = view.rows["wall_time"], view.journal.attempt
        pauses = np.diff(times, prepend=times[:1]).clip(min=0)
        seconds = np.cumsum(pauses * (np.diff(attempts, prepend=attempts[:1]) == 0))
        places = np.flatnonzero(self._is_counted)
        places = np.union1d(places[bucket_starts(len(places), _CLOCK_POINTS)], places[-1:])
        return {"steps": self.steps[places].tolist(), "seconds": seconds[places].round(4).tolist()}

    def _last_trained(self) -> Integers:
        """That step may not have been saved, so the other modes' steps are counted off."""
        timeline = self.timeline
        trained = timeline.global_steps + 1 - sum(map(self._done, self.modes[1:]))
        total = timeline.position.mode_steps[self.modes[0]]
        following = np.where(self._is_counted, timeline.mode_steps, total)
        at_most = np.minimum.accumulate(following[::-1])[::-1]
        return np.asarray(np.maximum(trained.clip(self._done(self.modes[0]), at_most) - 1, 0))

    def _done(self, mode: Mode) -> Integers:
        counts = np.where(self.timeline.modes == mode.value, self.timeline.mode_steps + 1, 0)
        return np.maximum.accumulate(counts)


def firsts(steps: Integers) -> Integers:
    """Where each run of equal steps begins. Such a run is one evaluation."""
    return np.flatnonzero(np.diff(steps, prepend=-1))


def means(values: Floats, known: Array, starts: Integers) -> tuple[Floats, Array]:
    """The mean of each run's known values along the first axis, and whether it has any."""
    if len(starts) == len(values):
        return values, known
    counts = np.add.reduceat(known, starts, dtype=np.int64)
    with np.errstate(all="ignore"):
        return np.add.reduceat(np.where(known, values, 0.0), starts) / counts, counts > 0
