"""Statistics on a device, from a few of its framework's reductions.

A tensor is measured in pieces, which bounds the memory. `measure` queues the work for a batch of
them, and `merge` puts the numbers together once they are on the host.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from smhook.values import statistics
from smhook.values.statistics import Array, Floats

#: The most values that are widened and reduced at once.
PIECE = 1 << 22

_COUNTS = ("nans", "infs", "zeros")
_COMBINED_BY: dict[str, np.ufunc] = {
    **dict.fromkeys(_COUNTS, np.add),
    "min": np.minimum,
    "abs_min": np.minimum,
    "max": np.maximum,
    "l2": np.hypot,
    "prod": np.multiply,
}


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
    tensors: int, pieces: Iterable[tuple[int, int]] | Array, rows: Floats, columns: Sequence[str]
) -> Floats:
    """A row for each tensor. For each of `rows`, `pieces` has its tensor's number and its size."""
    listed = pieces if isinstance(pieces, np.ndarray) else np.array(list(pieces), int)
    owners, sizes = listed.reshape(-1, 2).T
    counts = np.bincount(owners[sizes > 0], minlength=tensors)
    merged = np.empty((tensors, len(columns)))
    if not counts.all():
        merged[:] = statistics.measure(np.empty(0), columns)
    if len(filled := counts.nonzero()[0]):
        order = owners.argsort(kind="stable")
        order = order[sizes[order] > 0]
        parts = dict(zip(to_measure(columns), np.asarray(rows, float)[order].T, strict=True))
        with np.errstate(all="ignore"):
            known = _combine(parts, sizes[order], counts[filled])
        merged[filled] = np.array([known[column] for column in columns]).T
    return merged


def _combine(parts: dict[str, Floats], sizes: Array, counts: Array) -> dict[str, Floats]:
    """`parts` has the pieces' statistics, tensor after tensor, and `counts` how many each has."""
    starts = counts.cumsum() - counts
    share = sizes / np.add.reduceat(sizes, starts).repeat(counts)
    known = {x: by.reduceat(parts[x], starts) for x, by in _COMBINED_BY.items() if x in parts}
    for mean, std in (("mean", "std"), ("abs_mean", "abs_std")):
        if (means := parts.get(mean)) is not None:
            low, high = np.minimum.reduceat(means, starts), np.maximum.reduceat(means, starts)
            known[mean] = np.where(low == high, low, np.add.reduceat(share * means, starts))
        if std in parts:
            spreads = np.hypot(parts[std], parts[mean] - known[mean].repeat(counts))
            known[std] = np.hypot.reduceat(np.sqrt(share) * spreads, starts)
            known[std][~np.isfinite(known[mean])] = math.nan
    if (has_nan := known["nans"] > 0).any():
        for column in known.keys() - _COUNTS:
            known[column][has_nan] = math.nan
    return known
