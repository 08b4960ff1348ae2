"""Copying and reducing TensorFlow's tensors, and those of Keras's other backends."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from smhook.adapter import DTYPES, NUMPY, Allocate, Array, Backend, NumpyBackend, Spec, reductions
from smhook.exceptions import UnsupportedTensor
from smhook_tf import _private
from smhook_tf.framework import ON_TENSORFLOW, tf

KerasVariable = _private.KerasVariable
_RESOURCE_VARIABLE = _private.ResourceVariable if ON_TENSORFLOW else None
TENSOR_TYPES = (tf.Tensor, tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices)


def is_tensor(value: object) -> bool:
    if ON_TENSORFLOW:
        return isinstance(value, TENSOR_TYPES)
    return isinstance(value, np.ndarray) or bool(keras.ops.is_tensor(value))


def tensors_in(structure: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(structure) if is_tensor(leaf)]


def uncast(variable: Any) -> Any:
    """The backend's own variable. `value` would be cast, inside a mixed-precision layer."""
    inner = _private.uncast(variable)
    return variable.value if inner is None else inner


def dense(value: Any) -> Any:
    """A plain tensor. That of a variable shares its memory until the variable is next written."""
    if isinstance(value, tf.Tensor):
        return value
    if isinstance(value, KerasVariable):
        value = uncast(value)
    if type(value) is _RESOURCE_VARIABLE:  # read on every step, so by the shortest way
        return tf.raw_ops.ReadVariableOp(resource=value.handle, dtype=value.dtype)
    if isinstance(value, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(value))
    return tf.convert_to_tensor(value)


def is_on_host(tensor: Any) -> bool:
    return isinstance(tensor, np.ndarray) or "CPU:" in tensor.backing_device


def decoded(strings: Any) -> Array:
    """TensorFlow's strings, which are bytes, as text."""
    texts = [item.decode(errors="backslashreplace") for item in np.array(strings, object).flat]
    return np.array(texts, str).reshape(np.shape(strings))


def to_numpy(tensor: Any) -> Array:
    """The values, without a copy where they are on the host."""
    if isinstance(tensor, np.ndarray | np.generic):
        return np.asarray(tensor)
    if tensor.dtype is tf.string:
        return decoded(tensor.numpy())
    borrowed = _private.borrow(tensor)
    return np.asarray(tensor if borrowed is None else borrowed)


def array_of(value: Any) -> Array:
    """A variable or a tensor of any backend, now. This waits for its device."""
    if isinstance(value, KerasVariable):
        value = uncast(value)
    if type(value) is _RESOURCE_VARIABLE or isinstance(value, (tf.Tensor, tf.Variable)):
        return to_numpy(dense(value))
    return np.asarray(keras.ops.convert_to_numpy(value))


def norm_of(gradients: Sequence[Any]) -> Any:
    """Their global l2 norm, as a tensor."""
    if ON_TENSORFLOW:
        halves = [tf.nn.l2_loss(tf.cast(_without_repeats(x), tf.float32)) for x in gradients]
        return tf.sqrt(2 * tf.add_n(halves))
    ops = keras.ops
    squares = [ops.sum(ops.square(ops.cast(each, "float32"))) for each in gradients]
    return ops.sqrt(ops.sum(ops.stack(squares)))


def _without_repeats(gradient: Any) -> Any:
    """An embedding's gradient has a slice for each use of a row."""
    if not isinstance(gradient, tf.IndexedSlices):
        return dense(gradient)
    places = tf.unique(gradient.indices).idx
    return tf.math.unsorted_segment_sum(gradient.values, places, tf.size(places))


class TensorFlowBackend(Backend):
    """Tensors never change, so holding one is a snapshot."""

    def owns(self, value: object) -> bool:
        return isinstance(value, (*TENSOR_TYPES, tf.Variable, KerasVariable))

    def describe(self, tensor: Any) -> Spec:
        if isinstance(tensor, tf.RaggedTensor):
            raise UnsupportedTensor("it is ragged")
        if tf.is_symbolic_tensor(tensor):
            raise UnsupportedTensor("it belongs to a graph, and has no value here")
        if not self.owns(tensor):
            return NUMPY.describe(tensor)
        name = tf.as_dtype(tensor.dtype).name
        if name not in DTYPES and name != tf.string.name:
            raise UnsupportedTensor(f"its dtype, {name}, has no stored form")
        if isinstance(tensor, tf.IndexedSlices) and tensor.dense_shape is None:
            raise UnsupportedTensor("its slices come without the shape of the whole")
        is_sliced = isinstance(tensor, tf.IndexedSlices)
        return Spec(name, tuple(map(int, tensor.dense_shape if is_sliced else tensor.shape)))

    def snapshot(self, tensors: Sequence[Any], allocate: Allocate) -> list[Any]:
        return [self.freeze(tensor) for tensor in tensors]

    def reduce(self, tensors: Sequence[Any], columns: tuple[str, ...]) -> Any:
        values = [dense(tensor) for tensor in tensors]
        if all(map(is_on_host, values)):
            return NUMPY.reduce([to_numpy(value) for value in values], columns)
        from smhook_tf.tensors.device_statistics import measure_on_device

        rows = measure_on_device(values, columns)
        pieces = list(enumerate(value.shape.num_elements() for value in values))
        return lambda: reductions.merge(len(pieces), pieces, to_numpy(rows), columns)

    def fetch(self, pending: Sequence[Any]) -> list[Array]:
        return [
            to_numpy(x) if isinstance(x, tf.Tensor) else x() if callable(x) else x for x in pending
        ]

    def freeze(self, tensor: Any) -> Any:
        """The value as it is now, whatever training does next."""
        return dense(tensor) if self.owns(tensor) else np.array(tensor)

    detached = freeze

    def flat(self, tensor: Any) -> Any | None:
        if isinstance(tensor, tf.IndexedSlices | tf.SparseTensor):
            return None
        values = dense(tensor)
        return to_numpy(values).reshape(-1) if is_on_host(values) else tf.reshape(values, [-1])


class OtherBackend(NumpyBackend):
    """Keras on JAX or PyTorch: values are brought to the host first."""

    def owns(self, value: object) -> bool:
        return isinstance(value, KerasVariable) or bool(keras.ops.is_tensor(value))

    def to_array(self, tensor: Any) -> Array:
        return super().to_array(keras.ops.convert_to_numpy(tensor) if self.owns(tensor) else tensor)

    def freeze(self, value: Any) -> Any:
        return self.to_array(value).copy()


TENSORFLOW = TensorFlowBackend()


@functools.cache
def keras_backend() -> TensorFlowBackend | OtherBackend:
    return TENSORFLOW if ON_TENSORFLOW else OtherBackend()
