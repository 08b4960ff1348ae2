"""How to copy and reduce one framework's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from smhook.exceptions import UnsupportedTensor
from smhook.format import dtypes
from smhook.values import histograms, statistics
from smhook.values.info import Spec
from smhook.values.statistics import Array

#: Gives a uint8 array of that many bytes, which is reused once its step has been written.
Allocate = Callable[[int], Array]


def fresh_memory(size: int) -> Array:
    return np.empty(size, np.uint8)


class Backend(ABC):
    """`snapshot` and `reduce` start work and may return anything; `fetch` waits for it.

    When they return, training may change the tensors without changing the results.
    """

    @abstractmethod
    def owns(self, value: object) -> bool:
        """Whether this is one of the framework's tensors."""

    @abstractmethod
    def describe(self, tensor: Any) -> Spec:
        """Dtype and shape, without reading the values. Raises UnsupportedTensor."""

    @abstractmethod
    def snapshot(self, tensors: Sequence[Any], allocate: Allocate) -> list[Any]:
        """A copy of each tensor, which `fetch` turns into a dense C-ordered array."""

    @abstractmethod
    def reduce(self, tensors: Sequence[Any], columns: tuple[str, ...]) -> Any:
        """What `fetch` turns into a float64 matrix with a row per tensor.

        `columns` are among `statistics.MEASURED`; `statistics.measure` is their reference.
        """

    def send(self, pending: Sequence[Any]) -> None:  # noqa: B027
        """Start the transfer of those not yet on their way, when their step's work is done."""

    def is_ready(self, pending: Sequence[Any]) -> bool:
        """Whether `fetch` would return at once. Until it would, an ended step is set aside.

        Other threads ask, and then fetch, so neither may call the device once this is true.
        """
        return True

    def fetch(self, pending: Sequence[Any]) -> list[Array]:
        """All of a step's results, on the host. It may be called from another thread."""
        return list(pending)

    def wait(self) -> None:  # noqa: B027
        """Let all queued work finish, training's too. Only ranks that may stop call it."""

    def detached(self, tensor: Any) -> Any:
        """A plain tensor that a probe can compute with, unseen by training."""
        return tensor

    def flat(self, tensor: Any) -> Any | None:
        """Its values in any order, as a vector that can be sliced. None if that would be costly."""
        return self.detached(tensor).reshape(-1)

    def sample(self, tensor: Any) -> Any | None:
        """A few hundred of its values for a histogram, in a form that `snapshot` takes."""
        flat = self.flat(tensor)
        return None if flat is None else histograms.sample(flat, flat.shape[0])


class NumpyBackend(Backend):
    """NumPy arrays, and whatever NumPy can convert."""

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def to_array(self, tensor: Any) -> Array:
        """A subclass for a framework whose tensors live on the host overrides only this."""
        array = np.asarray(tensor)
        if array.dtype.kind == "O" and all(isinstance(item, str) for item in array.flat):
            return array.astype(str)
        return array

    def describe(self, tensor: Any) -> Spec:
        array = self.to_array(tensor)
        name = dtypes.name_of(array.dtype)
        if name is None:
            raise UnsupportedTensor(f"its dtype, {array.dtype}, has no stored form")
        return Spec(name, array.shape)

    def flat(self, tensor: Any) -> Any | None:
        return self.to_array(tensor).reshape(-1)

    def snapshot(self, tensors: Sequence[Any], allocate: Allocate) -> list[Any]:
        return [_copy(self.to_array(tensor), allocate) for tensor in tensors]

    def reduce(self, tensors: Sequence[Any], columns: tuple[str, ...]) -> Any:
        rows = [statistics.measure(self.to_array(tensor), columns) for tensor in tensors]
        return np.array(rows, np.float64)


def _copy(array: Array, allocate: Allocate) -> Array:
    if array.dtype.kind in "US":
        return array.copy()
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    copy = allocate(array.nbytes).view(native).reshape(array.shape)
    np.copyto(copy, array)
    return copy


NUMPY = NumpyBackend()
