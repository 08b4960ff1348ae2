"""Noting the tensors that a step makes, as it is traced or as it runs eagerly.

A Watch only takes references. It adds nothing to the computation, except under
`incidents="full"`, where it asks the tape for the gradients between layers too.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import keras
import numpy as np

from smhook.adapter import Function, Recorder
from smhook_tf import _private
from smhook_tf.framework import ON_TENSORFLOW, tf
from smhook_tf.optimizers import batches_per_update
from smhook_tf.tensors.backend import KerasVariable, is_tensor, norm_of, tensors_in
from smhook_tf.tensors.rounding import detour
from smhook_tf.watching.autograph import new_patches
from smhook_tf.watching.cluster import has_other_workers, replica_index
from smhook_tf.watching.seen import IN_INNER_GRAPH, IN_RECURRENCE, Role, SeenTensor

_FILLED_IN_BY_KERAS = {"training", "mask", "query_mask", "key_mask", "value_mask"}
_VARIABLES = (KerasVariable, tf.Variable)
_MOST_SCALED = 16  # losses that may wait for their backward passes at once
_unwatched: list[None] = []


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Run the user's own graph: if it is traced now, the hook's wrappers must leave it alone."""
    _unwatched.append(None)
    try:
        yield
    finally:
        _unwatched.pop()


def _is_dense(value: object) -> bool:
    return isinstance(value, tf.Tensor) if ON_TENSORFLOW else is_tensor(value)


def is_unwatched() -> bool:
    return bool(_unwatched)


class _Thread(threading.local):
    """Each replica of a strategy runs the step on a thread of its own."""

    def __init__(self) -> None:
        self.layers: list[Any] = []
        self.in_backward = False


class Watch:
    """Watches the graph being built when it is made; outside a graph, this thread's eager code."""

    #: The watches that are now inside `everything`.
    _open: ClassVar[list["Watch"]] = []

    def __init__(self, recorder: Recorder, follows_gradients: bool = False) -> None:
        self.seen_tensors: list[SeenTensor] = []
        #: Called with a layer and the outermost one, once it is built and before it runs.
        self.before_layer: Callable[[Any, Any], object] | None = None
        #: Called with an optimizer and its variables, before they are updated.
        self.before_update: Callable[[Any, list[Any]], object] | None = None
        self.graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._follows_gradients = follows_gradients
        self._takes_norm = recorder.settings.health
        self._thread_id = threading.get_ident()
        self._thread = _Thread()
        self._unscaled: list[tuple[Any, Any]] = []
        self._inner_optimizers: set[Any] = set()
        self._safely = recorder.guard("watching a step", lambda note, *given: note(*given))

    @classmethod
    def current(cls) -> "Watch | None":
        """The watch over the calling code, if one sees all of a step."""
        return next((watch for watch in reversed(cls._open) if watch._covers_caller()), None)

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """See layers and losses. Keras has no hooks, so their classes are wrapped meanwhile."""
        with new_patches() as patches:
            patches.wrap(keras.Operation, "__call__", self._call_layer)
            patches.wrap(keras.losses.Loss, "__call__", self._call_loss)
            yield

    @contextlib.contextmanager
    def everything(self, sees_layers: bool = True) -> Iterator[None]:
        """See layers, losses, tapes and optimizers."""
        with new_patches() as patches, contextlib.ExitStack() as undo:
            if sees_layers:
                undo.enter_context(self.forward())
            for kind in (keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer):
                patches.wrap(kind, "apply", self.apply)
                patches.wrap(kind, "scale_loss", self.scale_loss)
            if ON_TENSORFLOW:
                patches.wrap(tf.GradientTape, "gradient", self.gradient)
            patches.wrap(keras.metrics.Mean, "update_state", self._update_mean)
            self._open.append(self)
            undo.callback(self._open.remove, self)
            yield

    def take(self) -> list[SeenTensor]:
        """Hand over what has been seen since the last call."""
        seen_tensors, self.seen_tensors = self.seen_tensors, []
        return seen_tensors

    def add(self, role: Role, owner: Any, context: Any, values: Iterable[Any], **more: Any) -> None:
        hidden = more.pop("hidden", None) or (IN_INNER_GRAPH if self.is_in_inner_graph else None)
        replica = replica_index()
        for value in values:
            if self.graph is None and isinstance(value, np.ndarray):
                value = tf.constant(value)
            kept = value if is_tensor(value) and not hidden else None
            self.seen_tensors.append(
                SeenTensor(role, owner, context, kept, hidden, replica, **more)
            )

    # Layers

    def _call_layer(self, call: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(layer, keras.Layer) or not self._sees_caller():
            return call(layer, *args, **kwargs)
        callers = self._thread.layers
        root = callers[0] if callers else layer
        hidden = IN_RECURRENCE if any(isinstance(x, keras.layers.RNN) for x in callers) else None
        self._safely(self._note_inputs, layer, root, hidden, args, kwargs)
        callers.append(layer)
        try:
            outputs = call(layer, *args, **kwargs)
        finally:
            callers.pop()
        self._safely(self._note_outputs, layer, root, hidden, outputs, kwargs)
        return outputs

    def _note_inputs(
        self, layer: Any, root: Any, hidden: str | None, args: Any, kwargs: Any
    ) -> None:
        if self.before_layer is not None:
            self.before_layer(layer, root)
        inputs = [args, [value for key, value in kwargs.items() if key not in _FILLED_IN_BY_KERAS]]
        self.add(Role.INPUT, layer, root, tensors_in(inputs), hidden=hidden)

    def _note_outputs(
        self, layer: Any, root: Any, hidden: str | None, made: Any, kwargs: Any
    ) -> None:
        if isinstance(layer.call, tf.types.experimental.PolymorphicFunction):
            is_inlined = tf.config.functions_run_eagerly()
            for inner in () if is_inlined else _private.flatten_layers(layer)(include_self=False):
                self.add(Role.OUTPUT, inner, root, [None], hidden=IN_INNER_GRAPH)
        outputs = tensors_in(made)
        flag, is_causal = kwargs.get("training"), kwargs.get("use_causal_mask") is True
        training = bool(flag) if isinstance(flag, bool | None) else None
        self.add(
            Role.OUTPUT, layer, root, outputs, hidden=hidden, training=training, is_causal=is_causal
        )
        if layer is root and isinstance(root, keras.Model):
            finals = {id(output) for output in outputs}
            for index, each in enumerate(self.seen_tensors):
                if each.role is Role.OUTPUT and id(each.value) in finals:
                    self.seen_tensors[index] = replace(each, is_final=True)

    # Losses

    def _call_loss(self, call: Function, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("y_true", "y_pred", "sample_weight"), args, strict=False)) | kwargs
        value = call(loss, *args, **kwargs)
        if _is_dense(given.get("y_pred")) and self._sees_caller():
            self._safely(self._note_loss, loss, given, value)
        return value

    def _note_loss(self, loss: Any, given: dict[str, Any], value: Any) -> None:
        scores = given["y_pred"]
        weights = given.get("sample_weight"), _private.keras_mask(scores)
        self.add(Role.COMPUTED_LOSS, loss, None, [value])
        makers = (x.owner for x in self.seen_tensors if x.role is Role.OUTPUT and x.value is scores)
        is_weighted = any(each is not None for each in weights)
        self.add(Role.LABELS, loss, None, [given.get("y_true")], is_weighted=is_weighted)
        self.add(Role.SCORES, loss, next(makers, None), [scores])

    def _update_mean(self, update: Function, metric: Any, /, *args: Any, **kwargs: Any) -> Any:
        if metric.name == "loss" and self._sees_caller():
            values = args[:1] or [kwargs.get("values")]
            self._safely(self.add, Role.TRACKED_LOSS, metric, None, values)
        return update(metric, *args, **kwargs)

    def scale_loss(self, scale: Function, optimizer: Any, loss: Any) -> Any:
        scaled = scale(optimizer, loss)
        if scaled is not loss and self._sees_caller():
            self._unscaled = [*self._unscaled[-_MOST_SCALED:], (scaled, loss)]
        return scaled

    # Gradients

    def gradient(
        self, gradient: Function, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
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
        self.seen_tensors += [
            each.holding(flow) for each, flow in zip(followed, flows, strict=True)
        ]
        self._safely(self._note_backward_pass, target, variables, gradients)
        return gradients

    def _note_backward_pass(self, target: Any, variables: list[Any], gradients: Any) -> None:
        for loss in tensors_in(target):
            loss = next((raw for scaled, raw in self._unscaled if scaled is loss), loss)
            if not any(x.role is Role.LOSS and x.value is loss for x in self.seen_tensors):
                self.add(Role.LOSS, None, None, [loss])
        for variable, value in zip(variables, tf.nest.flatten(gradients), strict=False):
            if isinstance(variable, _VARIABLES):
                self.add(Role.GRADIENT, variable, None, [value])

    def _tensors_to_follow(self) -> list[SeenTensor]:
        """The inputs of every layer but the outermost, and the outputs of that."""
        replica = replica_index()
        roles = {Role.INPUT: Role.INPUT_GRADIENT, Role.OUTPUT: Role.OUTPUT_GRADIENT}
        return [
            replace(each, role=roles[each.role])
            for each in self.seen_tensors
            if each.role in roles and each.replica == replica
            if (each.role is Role.OUTPUT) == (each.owner is each.context)
            if isinstance(each.value, tf.Tensor) and each.value.dtype.is_floating
        ]

    def apply(
        self, apply: Function, optimizer: Any, grads: Any, trainable_variables: Any = None
    ) -> Any:
        if not self._sees_caller() or optimizer in self._inner_optimizers:
            return apply(optimizer, grads, trainable_variables)
        self._inner_optimizers.add(getattr(optimizer, "inner_optimizer", None))
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        variables = trainable_variables or list(_private.trainable_variables(optimizer))
        self._safely(self._note_update, optimizer, variables, grads)
        with new_patches() as patches:
            if has_other_workers() and hasattr(optimizer, _private.ALL_REDUCE):
                reduce = functools.partial(self._all_reduce, optimizer, variables)
                patches.wrap(optimizer, _private.ALL_REDUCE, reduce)
            return apply(optimizer, grads, trainable_variables)

    def _note_update(self, optimizer: Any, variables: list[Any], gradients: Any) -> None:
        if self.before_update is not None:
            self.before_update(optimizer, variables)
        for variable, value in zip(variables, gradients, strict=False):
            self.add(Role.GRADIENT, variable, optimizer, [value])
        # Else it is the norm of a sum that is not complete here.
        is_whole = replica_index() is None and batches_per_update(optimizer) == 1
        if is_whole and self._takes_norm and (given := [x for x in gradients if x is not None]):
            given = given if self.graph is None else detour(given, may_grow=True)
            self.add(Role.GRADIENT_NORM, optimizer, None, [norm_of(given)])

    def _all_reduce(
        self, optimizer: Any, variables: list[Any], reduce: Function, pairs: Any
    ) -> Any:
        """The sum that the optimizer takes anyway: a collective of our own could hang the job."""
        reduced = reduce(pairs)
        given = {id(getattr(x, _private.INNER_VARIABLE, x)): x for x in variables}
        for value, variable in () if self.is_in_inner_graph else reduced:
            # Every replica gets the same sum, so it belongs to none of them.
            owner = given.get(id(variable), variable)
            self.seen_tensors.append(SeenTensor(Role.REDUCED_GRADIENT, owner, optimizer, value))
        return reduced

    # Whose code is calling

    @property
    def is_in_inner_graph(self) -> bool:
        return self.graph is not None and tf.compat.v1.get_default_graph() is not self.graph

    def _sees_caller(self) -> bool:
        return self._covers_caller() and not self._thread.in_backward

    def _covers_caller(self) -> bool:
        if tf.executing_eagerly():
            is_ours = threading.get_ident() == self._thread_id or replica_index() is not None
            return self.graph is None and is_ours
        graph = tf.compat.v1.get_default_graph()
        # Keras runs a layer in a scratch graph to build it.
        while graph is not None and not getattr(graph, "name", "").startswith("scratch_graph"):
            if graph is self.graph:
                return True
            graph = getattr(graph, "outer_graph", None)
        return False
