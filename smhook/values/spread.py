"""What is usual for a number that comes on every step, such as a loss or a gradient norm."""

from collections import deque
from typing import NamedTuple

#: A spike can take some steps to build, so the latest are kept out of what is usual.
LAG = 6
_FORGET = 0.995


class Jump(NamedTuple):
    """A value, beside what was usual before it."""

    value: float
    level: float
    #: The most that it has lately risen above its level, and its mean change in a step.
    rise: float
    jitter: float

    @property
    def size(self) -> float:
        return self.value - self.level


class Spread:
    def __init__(self) -> None:
        self.count = 0
        self.first = self.level = self.rise = self.jitter = self._left = 0.0
        self._recent: deque[float] = deque()

    def add(self, value: float) -> float:
        """Take a finite value, and return how far it lies above the level."""
        self.count = count = self.count + 1
        self._recent.append(value)
        if count > LAG:
            before, self._left = self._left, self._recent.popleft()
            above = self._left - self.level
            self.level += 0.25 * above
            # A plain mean at first, or it would begin at 0 and make early noise look like a spike.
            self.jitter += max(0.06, 1 / (count - LAG)) * (abs(self._left - before) - self.jitter)
            self.rise = max(above, self.rise * _FORGET, self.jitter)
        elif count == 1:
            self.first = self.level = self._left = value
        return value - self.level

    @property
    def latest(self) -> Jump:
        return Jump(self._recent[-1], self.level, self.rise, self.jitter)

    @property
    def floor(self) -> float:
        """The level cannot fall below this, unless a value that is yet to come does."""
        return min(self.level, min(self._recent, default=self.level))
