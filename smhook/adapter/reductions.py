"""Statistics on a device, from a few of its framework's reductions.

A tensor is measured in pieces, which bounds the memory. `measure` queues the work for a batch of
them, and `merge` puts the numbers together once they are on the host.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from smhook.values import statistics
from smhook.values.statistics import Floats

#: The most values that are widened and reduced at once.
PIECE = 1 << 22


class Reductions(NamedTuple):
    """Each reduces a matrix along its rows, to a column of the same dtype."""

    min: Callable[[Any], Any]
    max: Callable[[Any], Any]
    mean: Callable[[Any], Any]
    #: The population's.
    std: Callable[[Any], Any]
    l2: Callable[[Any], Any]
    prod: Callable[[Any], Any]
    #: How many are true, in the widest float.
    count: Callable[[Any], Any]
    #: As NumPy's, for tensors of one shape.
    where: Callable[[Any, Any, Any], Any]


def to_measure(columns: Sequence[str]) -> tuple[str, ...]:
    """Merging spreads takes means, and some devices' extremes pass over a NaN."""
    means = [column.replace("std", "mean") for column in columns]
    return tuple(dict.fromkeys([*columns, *means, "nans"]))


def measure(by: Reductions, pieces: Any, columns: Sequence[str], may_overflow: bool) -> list[Any]:
    """A column for each of `to_measure(columns)`, from a matrix of wide floats with a piece a row.

    `may_overflow` unless the values were widened from a float of half the range or less.
    """
    scaled, scale = pieces, 1.0
    if may_overflow:
        largest = by.max(abs(pieces))
        # Only a finite number above 0 is more than its own half. Any number to the power 0 is 1.
        scale = by.where(largest > largest / 2, largest, largest**0)
        scaled = pieces / scale
    formulas = {
        "min": lambda: by.min(pieces),
        "max": lambda: by.max(pieces),
        "mean": lambda: by.mean(scaled) * scale,
        "std": lambda: by.std(scaled) * scale,
        "l2": lambda: by.l2(scaled) * scale,
        "nans": lambda: by.count(pieces != pieces),
        "infs": lambda: by.count(abs(pieces) == math.inf),
        "zeros": lambda: by.count(pieces == 0),
        "abs_mean": lambda: by.mean(abs(scaled)) * scale,
        "abs_min": lambda: by.min(abs(pieces)),
        "abs_std": lambda: by.std(abs(scaled)) * scale,
        "prod": lambda: by.prod(pieces),
    }
    return [formulas[column]() for column in to_measure(columns)]


def merge(
    tensors: int, pieces: Iterable[tuple[int, int]], rows: Floats, columns: Sequence[str]
) -> Floats:
    """A row for each tensor. For each of `rows`, `pieces` has its tensor's number and its size."""
    parts: list[list[dict[str, float]]] = [[] for _ in range(tensors)]
    for (index, size), row in zip(pieces, rows.tolist(), strict=True):
        part = dict(zip(to_measure(columns), row, strict=True), size=size)
        spoilt = dict.fromkeys(("min", "max", "abs_min") if part["nans"] else (), math.nan)
        parts[index] += [part | spoilt] if size else []
    empty = dict(zip(columns, statistics.measure(np.empty(0), columns), strict=True))
    merged = (statistics.merge(each) if each else empty for each in parts)
    return np.array([[known[column] for column in columns] for known in merged], np.float64)
