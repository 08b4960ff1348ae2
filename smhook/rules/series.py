"""A noisy series of any length, and whether it has fallen."""

import math
from typing import NamedTuple

import numpy as np

_MOST_POINTS = 512
_SURE = 3.0  # standard errors


class Series:
    """A series of any length in bounded memory: neighbours are averaged as it grows."""

    def __init__(self) -> None:
        self.first: list[float] = []
        self.points: list[float] = []
        self.count = 0
        self.width = 1
        self._sum = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        if self.count <= 16:
            self.first.append(value)
        self._sum += value
        if self.count % self.width == 0:
            points = self.points
            points.append(self._sum / self.width)
            self._sum = 0.0
            if len(points) == _MOST_POINTS:
                self.points = [(a + b) / 2 for a, b in zip(points[::2], points[1::2], strict=True)]
                self.width *= 2


class Stretch(NamedTuple):
    mean: float
    steps: int


class Course:
    """A series's last quarter against its beginning, and the noise that both carry."""

    def __init__(self, series: Series) -> None:
        points = np.array(series.points)
        span = max(len(points) // 4, 1)
        steps = span * series.width
        self.late = Stretch(points[-span:].mean(), steps)
        self.before = Stretch(points[-2 * span : -span].mean(), steps)
        #: Ever longer beginnings: a loss may do all its falling in a few steps, or very slowly.
        self.starts = [Stretch(sum(series.first[:n]) / n, n) for n in (1, 4, 16) if n < steps]
        self.starts.append(Stretch(points[:span].mean(), steps))
        median_fall = float(np.median(points[:span]) - np.median(points[-span:]))
        #: From the first quarter to the last: of the mean, or of the median if that is more. A few
        #: huge values, such as the sums over long batches, can hide it from the mean.
        self.fall = max(self.starts[-1].mean - self.late.mean, median_fall)
        #: The deviation of one step's value, from differences, which a trend does not inflate.
        self.noise = math.sqrt(np.square(np.diff(points[-2 * span :])).mean() / 2 * series.width)

    @property
    def has_risen(self) -> bool:
        return self.late.mean - self.starts[-1].mean > _SURE * self.error(self.starts[-1])

    def error(self, start: Stretch) -> float:
        """The standard error of the fall since `start`."""
        return self.noise * math.sqrt(1 / start.steps + 1 / self.late.steps)

    def has_fallen_from(self, start: Stretch, least_share: float) -> bool:
        fall = start.mean - self.late.mean
        return fall > max(least_share * abs(start.mean), _SURE * self.error(start))
