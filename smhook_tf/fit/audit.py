"""The audit's pass: eager, in inference, and with every variable left as it is."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from smhook.adapter import Array, Function, users_line
from smhook.adapter.audit import CannotAudit, Point, Rerun
from smhook_tf import _private
from smhook_tf.framework import tf
from smhook_tf.steps.names import Names, own_variables
from smhook_tf.watching.autograph import new_patches
from smhook_tf.watching.watch import unwatched


@contextlib.contextmanager
def rerun(model: Any, names: Names, batch: Any, batches: int | None) -> Iterator[Rerun]:
    if _private.model_strategy(model) is not None:
        raise CannotAudit("the model runs under a distribution strategy")
    if not model.built:  # a call would make weights
        raise CannotAudit("training does not call the model as a whole")
    inputs, targets, _ = keras.utils.unpack_x_y_sample_weight(batch)
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if seeds := getattr(_private.eager_context(), _private.OPERATION_SEEDS, None):
            stack.callback(seeds.setstate, seeds.getstate())
            seeds.seed(0)  # a kernel is kept for each seed, so training's must not be used up
        stack.enter_context(unwatched())
        stack.enter_context(keras.StatelessScope(initialize_variables=False))
        made = _KerasRerun(model, names, inputs)
        made.targets = [_as_array(x) for x in keras.tree.flatten(targets) if _is_numeric(x)]
        # The rows of one batch, or of inputs that differ in length, may be a graph's nodes.
        sizes = {shape[0] for shape in made.input_shapes if shape}
        made.batch_sizes = {0} if len(sizes) > 1 else () if batches == 1 else sizes
        made.is_batch_first = True
        yield made


class _KerasRerun(Rerun):
    def __init__(self, model: Any, names: Names, inputs: Any) -> None:
        super().__init__()
        self._names, self._own_line = names, users_line()
        self._running: list[Any] = []
        self._by_id: dict[int, Point] = {}
        self._random = np.random.default_rng(0)
        inputs = keras.tree.map_structure(_as_tensor, inputs)
        self.input_shapes = [tuple(x.shape) for x in keras.tree.flatten(inputs) if tf.is_tensor(x)]
        self._tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        with self._tape, new_patches() as patches:
            for each in keras.tree.flatten(inputs):
                self._admit(each, each)
            patches.wrap(keras.Operation, "__call__", self._call_layer)
            outputs = self._note(model, model(inputs, training=False))
        if not outputs:
            raise CannotAudit("the model returns no tensor that has a gradient")
        self.output = outputs[0]

    def pull(self, point: Point, mask: Array) -> list[Array | None]:
        weights = self._random.standard_normal(point.shape, np.float32) * mask
        handles = [each.handle for each in self.sources]
        found = self._tape.gradient(point.handle, handles, tf.cast(weights, point.handle.dtype))
        return [None if x is None else np.abs(_as_array(tf.convert_to_tensor(x))) for x in found]

    def behind(self, point: Point) -> list[Point]:
        earlier = self.points[: self.points.index(point)]
        found = self._tape.gradient(point.handle, [each.handle for each in earlier])
        return [each for each, gradient in zip(earlier, found, strict=True) if gradient is not None]

    def _admit(self, tensor: Any, values: Any) -> None:
        if _is_of_floats(tensor) and _is_numeric(values):
            self._tape.watch(tensor)
            self.add_source(tensor, _as_array(values))

    def _call_layer(self, call: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(layer, keras.Layer) and tf.executing_eagerly()):
            return call(layer, *args, **kwargs)
        if self._running:
            self._note(self._running[-1], (args, kwargs))
        self._running.append(layer)
        outputs = call(layer, *args, **kwargs)
        if isinstance(layer, keras.layers.Embedding) and args and not kwargs.get("reverse"):
            self._admit(outputs, args[0])
        self._note(self._running.pop(), outputs)
        return outputs

    def _note(self, maker: Any, tensors: Any) -> list[Point]:
        """A tensor was made by the code in which it is first seen."""
        found = list(filter(_is_of_floats, keras.tree.flatten(tensors)))
        for tensor in (each for each in found if id(each) not in self._by_id):
            place, line = self._names.place(maker), users_line()
            self._by_id[id(tensor)] = point = Point(
                *(tensor, tuple(tensor.shape), place.layer or place.name, str(place.layer_type)),
                line=None if line == self._own_line else line,
                is_learnt=any(len(each.shape) > 1 for each in own_variables(maker)),
            )
            self.points.append(point)
        return [self._by_id[id(each)] for each in found]


def _as_tensor(leaf: Any) -> Any:
    return tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf


def _is_of_floats(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating and np.prod(value.shape) > 1


def _is_numeric(value: Any) -> bool:
    value = _as_tensor(value)
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_integer)


def _as_array(tensor: Any) -> Array:
    array = np.asarray(tensor)
    return array if array.dtype.kind in "iu" else array.astype(np.float32)
