"""Noting the tensors that a step makes, as it is traced or as it runs eagerly.

A Watch only takes references. It adds nothing to the computation, unless asked to follow
gradients through the layers.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import keras
import tensorflow as tf

from smhook_tf.backend import TENSOR_TYPES, tensors_in
from smhook_tf.cluster import has_other_workers, replica_index
from smhook_tf.patching import wrap_method
from smhook_tf.sightings import Role, Sighting

_FILLED_IN_BY_KERAS = {"training", "mask", "query_mask", "key_mask", "value_mask"}
_IN_INNER_GRAPH = "it is made in an inner graph (a loop, a condition or a nested tf.function)"
_IN_RECURRENCE = "it is made once for each time step, inside a recurrent layer"
_VARIABLES = (keras.Variable, tf.Variable)


class _Thread(threading.local):
    """Each replica of a strategy runs the step on a thread of its own."""

    def __init__(self) -> None:
        self.layers: list[Any] = []
        self.in_backward = False


_unwatched: list[None] = []


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Run the user's own graph: if it is traced now, the hook's wrappers must leave it alone."""
    _unwatched.append(None)
    try:
        yield
    finally:
        _unwatched.pop()


def is_unwatched() -> bool:
    return bool(_unwatched)


class Watch:
    """Watches the graph being built when it is made; outside a graph, this thread's eager code."""

    #: The watches that are now tracing a graph or running a block.
    _open: ClassVar[list["Watch"]] = []

    def __init__(self, follows_gradients: bool = False) -> None:
        self.sightings: list[Sighting] = []
        #: For eager code: called with a layer once it is built, before it runs.
        self.before_layer: Callable[[Any, Any], object] | None = None
        #: For eager code: called with an optimizer and its variables before they are updated.
        self.before_update: Callable[[Any, list[Any]], object] | None = None
        self.graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._follows_gradients = follows_gradients
        self._thread_id = threading.get_ident()
        self._thread = _Thread()
        self._unscaled: list[tuple[Any, Any]] = []
        self._inner_optimizers: list[Any] = []

    @classmethod
    def current(cls) -> "Watch | None":
        """The watch over the calling code, if it sees all of a step."""
        return next((watch for watch in reversed(cls._open) if watch._covers_caller()), None)

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """See layers and losses. Keras has no hooks, so their classes are wrapped meanwhile."""
        with contextlib.ExitStack() as undo:
            undo.callback(wrap_method(keras.Operation, "__call__", self._call_layer))
            undo.callback(wrap_method(keras.losses.Loss, "__call__", self._call_loss))
            yield

    @contextlib.contextmanager
    def everything(self) -> Iterator[None]:
        """See layers, losses, tapes and optimizers."""
        with self.forward(), contextlib.ExitStack() as undo:
            for kind in (keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer):
                undo.callback(wrap_method(kind, "apply", self.apply))
                undo.callback(wrap_method(kind, "scale_loss", self.scale_loss))
            undo.callback(wrap_method(tf.GradientTape, "gradient", self.gradient))
            undo.callback(wrap_method(keras.metrics.Mean, "update_state", self._update_mean))
            self._open.append(self)
            undo.callback(self._open.remove, self)
            yield

    def take(self) -> list[Sighting]:
        """Hand over what has been seen since the last call."""
        sightings, self.sightings, self._unscaled = self.sightings, [], []
        return sightings

    def add(self, role: Role, owner: Any, context: Any, values: Iterable[Any], **more: Any) -> None:
        hidden = more.pop("hidden", None) or (_IN_INNER_GRAPH if self.is_in_inner_graph else None)
        for value in values:
            kept = value if isinstance(value, TENSOR_TYPES) and not hidden else None
            sighting = Sighting(role, owner, context, kept, hidden, replica=replica_index(), **more)
            self.sightings.append(sighting)

    # What stands in for the framework's methods

    def _call_layer(
        self, call: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(layer, keras.Layer) or not self._sees_caller():
            return call(layer, *args, **kwargs)
        callers = self._thread.layers
        root = callers[0] if callers else layer
        in_recurrence = any(isinstance(caller, keras.layers.RNN) for caller in callers)
        hidden = _IN_RECURRENCE if in_recurrence else None
        if self.before_layer is not None:
            self.before_layer(layer, root)
        inputs = [args, [value for key, value in kwargs.items() if key not in _FILLED_IN_BY_KERAS]]
        self.add(Role.INPUT, layer, root, tensors_in(inputs), hidden=hidden)
        callers.append(layer)
        try:
            outputs = call(layer, *args, **kwargs)
        finally:
            callers.pop()
        if isinstance(layer.call, tf.types.experimental.PolymorphicFunction) and self.graph:
            for inner in layer._flatten_layers(include_self=False):
                self.add(Role.OUTPUT, inner, root, [None], hidden=_IN_INNER_GRAPH)
        flag = kwargs.get("training") or False
        training = flag if isinstance(flag, bool) else None
        self.add(Role.OUTPUT, layer, root, tensors_in(outputs), hidden=hidden, training=training)
        if layer is root:
            self._mark_final(root, tensors_in(outputs))
        return outputs

    def _mark_final(self, root: Any, outputs: list[Any]) -> None:
        """Mark the layers that made a model's outputs."""
        if not isinstance(root, keras.Model):
            return
        finals = {id(output) for output in outputs}
        for index in reversed(range(len(self.sightings))):
            each = self.sightings[index]
            if each.role is Role.OUTPUT and id(each.value) in finals:
                self.sightings[index] = replace(each, is_final=True)

    def _call_loss(self, call: Callable[..., Any], loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("y_true", "y_pred"), args, strict=False)) | kwargs
        labels, scores = given.get("y_true"), given.get("y_pred")
        if isinstance(scores, tf.Tensor) and self._sees_caller():
            if self.graph is None and hasattr(labels, "__array__"):
                labels = tf.convert_to_tensor(labels)
            made = (x for x in self.sightings if x.role is Role.OUTPUT and x.value is scores)
            self.add(Role.LABELS, loss, None, [labels])
            self.add(Role.SCORES, loss, next((x.owner for x in made), None), [scores])
        return call(loss, *args, **kwargs)

    def _update_mean(
        self, update: Callable[..., Any], metric: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if metric.name == "loss" and self._sees_caller():
            self.add(Role.TRACKED_LOSS, metric, None, args[:1] or [kwargs.get("values")])
        return update(metric, *args, **kwargs)

    def scale_loss(self, scale: Callable[..., Any], optimizer: Any, loss: Any) -> Any:
        scaled = scale(optimizer, loss)
        if self._sees_caller():
            self._unscaled.append((scaled, loss))
        return scaled

    def gradient(
        self,
        gradient: Callable[..., Any],
        tape: Any,
        target: Any,
        sources: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        variables = tf.nest.flatten(sources)
        # A gradient with respect to an input, as for a penalty, is part of the forward pass.
        if not self._sees_caller() or not any(isinstance(x, _VARIABLES) for x in variables):
            return gradient(tape, target, sources, *args, **kwargs)
        followed = self._tensors_to_follow() if self._follows_gradients else []
        self._thread.in_backward = True  # layers that are recomputed there have been seen
        try:
            both = (sources, [each.value for each in followed])
            gradients, flows = gradient(tape, target, both, *args, **kwargs)
        finally:
            self._thread.in_backward = False
        for loss in tensors_in(target):
            loss = next((raw for scaled, raw in self._unscaled if scaled is loss), loss)
            if not any(x.role is Role.LOSS and x.value is loss for x in self.sightings):
                self.add(Role.LOSS, None, None, [loss])
        self.sightings += [each.holding(flow) for each, flow in zip(followed, flows, strict=True)]
        for variable, value in zip(variables, tf.nest.flatten(gradients), strict=False):
            if isinstance(variable, _VARIABLES):
                self.add(Role.GRADIENT, variable, None, [value])
        return gradients

    def apply(
        self, apply: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
    ) -> Any:
        if not self._sees_caller() or optimizer in self._inner_optimizers:
            return apply(optimizer, grads, trainable_variables)
        inner = getattr(optimizer, "inner_optimizer", None)
        if inner is not None and inner not in self._inner_optimizers:
            self._inner_optimizers.append(inner)
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        variables = trainable_variables or list(optimizer._trainable_variables)
        if self.before_update is not None:
            self.before_update(optimizer, variables)
        for variable, value in zip(variables, grads, strict=False):
            if self.graph is None and value is not None and not isinstance(value, TENSOR_TYPES):
                value = tf.convert_to_tensor(value)
            self.add(Role.GRADIENT, variable, optimizer, [value])
        with contextlib.ExitStack() as undo:
            if has_other_workers():
                reduce = functools.partial(self._all_reduce, optimizer, variables)
                undo.callback(wrap_method(optimizer, "_all_reduce_sum_gradients", reduce))
            return apply(optimizer, grads, trainable_variables)

    def _all_reduce(
        self, optimizer: Any, variables: list[Any], reduce: Callable[..., Any], pairs: Any
    ) -> Any:
        """The sum that the optimizer takes anyway: a collective of our own could hang the job."""
        reduced = reduce(pairs)
        given = {id(getattr(variable, "_value", variable)): variable for variable in variables}
        for value, variable in () if self.is_in_inner_graph else reduced:
            # Every replica gets the same sum, so it belongs to none of them.
            owner = given.get(id(variable), variable)
            self.sightings.append(Sighting(Role.REDUCED_GRADIENT, owner, optimizer, value))
        return reduced

    def _tensors_to_follow(self) -> list[Sighting]:
        replica = replica_index()
        roles = {Role.INPUT: Role.INPUT_GRADIENT, Role.OUTPUT: Role.OUTPUT_GRADIENT}
        return [
            replace(each, role=roles[each.role])
            for each in self.sightings
            if each.role in roles and each.replica == replica
            if (each.role is Role.OUTPUT) == (each.owner is each.context)
            if isinstance(each.value, tf.Tensor) and each.value.dtype.is_floating
        ]

    # Whose code is calling

    def _sees_caller(self) -> bool:
        return self._covers_caller() and not self._thread.in_backward

    def _covers_caller(self) -> bool:
        if tf.executing_eagerly():
            is_ours = threading.get_ident() == self._thread_id or replica_index() is not None
            return self.graph is None and is_ours
        graph = tf.compat.v1.get_default_graph()
        # Keras runs a layer in a scratch graph to build it.
        while graph is not self.graph and not getattr(graph, "name", "").startswith(
            "scratch_graph"
        ):
            graph = getattr(graph, "outer_graph", None)
            if graph is None:
                return False
        return graph is self.graph

    @property
    def is_in_inner_graph(self) -> bool:
        return self.graph is not None and tf.compat.v1.get_default_graph() is not self.graph
