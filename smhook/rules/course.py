"""How numbers and the loss have changed over the later half of an attempt.

Sound training makes weights, logits and activations grow about in proportion to its length, or
slower. Measured against that length, a runaway looks the same in a run of any size.
"""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from smhook.capture.looks import WATCHFUL
from smhook.rules.context import Context
from smhook.values.step import Step

_SPACING = 1.15  # between the ages of the looks that are kept
_SETTLED = 100  # steps
_RUNAWAY_POWER = 3
_BRISK_FALL, _NEXT_TO_NOTHING = 0.1, 0.02  # of the loss


class Look(NamedTuple):
    step: int
    loss: float
    #: The largest values up to it, so that a rare batch is no growth the second time it comes.
    peaks: Mapping[str, float]


class Course:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._looks: deque[Look] = deque()
        self._first_step = 0
        #: How many steps the attempt has had.
        self.age = 0
        self._peaks: dict[str, float] = {}

    def add(self, step: Step, values: Mapping[str, float]) -> None:
        looks = self._looks
        if not looks:
            self._first_step = step.mode_step - 1
        self.age = max(step.mode_step - self._first_step, self.age)
        # A layer that has rested, as an expert may, has no past to be compared with.
        peaks = self._peaks = {name: max(x, self._peaks.get(name, 0)) for name, x in values.items()}
        if not looks or self.age >= _SPACING * self._age_at(looks[-1]):
            looks.append(Look(step.mode_step, self._context.level, peaks))
        while len(looks) > 1 and self._off_half(looks[1]) <= self._off_half(looks[0]):
            looks.popleft()

    @property
    def before(self) -> Look:
        """The look nearest to half-way."""
        return self._looks[0]

    def growth(self, name: str, value: float) -> float:
        return value / earlier if (earlier := self.before.peaks.get(name)) else 1.0

    def outgrows_the_run(self, name: str, value: float) -> bool:
        return self.growth(name, value) > self._lengthening

    def runs_away(self, name: str, value: float) -> bool:
        return self.growth(name, value) > self._lengthening**_RUNAWAY_POWER

    @property
    def is_steady(self) -> bool:
        """Whether growth would be for nothing. Early on, and as the loss drops, all things grow."""
        return self.age >= _SETTLED and not self.is_learning_fast

    @property
    def is_learning_fast(self) -> bool:
        return self._context.level < self.before.loss - _BRISK_FALL * abs(self.before.loss)

    @property
    def is_solved(self) -> bool:
        return 0 <= self._context.level < _NEXT_TO_NOTHING * self._context.untrained_loss

    def keep_watch(self, step: Step, is_rising: bool) -> None:
        """Early on, the usual looks are too far apart to see a runaway begin."""
        self._context.look_again(step, WATCHFUL if is_rising else max(WATCHFUL, self.age // 4))

    @property
    def _lengthening(self) -> float:
        return max(self.age / self._age_at(self.before), 2)

    def _off_half(self, look: Look) -> float:
        age = self._age_at(look)
        return abs(math.log(2 * age / self.age)) if age < self.age else math.inf

    def _age_at(self, look: Look) -> int:
        return look.step - self._first_step
