"""Copying and reducing NDArrays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from smhook.adapter import Allocate, Backend, Spec
from smhook.exceptions import UnsupportedTensor
from smhook.format import dtypes
from smhook.values import statistics
from smhook.values.statistics import Array
from smhook_mx import device_statistics
from smhook_mx.arrays import classic, is_on_host, unrecorded


@dataclass(frozen=True)
class _Measuring:
    """Statistics that a device is working out: `finish` makes a matrix of `numbers`."""

    numbers: NDArray
    finish: Callable[[Array], Array]


class MXNetBackend(Backend):
    """Arrays on the host are read at once, by NumPy. A GPU's are queued on its engine."""

    def owns(self, value: object) -> bool:
        return isinstance(value, NDArray)

    def describe(self, tensor: Any) -> Spec:
        if not self.owns(tensor):
            raise UnsupportedTensor(f"it is a {type(tensor).__name__}, not an NDArray")
        return Spec(_numpy_dtype(tensor.dtype).name, tensor.shape)

    def snapshot(self, tensors: Sequence[Any], allocate: Allocate) -> list[Any]:
        with unrecorded():
            return [to_numpy(x) if is_on_host(x) else _start_copy(x) for x in tensors]

    def reduce(self, tensors: Sequence[Any], columns: tuple[str, ...]) -> Any:
        if all(map(is_on_host, tensors)):
            return np.array([statistics.measure(to_numpy(x), columns) for x in tensors])
        sizes = [math.prod(tensor.shape) for tensor in tensors]
        with unrecorded():
            numbers = device_statistics.start([classic(x) for x in tensors], columns)
        return _Measuring(numbers, lambda host: device_statistics.finish(host, sizes, columns))

    def fetch(self, pending: Sequence[Any]) -> list[Array]:
        measuring = [each.numbers for each in pending if isinstance(each, _Measuring)]
        on_host = iter(fetch_together(measuring))
        return [
            each.finish(next(on_host)) if isinstance(each, _Measuring) else to_numpy(each)
            for each in pending
        ]


def to_numpy(array: NDArray | Array) -> Array:
    if not isinstance(array, NDArray):
        return array
    return np.asarray(array.asnumpy().view(_numpy_dtype(array.dtype)))


def fetch_together(vectors: Sequence[NDArray]) -> list[Array]:
    """Short vectors of one dtype, brought to the host in one transfer."""
    if len(vectors) <= 1 or all(map(is_on_host, vectors)):
        return [vector.asnumpy() for vector in vectors]
    with unrecorded():
        joined = mx.nd.concat(*(x.as_in_context(vectors[0].context) for x in vectors), dim=0)
    return np.split(joined.asnumpy(), np.cumsum([vector.size for vector in vectors[:-1]]))


def _start_copy(array: NDArray) -> NDArray:
    dense = array if array.stype == "default" else array.tostype("default")
    return dense.copyto(mx.cpu_pinned(array.context.device_id))


def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    is_bfloat16 = np.dtype(dtype).names == ("bfloat16",)  # MXNet wraps its bits in a record
    found: np.dtype[Any] = dtypes.NUMPY["bfloat16"] if is_bfloat16 else np.dtype(dtype)
    return found
