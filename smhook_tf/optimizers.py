"""Reading an optimizer between steps: its learning rate, loss scale and accumulation."""

import weakref
from collections.abc import Sequence
from typing import Any

import keras

from smhook_tf import _private
from smhook_tf.framework import tf
from smhook_tf.tensors.backend import KerasVariable, array_of, dense


def number(value: Any) -> float:
    return float(array_of(value).item())


def innermost(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def batches_per_update(optimizer: Any) -> int:
    return getattr(innermost(optimizer), "gradient_accumulation_steps", None) or 1


def iterations(optimizer: Any) -> int:
    """How many batches it has been given, updates or not."""
    inner = innermost(optimizer)
    return int(number(getattr(inner, _private.BATCHES_SEEN, inner.iterations)))


def will_update(optimizer: Any) -> bool:
    """False if Keras will only add the next gradients to its accumulators."""
    batches = batches_per_update(optimizer)
    return batches == 1 or (iterations(optimizer) + 1) % batches == 0


def accumulated(optimizer: Any, variables: Sequence[Any]) -> dict[int, Any]:
    """The gradients that wait for its next update, by the `id` of their variable."""
    inner = innermost(optimizer)
    sums, index_of = _private.accumulators, _private.index_of_variable(inner)
    return {id(x): dense(sums(inner)[index_of(x)]) for x in variables} if inner.built else {}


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
        schedule = getattr(inner, _private.SCHEDULE, None)
        if not is_compiled or isinstance(schedule, KerasVariable):
            return number(inner.learning_rate)
        traced_for, graph = self._graphs.get(inner, (None, None))
        if traced_for is not schedule:
            weak = weakref.ref(inner)
            rate = tf.function(lambda: tf.convert_to_tensor(weak().learning_rate), autograph=False)  # type: ignore[union-attr]
            graph = rate.get_concrete_function()
            self._graphs[inner] = (schedule, graph)
        return number(graph())
