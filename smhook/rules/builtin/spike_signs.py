"""The shapes of a spike. Its probe and its rule both go by these."""

import math
from statistics import median
from typing import Generic, NamedTuple, TypeVar

from smhook.values.spread import Jump

Place = TypeVar("Place")

#: A gradient norm surges if it is so many times the most that it has lately been.
SURGE = 10.0
STRETCH = 16


def is_steady(level: float, jitter: float) -> bool:
    """Noise this small beside the loss is a mean over many examples, so it has no long tail.

    A loss below 0, such as a density's, has no size to hold its noise against.
    """
    return jitter < 0.15 * level


def stands_out(
    loss: Jump, untrained: float, threshold: float = 3.0, is_lenient: bool = True
) -> bool:
    """Whether a loss has left its noise, by an amount that matters beside what was learnt.

    It `is_lenient` where a few rows stand apart, or may yet be found to.
    """
    size, learnt = loss.size, abs(untrained - loss.level)
    if size <= 0.2 * abs(loss.level):
        return False
    if is_steady(loss.level, loss.jitter):
        noise = max(loss.rise, (2 if is_lenient else 3) * loss.jitter)
        return size > max(threshold / 1.5 * noise, 0.1 * learnt)
    return size > max(threshold * loss.rise, 0.3 * min(learnt, abs(untrained)))


class Stretch(NamedTuple):
    """Medians, which no single batch moves."""

    loss: float
    norm: float
    jitter: float
    rate: float


class Climb(Generic[Place]):
    """A loss that leaves its best too slowly for any one step to stand out."""

    def __init__(self) -> None:
        self.best = self.now = Stretch(math.inf, math.nan, 0.0, math.nan)
        #: Where the first of the stretches began that have all been above the best one's noise.
        self.began: Place | None = None
        self._losses: list[float] = []
        self._norms: list[float] = []
        self._place: Place | None = None

    @property
    def wants_place(self) -> bool:
        return not self._losses

    def add(self, loss: float, norm: float = math.nan, place: Place | None = None) -> bool:
        """Returns whether a stretch is full, so that it is time for `has_climbed`."""
        if not self._losses:
            self._place = place
        self._losses.append(loss)
        self._norms.append(norm)
        return len(self._losses) == STRETCH

    def has_climbed(self, untrained: float, jitter: float, rate: float = math.nan) -> bool:
        """Ends the stretch. True if it and the one before have lost some of what was learnt."""
        norms = [each for each in self._norms if math.isfinite(each)] or [math.nan]
        before, self.now = self.now, Stretch(median(self._losses), median(norms), jitter, rate)
        self._losses, self._norms = [], []
        if self.now.loss < self.best.loss:
            self.best = self.now
        best = self.best
        if self.now.loss <= best.loss + best.jitter:
            self.began = None
            return False
        self.began = self._place if self.began is None else self.began
        share = 0.15 if is_steady(best.loss, best.jitter) else 0.5
        least = max(share * (untrained - best.loss), 0.15 * abs(best.loss), 2 * best.jitter)
        return min(before.loss, self.now.loss) - best.loss > least
