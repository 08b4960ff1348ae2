"""The sums of squares from which the global gradient norm follows."""

from collections.abc import Mapping
from typing import Any

from mxnet import nd
from mxnet.ndarray import NDArray

from smhook_mx.arrays import classic
from smhook_mx.models import Parameter

#: `multi_sum_sq` takes many arrays in one call, but adds in float32, one value after another.
_SMALL = 1 << 14
_PIECE = 1 << 20


class Squares:
    """Each gradient's sum of squares. The work is queued now, ahead of any clipping."""

    def __init__(self, gradients: Mapping[Parameter, NDArray]) -> None:
        self._parts: list[tuple[list[Parameter], NDArray]] = []
        small: dict[object, dict[Parameter, NDArray]] = {}
        for parameter, gradient in gradients.items():
            gradient = classic(gradient)
            if gradient.stype != "default":
                self._parts.append(([parameter], _as_float32(gradient).norm().square().reshape(1)))
            elif gradient.size <= _SMALL:
                small.setdefault(gradient.context, {})[parameter] = _as_float32(gradient)
            else:
                self._parts += [([parameter], square) for square in _in_pieces(gradient)]
        for group in small.values():
            squares = nd.multi_sum_sq(*group.values(), num_arrays=len(group))
            self._parts.append((list(group), squares))

    @property
    def vectors(self) -> list[NDArray]:
        return [vector for _, vector in self._parts]

    def by_parameter(self, fetched: list[Any]) -> dict[Parameter, float]:
        """`fetched` is `vectors`, on the host."""
        totals: dict[Parameter, float] = {}
        for (parameters, _), squares in zip(self._parts, fetched, strict=True):
            for parameter, square in zip(parameters, squares.tolist(), strict=True):
                totals[parameter] = totals.get(parameter, 0.0) + square
        return totals


def _in_pieces(gradient: NDArray) -> list[NDArray]:
    flat = gradient.reshape(-1)
    pieces = (flat[at : at + _PIECE] for at in range(0, flat.size, _PIECE))
    return [nd.dot(piece, piece).reshape(1) for piece in map(_as_float32, pieces)]


def _as_float32(array: NDArray) -> NDArray:
    return array.astype("float32", copy=False)
