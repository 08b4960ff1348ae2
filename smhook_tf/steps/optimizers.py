"""Reading an optimizer between steps: its learning rate, loss scale and accumulation."""

import weakref
from typing import Any

import keras
import tensorflow as tf

from smhook_tf import _private
from smhook_tf.tensors.backend import KerasVariable, dense, to_numpy, uncast


def number(value: Any) -> float:
    if isinstance(value, KerasVariable):
        value = uncast(value)
    if isinstance(value, tf.Variable | tf.Tensor):
        return float(to_numpy(dense(value)).item())
    return float(keras.ops.convert_to_numpy(value).item())


def innermost(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def batches_per_update(optimizer: Any) -> int:
    return getattr(innermost(optimizer), "gradient_accumulation_steps", None) or 1


def iterations(optimizer: Any) -> int:
    """How many batches it has been given, updates or not."""
    inner = innermost(optimizer)
    return int(number(_private.optional(inner, "batches_seen", inner.iterations)))


def will_update(optimizer: Any) -> bool:
    """False if Keras will only add the next gradients to its accumulators."""
    batches = batches_per_update(optimizer)
    return batches == 1 or (iterations(optimizer) + 1) % batches == 0


def accumulator(optimizer: Any, variable: Any) -> Any | None:
    inner = innermost(optimizer)
    if batches_per_update(optimizer) == 1 or not inner.built:
        return None
    return _private.accumulators(inner)[_private.index_of_variable(inner)(variable)]


def loss_scale(optimizer: Any) -> float | None:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return number(optimizer.dynamic_scale) if optimizer.built else optimizer.initial_scale
    return getattr(optimizer, "loss_scale_factor", None)


class LearningRates:
    """A schedule runs as a graph: op by op, it would cost more than all else on a quiet step."""

    def __init__(self) -> None:
        self._graphs: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()

    def read(self, optimizer: Any, is_compiled: bool) -> float:
        inner = innermost(optimizer)
        schedule = _private.optional(inner, "schedule")
        if not is_compiled or isinstance(schedule, KerasVariable):
            return number(inner.learning_rate)
        traced_for, graph = self._graphs.get(inner, (None, None))
        if traced_for is not schedule:
            weak = weakref.ref(inner)
            rate = tf.function(lambda: tf.convert_to_tensor(weak().learning_rate), autograph=False)  # type: ignore[union-attr]
            graph = rate.get_concrete_function()
            self._graphs[inner] = (schedule, graph)
        return number(graph())
