"""The sums of squares from which the global gradient norm follows."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from mxnet import nd
from mxnet.ndarray import NDArray

from smhook_mx.models import Parameter

#: `multi_sum_sq` takes many arrays in one call, but adds in float32, one value after another.
_SMALL = 1 << 14
_PIECE = 1 << 20


class Grouping:
    """Which gradients go into one call. Each question to an NDArray is a call into C."""

    def __init__(self, gradients: Mapping[Parameter, NDArray]) -> None:
        self._of = [(each, each.gradients) for each in gradients]
        self.small: dict[object, list[Parameter]] = {}
        self.to_convert: set[Parameter] = set()
        self.sparse: list[Parameter] = []
        self.large: list[Parameter] = []
        for parameter, gradient in gradients.items():
            if gradient.stype != "default":
                self.sparse.append(parameter)
            elif gradient.size > _SMALL:
                self.large.append(parameter)
            else:
                self.small.setdefault(gradient.context, []).append(parameter)
                if gradient.dtype != np.float32:
                    self.to_convert.add(parameter)

    def fits(self, parameters: Collection[Parameter]) -> bool:
        """A parameter that is cast or moved gets a new list of gradients."""
        return len(parameters) == len(self._of) and all(
            each is known and each.gradients is arrays
            for each, (known, arrays) in zip(parameters, self._of, strict=True)
        )


class Squares:
    """Each gradient's sum of squares. The work is queued now, ahead of any clipping."""

    def __init__(self, gradients: Mapping[Parameter, NDArray], grouping: Grouping) -> None:
        parts: list[tuple[list[Parameter], NDArray]] = []
        for each in grouping.sparse:
            parts.append(([each], _as_float32(gradients[each]).norm().square().reshape(1)))
        for each in grouping.large:
            parts += [([each], square) for square in _in_pieces(gradients[each])]
        for group in grouping.small.values():
            arrays = [
                _as_float32(gradients[each]) if each in grouping.to_convert else gradients[each]
                for each in group
            ]
            parts.append((group, nd.multi_sum_sq(*arrays, num_arrays=len(arrays))))
        self._owners = [parameters for parameters, _ in parts]
        self.vectors = [vector for _, vector in parts]

    def by_parameter(self, fetched: list[Any]) -> dict[Parameter, float]:
        """`fetched` is `vectors`, on the host."""
        totals: dict[Parameter, float] = {}
        for parameters, squares in zip(self._owners, fetched, strict=True):
            for parameter, square in zip(parameters, squares.tolist(), strict=True):
                totals[parameter] = totals.get(parameter, 0.0) + square
        return totals


def _in_pieces(gradient: NDArray) -> list[NDArray]:
    flat = gradient.reshape(-1)
    pieces = (flat[at : at + _PIECE] for at in range(0, flat.size, _PIECE))
    return [nd.dot(piece, piece).reshape(1) for piece in map(_as_float32, pieces)]


def _as_float32(array: NDArray) -> NDArray:
    return array.astype("float32", copy=False)
