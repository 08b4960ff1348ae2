"""Copying and reducing JAX's arrays, with no wait for the device."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from smhook.adapter import DTYPES, NUMPY, Allocate, Array, Backend, Spec, statistics
from smhook.exceptions import UnsupportedTensor
from smhook_jax.measuring import measure, merge


def spec_of(array: Any) -> Spec:
    if array.dtype.name not in DTYPES:
        raise UnsupportedTensor(f"its dtype, {array.dtype}, has no stored form")
    return Spec(array.dtype.name, tuple(array.shape))


class Result(NamedTuple):
    """A part of an array that only the hook holds, so that no step can donate it."""

    array: Any
    #: In a loop, the iteration comes first.
    at: tuple[int, ...] = ()

    def read(self) -> Array:
        return np.asarray(np.asarray(self.array)[self.at])


class _Reduced(NamedTuple):
    results: list[Result]
    columns: tuple[str, ...]
    #: None if the results are the tensors themselves, and not their rows.
    specs: list[Spec] | None

    def read(self) -> Array:
        arrays = [each.read() for each in self.results]
        if self.specs is None:
            return np.array([statistics.measure(array, self.columns) for array in arrays])
        return merge(arrays, self.specs, self.columns)


class JaxBackend(Backend):
    #: A result of the latest step.
    latest: Any = None

    def owns(self, value: object) -> bool:
        return isinstance(value, Result | jax.Array)

    def describe(self, tensor: Any) -> Spec:
        if isinstance(tensor, Result):
            dtype, shape = spec_of(tensor.array)
            return Spec(dtype, shape[len(tensor.at) :])
        return spec_of(_local(tensor)) if self.owns(tensor) else NUMPY.describe(tensor)

    def snapshot(self, tensors: Sequence[Any], allocate: Allocate) -> list[Any]:
        return [each if isinstance(each, Result) else _copy(each) for each in tensors]

    def reduce(self, tensors: Sequence[Any], columns: tuple[str, ...]) -> Any:
        if all(isinstance(each, Result) for each in tensors):
            return _Reduced(list(tensors), columns, None)
        with on_own_devices():
            rows = [Result(measure(_local(each), columns)) for each in tensors]
        return _Reduced(rows, columns, [self.describe(each) for each in tensors])

    def send(self, pending: Sequence[Any]) -> None:
        for array in _on_devices(pending):
            array.copy_to_host_async()

    def is_ready(self, pending: Sequence[Any]) -> bool:
        return all(array.is_ready() for array in _on_devices(pending))

    def fetch(self, pending: Sequence[Any]) -> list[Array]:
        return [each.read() for each in pending]

    def wait(self) -> None:
        jax.block_until_ready(self.latest)


@contextlib.contextmanager
def on_own_devices() -> Iterator[None]:
    """Compute at once and where the array is, whatever trace or mesh the script is in."""
    with jax.core.eval_context(), jax.set_mesh(None):
        yield


def _copy(array: Any) -> Result:
    with on_own_devices():
        return Result(_local(array).copy())


def _on_devices(pending: Sequence[Any]) -> list[Any]:
    results = (x for each in pending for x in getattr(each, "results", [each]))
    return [each.array for each in results if not isinstance(each.array, np.ndarray | np.generic)]


def _local(array: Any) -> Any:
    """What this process can compute with alone."""
    if getattr(array, "is_fully_addressable", True):
        return array
    if not array.is_fully_replicated:
        raise UnsupportedTensor("other processes hold parts of it. Save it inside the step")
    return array.addressable_data(0)
