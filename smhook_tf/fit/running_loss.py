"""A batch's own loss from a graph that only keeps the epoch's running mean."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import keras
import numpy as np

from smhook.adapter import Patches
from smhook_tf.framework import tf
from smhook_tf.optimizers import number
from smhook_tf.tensors.backend import to_numpy
from smhook_tf.watching.autograph import as_written

_ops = tf.raw_ops
_NOTHING = (0.0, -1.0)  # no count is negative


def loss_tracker(model: Any) -> Any | None:
    """The mean that the model reports as "loss". The user's own comes after Keras's."""
    means = [x for x in model.metrics if isinstance(x, keras.metrics.Mean) and x.name == "loss"]
    return means[-1] if means else None


class EmptiedMean:
    """Empties the mean for the length of a step, then puts back what it held.

    Taking the difference of two float32 totals would lose a digit for every tenfold of steps.
    The total ends as the same sum of the same two numbers, so Keras's figures do not change.
    """

    def __init__(self, tracker: Any, step: Callable[[Any], Any]) -> None:
        self._step = step
        self._sums = (tracker.total.value, tracker.count.value)
        self._zero = tf.zeros((), tracker.total.value.dtype)
        #: What the mean held, for as long as a graph has it emptied. That graph may fail.
        self._spare = tf.Variable(_NOTHING, dtype=self._zero.dtype, trainable=False)
        self._graph = tf.function(self._with_a_spare, autograph=False, reduce_retracing=True)

    def around(self, batch: Any, in_graph: bool) -> tuple[Any, float]:
        """The step's logs, with the running loss as Keras would give it, and the batch's loss.

        `in_graph` calls the step's graph from one that does the rest, at a fraction of the cost.
        """
        if not in_graph:
            logs, loss = self._emptied(batch, self._read())
            return logs, number(loss)
        try:
            logs, loss = self._graph(batch)
        except tf.errors.OpError:
            if (held := self._spare.numpy())[1] >= 0:
                self._spare.assign(_NOTHING)
                for variable, value in zip(self._sums, held, strict=True):
                    variable.assign(value)
            raise
        return logs, float(to_numpy(loss))

    def _with_a_spare(self, batch: Any) -> tuple[Any, Any]:
        held = self._read()
        with tf.control_dependencies([self._spare.assign(held)]):
            held = [tf.identity(value) for value in held]
        logs, loss = self._emptied(batch, held)
        with tf.control_dependencies([logs["loss"]]):
            self._spare.assign(_NOTHING)
        return logs, loss

    def _emptied(self, batch: Any, held: list[Any]) -> tuple[Any, Any]:
        with tf.control_dependencies(held):
            for variable in self._sums:
                _ops.AssignVariableOp(resource=variable.handle, value=self._zero)
        try:
            logs = self._step(batch)
        finally:
            for variable, value in zip(self._sums, held, strict=True):
                _ops.AssignAddVariableOp(resource=variable.handle, value=value)
        total, count = self._read()
        return {**logs, "loss": _ops.DivNoNan(x=total, y=count)}, logs["loss"]

    def _read(self) -> list[Any]:
        return [_ops.ReadVariableOp(resource=x.handle, dtype=x.dtype) for x in self._sums]


class OverheardMean:
    """For a step that the hook does not run: what the mean is given goes to a second one too.

    The second starts each batch empty. A graph that was traced while it listened goes on
    feeding it, so each mean keeps the same one for good.
    """

    _seconds: ClassVar[weakref.WeakKeyDictionary[Any, Any]] = weakref.WeakKeyDictionary()

    def __init__(self, patches: Patches, model: Any, tracker: Any) -> None:
        if tracker not in self._seconds:
            strategy = getattr(model, "distribute_strategy", None)
            with strategy.scope() if strategy else contextlib.nullcontext():
                self._seconds[tracker] = keras.metrics.Mean("batch_loss", tracker.dtype)
        self._second = self._seconds[tracker]
        self._second.reset_state()
        patches.wrap(tracker, "update_state", functools.partial(_tell, self._second))

    def loss(self) -> float | None:
        """None if the step was a graph that had been traced before."""
        return number(self._second.result()) if number(self._second.count) else None


@as_written
def _tell(second: Any, update_state: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    second.update_state(*args, **kwargs)
    return update_state(*args, **kwargs)


class EmptiedState:
    """As EmptiedMean, on JAX, where the mean is in the state that a step takes and returns."""

    def __init__(self, patches: Patches, model: Any, tracker: Any, function_name: str) -> None:
        variables = [id(variable) for variable in model.metrics_variables]
        self._places = [variables.index(id(x)) for x in (tracker.total, tracker.count)]
        self._loss: Any = None
        patches.wrap(model, function_name, self._around)

    def loss(self) -> float | None:
        return None if self._loss is None else number(self._loss)

    def _around(self, function: Callable[..., Any], state: Any, data: Any) -> Any:
        held = {place: state[-1][place] for place in self._places}
        emptied = [keras.ops.zeros_like(x) if at in held else x for at, x in enumerate(state[-1])]
        logs, state = function((*state[:-1], emptied), data)
        metrics = [held[at] + x if at in held else x for at, x in enumerate(state[-1])]
        self._loss, running = logs["loss"], keras.ops.divide_no_nan(*(metrics[at] for at in held))
        return {**logs, "loss": running}, (*state[:-1], metrics)


class MeanDifference:
    """The last resort: how much the mean's total grew, per example."""

    def __init__(self, tracker: Any) -> None:
        self._tracker = tracker
        self._before = self._read()

    def since(self) -> tuple[float, float] | None:
        """The loss, and how far the total's rounding may have moved it."""
        (total, count), (old_total, old_count) = self._read(), self._before
        if count <= old_count:
            return None
        rounding = float(np.spacing(np.abs(np.array(total, self._tracker.dtype))))
        return (total - old_total) / (count - old_count), rounding / (count - old_count)

    def _read(self) -> tuple[float, float]:
        return number(self._tracker.total), number(self._tracker.count)
