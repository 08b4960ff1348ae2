"""Which units of an activation still respond to their input."""

import functools
import math
from collections import deque

import numpy as np

from smhook.values.statistics import Array

#: Outputs beyond these bounds pass on less than 4% of the largest gradient.
RESPONSIVE = {
    "relu": (0.0, math.inf),
    "relu6": (0.0, 6.0),
    "tanh": (-0.98, 0.98),
    "sigmoid": (0.01, 0.99),
}
_EXAMPLES = 96  # a unit that fires for one example in twenty is seldom silent on so many


def responsive_share(values: Array, low: float, high: float, unit_axis: int) -> Array:
    """For each unit, the share of its values between the bounds. NaN is another rule's matter."""
    by_unit = values.swapaxes(unit_axis, -1).reshape(-1, values.shape[unit_axis])
    is_flat = (by_unit <= low) | (by_unit >= high)
    shares: Array = np.add.reduce(~is_flat, 0, np.uint32) / len(by_unit)
    return shares


class UnitWindow:
    """One activation's latest batches: as few as hold enough examples to call a unit dead."""

    def __init__(self) -> None:
        #: Each batch's weight, and its shares times that.
        self._batches: deque[tuple[int, Array]] = deque()
        self._total = 0
        #: The share of the units that responded at all in the latest.
        self._active = 0.0

    def add(self, shares: Array, examples: int) -> Array:
        """Each unit's responsive share over the window."""
        batches, weight = self._batches, max(examples, _EXAMPLES // 12)
        before, self._active = self._active, np.count_nonzero(shares) / shares.size
        # Earlier batches would hide a sudden death for some steps, and so misdate it.
        has_died = examples >= 16 and (self._active < 0.1 or before - self._active > 0.5)
        if has_died or not self._active or (batches and batches[-1][1].shape != shares.shape):
            batches.clear()
            self._total = 0
        batches.append((weight, weight * shares))
        self._total += weight
        while self._total - batches[0][0] >= _EXAMPLES:
            self._total -= batches.popleft()[0]
        return np.asarray(functools.reduce(np.add, [each for _, each in batches]) / self._total)
