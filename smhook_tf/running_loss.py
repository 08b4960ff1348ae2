"""A batch's own loss from a graph that only keeps the epoch's running mean."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from smhook_tf.optimizers import number

_ops = tf.raw_ops


def loss_tracker(model: Any) -> Any | None:
    """The mean that the model reports as "loss". The user's own comes after Keras's."""
    means = [x for x in model.metrics if isinstance(x, keras.metrics.Mean) and x.name == "loss"]
    return means[-1] if means else None


class EmptiedMean:
    """Empties the mean for the length of a step, then puts back what it held.

    Taking the difference of two float32 totals would lose a digit for every tenfold of steps.
    The total ends as the same sum of the same two numbers, so Keras's figures do not change.
    """

    def __init__(self, tracker: Any) -> None:
        self._handles = (tracker.total.value.handle, tracker.count.value.handle)
        self._dtype = tf.as_dtype(tracker.dtype)
        self._zero = tf.zeros((), self._dtype)

    def around(self, step: Callable[[], Any]) -> tuple[Any, float]:
        """The step's logs, with the running loss as Keras would give it, and the batch's loss."""
        held = self._read()
        for handle in self._handles:
            _ops.AssignVariableOp(resource=handle, value=self._zero)
        try:
            logs = step()
        finally:
            for handle, value in zip(self._handles, held, strict=True):
                _ops.AssignAddVariableOp(resource=handle, value=value)
        total, count = self._read()
        return {**logs, "loss": _ops.DivNoNan(x=total, y=count)}, number(logs["loss"])

    def _read(self) -> list[Any]:
        return [_ops.ReadVariableOp(resource=x, dtype=self._dtype) for x in self._handles]


class MeanDifference:
    """For a step that cannot be wrapped: how much the mean's total grew, per example."""

    def __init__(self, tracker: Any) -> None:
        self._tracker = tracker
        self._before = self._read()

    def since(self) -> float | None:
        (total, count), (old_total, old_count) = self._read(), self._before
        return (total - old_total) / (count - old_count) if count > old_count else None

    def _read(self) -> tuple[float, float]:
        return number(self._tracker.total), number(self._tracker.count)
