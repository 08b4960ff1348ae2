"""Twins of a step on JAX: traced from the same Python, they also return what they saw."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import keras
from jax.extend.core import get_opaque_trace_state

from smhook.adapter import Function, Mode, Recorder
from smhook_tf import _private
from smhook_tf.fit.runner import VERBS
from smhook_tf.watching.autograph import new_patches
from smhook_tf.watching.seen import NUMBERS, SeenTensor
from smhook_tf.watching.watch import Watch


class TracedStep:
    """A lean twin returns only numbers, and a full one every tensor."""

    def __init__(self, recorder: Recorder, model: Any, mode: Mode) -> None:
        self._recorder, self._model, self._mode = recorder, model, mode
        #: For each trace, what it saw without the tensors.
        self._traces: list[list[SeenTensor]] = []
        self._twins = [functools.partial(self._watched, is_full) for is_full in (False, True)]
        if model.jit_compile and not model.run_eagerly:
            shardings = self._shardings() if keras.distribution.distribution() else None
            self._twins = [
                jax.jit(x, donate_argnums=0, out_shardings=shardings) for x in self._twins
            ]

    def run(self, is_full: bool, function: Function, state: Any, data: Any) -> tuple[Any, Any, Any]:
        """In place of `function`: its result, the batch, and what was seen."""
        batch = next(data)
        result, kept = self._twins[is_full](state, batch)
        ((trace, values),) = jax.device_get(kept).items()
        seen = [x.holding(y) for x, y in zip(self._traces[trace], values, strict=True)]
        return result, batch, seen

    def _watched(self, is_full: bool, state: Any, batch: Any) -> Any:
        watch = _TraceWatch(self._recorder)
        with watch.everything(sees_layers=is_full), new_patches() as patches:
            for name in ("grad", "value_and_grad"):
                patches.wrap(jax, name, functools.partial(watch.differentiate, name == "grad"))
            for kind in (keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer):
                patches.wrap(kind, "stateless_apply", watch.stateless_apply)
            if is_full:
                patches.wrap(keras.Layer, "stateless_call", watch.stateless_call)
            first, new_state = getattr(self._model, f"{VERBS[self._mode]}_step")(state, batch)
        seen = [each for each in watch.take() if is_full or each.role in NUMBERS]
        self._traces.append([each.holding(None) for each in seen])
        result = first, (state[0], new_state) if self._mode is Mode.PREDICT else new_state
        # JAX picks among the traces by the arguments, so each says which it is.
        kept = {len(self._traces) - 1: [each.value for each in seen]}
        if not isinstance(jax.tree.leaves(state)[0], jax.core.Tracer):
            self._traces[:-1] = [[]] * (len(self._traces) - 1)  # op by op, each call is a trace
        return result, kept

    def _shardings(self) -> Any:
        """As Keras asks for them."""
        of_state: Sequence[Any] = _private.state_shardings(self._model)
        parts = {Mode.TRAIN: (0, 1, 2, 3), Mode.EVAL: (0, 1, 3), Mode.PREDICT: (0, 1)}[self._mode]
        return (None, tuple(of_state[part] for part in parts)), None


class _TraceWatch(Watch):
    """A value can be returned only from the trace that made it, or through `grad`."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._trace = get_opaque_trace_state()
        self._is_applying = False

    @property
    def is_in_inner_graph(self) -> bool:
        return bool(get_opaque_trace_state() != self._trace)

    def differentiate(
        self, only_gradient: bool, make: Function, function: Function, *args: Any, **options: Any
    ) -> Any:
        if self.is_in_inner_graph or len(args) > 1:
            return make(function, *args, **options)
        has_aux, outer = options.pop("has_aux", False), self._trace

        def returning_all(*given: Any, **more: Any) -> Any:
            first, self._trace = len(self.seen_tensors), get_opaque_trace_state()
            try:
                result = function(*given, **more)
            finally:
                self._trace = outer
            loss, aux = result if has_aux else (result, None)
            return loss, (aux, [each.value for each in self.seen_tensors[first:]])

        def gradient(*given: Any, **more: Any) -> Any:
            first = len(self.seen_tensors)
            result = make(returning_all, *args, has_aux=True, **options)(*given, **more)
            (main, (aux, values)), *rest = (result,) if only_gradient else result
            inside = zip(self.seen_tensors[first:], values, strict=True)
            self.seen_tensors[first:] = [each.holding(value) for each, value in inside]
            main = (main, aux) if has_aux else main
            return main if only_gradient else (main, *rest)

        return gradient

    def stateless_call(self, call: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It goes straight to `call`, past where layers are seen."""

        def seen(own: Function, /, *given: Any, **more: Any) -> Any:
            return self._call_layer(lambda *_, **__: own(*given, **more), layer, *given, **more)

        with new_patches() as patches:
            patches.wrap(layer, "call", seen)
            return call(layer, *args, **kwargs)

    def stateless_apply(
        self,
        apply: Function,
        optimizer: Any,
        optimizer_variables: Any,
        grads: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """A loss scaler calls its inner optimizer in a condition, which no gradient can leave."""
        was_applying, self._is_applying = self._is_applying, True
        try:
            if not was_applying:
                variables = list(_private.trainable_variables(optimizer))
                self._safely(self._note_update, optimizer, variables, grads)
            return apply(optimizer, optimizer_variables, grads, *args, **kwargs)
        finally:
            self._is_applying = was_applying

    def apply(self, apply: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return apply(optimizer, *args, **kwargs)
