"""What each statistic means: the float64 reference, and how one follows from others.

Norms are element-wise and `std` is the population's. NaNs and infinities spread as they do in
NumPy. Complex values count by their magnitude. An empty tensor has NaN for min, max, means and
spreads.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]

#: What a backend can be asked to measure.
MEASURED = (
    *("min", "max", "mean", "std", "l2", "nans", "infs"),
    *("abs_mean", "zeros", "abs_min", "abs_std", "prod"),
)
HEALTH = ("min", "max", "mean", "std", "l2", "abs_mean", "zeros", "nans", "infs")
#: For an output of more values than this, `health` may take these columns from a sample.
SAMPLED_ABOVE = 1 << 16
ESTIMATED = ("mean", "std", "abs_mean", "zeros", "nans", "infs")


def _total(mean: Any, size: Any) -> Any:
    return np.where(size == 0, 0.0, mean * size)


_DERIVED: dict[str, tuple[tuple[str, ...], Callable[..., Any]]] = {
    "variance": (("std",), np.square),
    "sum": (("mean", "size"), _total),
    "l1": (("abs_mean", "size"), _total),
    "abs_max": (("min", "max"), lambda low, high: np.maximum(np.abs(low), np.abs(high))),
    "abs_variance": (("abs_std",), np.square),
    "abs_sum": (("abs_mean", "size"), _total),
    "abs_prod": (("prod",), np.abs),
    "abs_l1": (("abs_mean", "size"), _total),
    "abs_l2": (("l2",), np.abs),
}
ALL = (*MEASURED, *_DERIVED)

_PIECE = 1 << 16  # elements that stay in cache as float64


def to_measure(columns: Iterable[str]) -> tuple[str, ...]:
    """The measured statistics from which all of `columns` follow."""
    needed = {part for column in columns for part in _DERIVED.get(column, ((column,),))[0]}
    return tuple(column for column in MEASURED if column in needed)


def derive(column: str, known: Mapping[str, Any]) -> Any | None:
    """`column` from the `known` statistics (numbers or arrays, with "size"), or None."""
    if column in known:
        return known[column]
    parts, formula = _DERIVED.get(column, (("",), None))
    if formula is None or not all(part in known for part in parts):
        return None
    with np.errstate(all="ignore"):
        return formula(*(known[part] for part in parts))


def has_statistics(dtype: str) -> bool:
    return dtype != "string"


def measure(array: Array, columns: Sequence[str]) -> list[float]:
    """Any statistics of `array`, in float64, with little memory beyond the array's own."""
    flat = np.asarray(array).reshape(-1)
    needed = to_measure(columns)
    with np.errstate(all="ignore"):
        starts = range(0, max(flat.size, 1), _PIECE)
        pieces = [_measure_piece(flat[start : start + _PIECE], needed) for start in starts]
    known = merge(pieces)
    return [float(derive(column, known)) for column in columns]  # type: ignore[arg-type]


def _measure_piece(piece: Array, needed: Sequence[str]) -> dict[str, float]:
    if piece.size == 0:
        neutral = {"l2": 0.0, "nans": 0.0, "infs": 0.0, "zeros": 0.0, "prod": 1.0}
        return {"size": 0} | {column: neutral.get(column, math.nan) for column in needed}
    values = np.abs(piece.astype(np.complex128)) if piece.dtype.kind == "c" else piece
    values = values.astype(np.float64)
    low, high = float(values.min()), float(values.max())
    known: dict[str, Any] = {"size": values.size, "min": low, "max": high, "nans": 0.0, "infs": 0.0}
    if "zeros" in needed:
        known["zeros"] = values.size - np.count_nonzero(values != 0)
    if "prod" in needed:
        known["prod"] = float(values.prod())
    if "abs_min" in needed:
        known["abs_min"] = float(np.abs(values).min())
    scale, largest = 1.0, max(-low, high)
    if not (math.isfinite(low) and math.isfinite(high)):
        known["nans"] = np.count_nonzero(np.isnan(values))
        known["infs"] = np.count_nonzero(np.isinf(values))
    elif largest > 1e140 or 0 < largest < 1e-140:  # squares would leave float64's range
        scale = largest
        values /= scale
    known["l2"] = math.sqrt(_sum_of_squares(values)) * scale
    known["mean"], known["std"] = _mean_and_std(values, scale)
    if "abs_std" in needed:
        known["abs_mean"], known["abs_std"] = _mean_and_std(np.abs(values), scale)
    elif "abs_mean" in needed:
        known["abs_mean"] = known["mean"] if low >= 0 else np.abs(values).mean() * scale
    return known


def _sum_of_squares(values: Floats) -> float:
    return float(np.einsum("i,i", values, values))  # no temporary, and no BLAS threads


def _mean_and_std(values: Floats, scale: float) -> tuple[float, float]:
    mean = float(values.sum()) / values.size
    return mean * scale, math.sqrt(_sum_of_squares(values - mean) / values.size) * scale


def merge(parts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The measured statistics of a whole, from those of its disjoint parts, each with "size"."""
    filled = [part for part in parts if part["size"]]
    if len(filled) <= 1:
        return dict((filled or parts)[0])
    shared = [column for column in filled[0] if all(column in part for part in filled)]
    table = {column: np.array([part[column] for part in filled], float) for column in shared}
    share = table["size"] / table["size"].sum()
    combine: dict[str, Callable[[Floats], Any]] = {
        **dict.fromkeys(("size", "nans", "infs", "zeros"), np.sum),
        **dict.fromkeys(("min", "abs_min"), np.min),
        **dict.fromkeys(("mean", "abs_mean"), lambda means: (share * means).sum()),
        "max": np.max,
        "prod": np.prod,
        "l2": _norm,
    }
    with np.errstate(all="ignore"):
        whole = {name: float(combine[name](table[name])) for name in shared if name in combine}
        for std, mean in (("std", "mean"), ("abs_std", "abs_mean")):
            if std in table and mean in table:
                spread = np.hypot(table[std], table[mean] - whole[mean])
                whole[std] = _norm(np.sqrt(share) * spread) if np.isfinite(whole[mean]) else np.nan
    return whole


def _norm(values: Floats) -> float:
    return math.nan if np.isnan(values).any() else math.hypot(*values)


def of_numbers(values: Floats) -> dict[str, Array]:
    """The measured statistics of many one-element tensors."""
    magnitudes, spread = np.abs(values), np.where(np.isfinite(values), np.float32(0), np.nan)
    return {
        **dict.fromkeys(("min", "max", "mean", "prod"), values),
        **dict.fromkeys(("l2", "abs_mean", "abs_min"), magnitudes),
        **dict.fromkeys(("std", "abs_std"), spread),
        "nans": np.isnan(values),
        "infs": np.isinf(values),
        "zeros": values == 0,
        "size": np.ones(len(values), bool),
    }
