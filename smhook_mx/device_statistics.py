"""Statistics in float64 by MXNet's own operators, for arrays that are not on the host."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from mxnet import nd
from mxnet.ndarray import NDArray

from smhook.values import statistics
from smhook.values.statistics import Array

_PIECE = 1 << 22  # elements that are widened to float64 at a time


def start(tensors: Sequence[NDArray], columns: tuple[str, ...]) -> NDArray:
    """Queue the work, with no wait. The result has `_needed` for each piece of each tensor."""
    needed, device = _needed(columns), tensors[0].context
    numbers = [
        number.as_in_context(device)
        for tensor in tensors
        for piece in _pieces(tensor)
        for number in _measure(piece, needed)
    ]
    # The last number is there because MXNet cannot join nothing.
    return nd.concat(*numbers, nd.zeros(1, device, "float64"), dim=0)


def finish(numbers: Array, sizes: Sequence[int], columns: tuple[str, ...]) -> Array:
    """A row for each tensor, from what `start` measured."""
    needed = _needed(columns)
    rows = iter(numbers[:-1].reshape(-1, len(needed)).tolist())
    matrix = []
    for size in sizes:
        pieces = []
        for first in range(0, size, _PIECE):
            piece = dict(zip(needed, next(rows), strict=True), size=min(_PIECE, size - first))
            if piece["nans"]:  # MXNet's extremes pass over NaNs
                piece |= {name: math.nan for name in ("min", "max", "abs_min") if name in piece}
            pieces.append(piece)
        whole = statistics.merge(pieces) if pieces else None
        empty = np.empty(0)
        matrix.append([whole[x] for x in columns] if whole else statistics.measure(empty, columns))
    return np.array(matrix, np.float64)


def _needed(columns: tuple[str, ...]) -> tuple[str, ...]:
    """Merging the spreads of pieces takes their means."""
    means = [column.replace("std", "mean") for column in columns]
    return tuple(dict.fromkeys([*columns, *means, "nans"]))


def _pieces(tensor: NDArray) -> Iterator[NDArray]:
    if 0 in tensor.shape:
        return
    flat = (tensor if tensor.stype == "default" else tensor.tostype("default")).reshape(-1)
    for first in range(0, flat.size, _PIECE):
        yield flat[first : first + _PIECE].astype("float64")


def _measure(values: NDArray, needed: Sequence[str]) -> Iterator[NDArray]:
    magnitudes = values.abs()
    formulas = {
        "min": values.min,
        "max": values.max,
        "mean": lambda: _mean(values),
        "std": lambda: _std(values),
        "l2": lambda: _sum(values.square()).sqrt(),
        "nans": lambda: _sum(values != values),
        "infs": lambda: _sum(magnitudes == math.inf),
        "zeros": lambda: _sum(values == 0),
        "abs_mean": lambda: _mean(magnitudes),
        "abs_min": magnitudes.min,
        "abs_std": lambda: _std(magnitudes),
        "prod": values.prod,
    }
    return (formulas[name]().reshape(1) for name in needed)


def _sum(values: NDArray) -> NDArray:
    return values.sum().reshape(1)


def _mean(values: NDArray) -> NDArray:
    return _sum(values) / values.size


def _std(values: NDArray) -> NDArray:
    return _mean((values - _mean(values)).square()).sqrt()
