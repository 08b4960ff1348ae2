"""Asks for a look when the loss, the gradient norm or the learning rate leaves its course."""

import math

from smhook.capture.listener import Listener
from smhook.capture.looks import WATCHFUL
from smhook.capture.recorder import Recorder
from smhook.model.mode import Mode
from smhook.values import names
from smhook.values.step import Step

_LEAST_GAP = 0.3  # between logarithms
_BEYOND_USUAL = 2.0
_LEAST_LEAP, _LEAP = 0.4, 6.0  # between logarithms, and in jitters
_STILLED = 0.2  # of the usual jitter
_LEAST_JITTER = 0.05
_REST = 12  # steps
_RATE_FACTOR = 30.0
_TRAINING = (Mode.TRAIN, Mode.GLOBAL)


class Course:
    """A number's size from step to step, against its own recent noise and trend."""

    __slots__ = ("_fast", "_jitter", "_last", "_rest", "_slow", "_usual_gap", "_usual_jitter")

    def __init__(self, first: float) -> None:
        self._last = self._fast = self._slow = math.log(abs(first) + 1e-30)
        self._usual_gap = self._jitter = self._usual_jitter = 0.0
        #: Steps on which it only learns what is usual.
        self._rest = WATCHFUL

    def looks_for(self, value: float) -> int:
        """One if it has jumped, or begun to climb or fall.

        Two if it has lost its noise: it takes two to see that a batch repeats.
        """
        size = math.log(abs(value) + 1e-30)
        jump, self._last = abs(size - self._last), size
        rise = size - self._fast
        is_leap = rise > _LEAST_LEAP and rise > _LEAP * max(self._jitter, self._usual_jitter)
        fast = self._fast = self._fast + 0.3 * rise
        slow = self._slow = self._slow + 0.08 * (size - self._slow)
        jitter = self._jitter = self._jitter + 0.25 * (jump - self._jitter)
        self._usual_jitter += 0.02 * (jump - self._usual_jitter)
        gap, usual = abs(fast - slow), self._usual_gap
        if self._rest:
            self._rest -= 1
            self._usual_gap = max(gap, usual)
            return 0
        # It grows slowly, or a climb would raise the bar as it goes.
        self._usual_gap = usual * 1.02 + 1e-3 if gap > usual else usual * 0.997
        if jitter < _STILLED * self._usual_jitter and self._usual_jitter > _LEAST_JITTER:
            self._usual_jitter = jitter
            return 2
        if is_leap or (gap > _LEAST_GAP and gap > _BEYOND_USUAL * usual):
            self._rest = _REST
            return 1
        return 0


class Moves(Listener):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._courses: dict[str, Course] = {}
        self._rate_at_look = math.nan

    def attempt_began(self) -> None:
        self._courses, self._rate_at_look = {}, math.nan
        self._recorder.listeners.mute(self, not self._recorder.settings.health)

    def step_ended(self, step: Step) -> None:
        if step.mode not in _TRAINING:
            return
        numbers, looks = step.scalars, 0
        for name in (names.LOSS, names.GRADIENT_NORM):
            if math.isfinite(value := numbers.get(name, math.nan)):
                if course := self._courses.get(name):
                    looks = max(looks, course.looks_for(value))
                else:
                    self._courses[name] = Course(value)
        rate, before = numbers.get(names.LEARNING_RATE, math.nan), self._rate_at_look
        if rate > _RATE_FACTOR * before or before > _RATE_FACTOR * rate:
            looks = looks or 1
        if looks or step.blocks:
            self._rate_at_look = rate
        if looks:
            self._recorder.look_closely(looks)
