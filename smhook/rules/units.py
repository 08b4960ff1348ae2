"""Which units of an activation still respond to their input."""

import math
from collections import deque

import numpy as np

from smhook.capture.looks import WATCHFUL
from smhook.values.statistics import Array

#: Outputs beyond these bounds pass on less than 4% of the largest gradient.
RESPONSIVE = {
    "relu": (0.0, math.inf),
    "relu6": (0.0, 6.0),
    "tanh": (-0.98, 0.98),
    "sigmoid": (0.01, 0.99),
}
_EXAMPLES = 96  # a unit that fires for one example in twenty is seldom silent on so many
_FAIR_BATCH = 16


def responsive_share(values: Array, low: float, high: float, unit_axis: int) -> Array:
    """For each unit, the share of its values between the bounds. NaN is another rule's matter."""
    shares: Array = responsive_shares(values[None], low, high, unit_axis)[0]
    return shares


def responsive_shares(stack: Array, low: float, high: float, unit_axis: int) -> Array:
    """A row of `responsive_share` for each of a stack of outputs."""
    by_unit = stack.swapaxes(unit_axis % (stack.ndim - 1) + 1, -1)
    by_unit = by_unit.reshape(len(stack), -1, by_unit.shape[-1])
    flat: Array = np.add.reduce((by_unit <= low) | (by_unit >= high), 1, np.uint32)
    return 1 - flat / by_unit.shape[1]


class UnitWindow:
    """One activation's latest batches: as few as hold enough examples to call a unit dead."""

    def __init__(self) -> None:
        self._batches: deque[tuple[int, Array, int]] = deque()

    def add(self, shares: Array, examples: int, step: int = 0) -> Array:
        """Each unit's responsive share over the window.

        Where looks are far apart, old batches would hide a death for hundreds of steps. A fair
        batch is then left to give the first sign, and the looks that follow fill the window.
        """
        batches = self._batches
        if batches and self._has_changed(shares, examples):
            batches.clear()
        batches.append((max(examples, _EXAMPLES // 12), shares, step))
        total = sum(count for count, _, _ in batches)
        span = WATCHFUL * math.ceil(_EXAMPLES / examples) if examples >= _FAIR_BATCH else math.inf
        while total - batches[0][0] >= _EXAMPLES or step - batches[0][2] > span:
            total -= batches.popleft()[0]
        if len(batches) == 1:
            return shares
        return np.asarray(sum(count * each for count, each, _ in batches) / total)

    def _has_changed(self, shares: Array, examples: int) -> bool:
        """Earlier batches would hide a sudden death for some steps, and so misdate it."""
        before = self._batches[-1][1]
        active = np.count_nonzero(shares) / shares.size
        if before.shape != shares.shape or not active:
            return True
        earlier = np.count_nonzero(before) / before.size
        return examples >= _FAIR_BATCH and bool(active < 0.1 or earlier - active > 0.5)
