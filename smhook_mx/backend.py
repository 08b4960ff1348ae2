"""Copying and reducing NDArrays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from smhook.adapter import DTYPES, Allocate, Array, Backend, Spec, reductions, statistics
from smhook.exceptions import UnsupportedTensor
from smhook_mx.arrays import classic, is_on_host, unrecorded

#: A piece is a vector here. Under `npx.set_np`, a result has no axis until `reshape`.
_REDUCTIONS = reductions.Reductions(
    min=lambda x: x.min().reshape(1),
    max=lambda x: x.max().reshape(1),
    mean=lambda x: x.sum().reshape(1) / x.size,
    std=lambda x: ((x - x.sum().reshape(1) / x.size).square().sum().reshape(1) / x.size).sqrt(),
    l2=lambda x: x.square().sum().reshape(1).sqrt(),
    prod=lambda x: x.prod().reshape(1),
    count=lambda x: x.sum().reshape(1),
    where=mx.nd.where,
)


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
        most, count, device = reductions.PIECE, len(tensors), tensors[0].context
        pieces, numbers = [], [mx.nd.zeros((1,), device, "float64")]  # MXNet cannot join nothing
        with unrecorded():
            for index, tensor in enumerate(map(classic, tensors)):
                size = math.prod(tensor.shape)
                flat = _dense(tensor).reshape(-1) if size else tensor
                for first in range(0, size, most):
                    piece = flat[first : first + most].astype("float64")
                    may_overflow = np.dtype(tensor.dtype).itemsize > 4
                    measured = reductions.measure(_REDUCTIONS, piece, columns, may_overflow)
                    numbers += [each.as_in_context(device) for each in measured]
                    pieces.append((index, piece.size))
            joined = mx.nd.concat(*numbers, dim=0)

        def finish(host: Array) -> Array:
            rows = host[1:].reshape(-1, len(reductions.to_measure(columns)))
            return reductions.merge(count, pieces, rows, columns)

        return _Measuring(joined, finish)

    def wait(self) -> None:
        mx.nd.waitall()

    def detached(self, tensor: Any) -> Any:
        return tensor.detach()

    def sample(self, tensor: Any) -> Any | None:
        with unrecorded():
            return super().sample(classic(tensor)) if tensor.stype == "default" else None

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


def _dense(array: NDArray) -> NDArray:
    return array if array.stype == "default" else array.tostype("default")


def _start_copy(array: NDArray) -> NDArray:
    return _dense(array).copyto(mx.cpu_pinned(array.context.device_id))


def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    is_bfloat16 = np.dtype(dtype).names == ("bfloat16",)  # MXNet wraps its bits in a record
    found: np.dtype[Any] = DTYPES["bfloat16"] if is_bfloat16 else np.dtype(dtype)
    return found
