"""Small things about NDArrays that the rest of the package shares."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray


def leaves(value: Any, of_type: type = NDArray) -> list[Any]:
    """The arrays in a block's arguments or result, however they are nested."""
    if isinstance(value, of_type):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item, of_type)]
    return []


def classic(array: NDArray) -> NDArray:
    """The same data as an `mx.nd` array, if it is an `mx.np` one."""
    return array.as_nd_ndarray() if isinstance(array, mx.np.ndarray) else array


def is_on_host(array: NDArray) -> bool:
    return bool(array.context.device_type != "gpu")


def wait_on_host(arrays: Iterable[NDArray]) -> None:
    """Let the engine finish these arrays, if they are about to be read in place.

    Call it outside the recorder's guard. The wait is training's time, not the hook's, and an
    operator's error surfaces in it, which is the user's to see.
    """
    for array in arrays:
        if is_on_host(array):
            array.wait_to_read()


def sum_over_devices(copies: list[NDArray]) -> NDArray:
    if len(copies) == 1:
        return classic(copies[0])
    first, *others = map(classic, copies)
    return mx.nd.add_n(first, *(other.as_in_context(first.context) for other in others))


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keep the hook's own operations off autograd's tape."""
    was_recording = mx.autograd.set_recording(False)
    try:
        yield
    finally:
        mx.autograd.set_recording(was_recording)
