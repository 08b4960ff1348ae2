"""Comparing one tensor of two steps: whole where both have it, else by its statistics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from smhook.values import statistics
from smhook.values.info import UNKNOWN_SHAPE, Kind
from smhook.values.names import FINGERPRINT, LABELS
from smhook.values.statistics import Array
from smhook.values.step import Step

_PIECE = 1 << 20
#: A statistic that a device computed and one computed by the reader differ by their rounding.
_ROUNDING = 1e-5
_COUNTS = ("nans", "infs")
_SPREADS: tuple[str, ...] = ("std", "variance", "abs_std", "abs_variance")
#: No tolerance on the elements puts a bound on these.
_UNBOUNDED = ("zeros", "prod", "abs_prod")
_CHECKSUMS = {FINGERPRINT: "the batches differ", LABELS: "the labels differ"}


class Mismatch(NamedTuple):
    what: str
    a: Any
    b: Any
    message: str


@dataclass(frozen=True)
class Tolerance:
    """Elements agree if `|a - b| <= atol + rtol * max(|a|, |b|)`. NaN agrees with NaN."""

    rtol: float
    atol: float


class Side:
    """One step, with its stored statistics by tensor."""

    def __init__(self, step: Step, is_smdebugs: bool = False) -> None:
        self.step = step
        self._is_smdebugs = is_smdebugs
        self.stored: dict[str, dict[str, float]] = {}
        for names, columns, values in step.blocks:
            for name, row in zip(names, values.tolist(), strict=True):
                self.stored.setdefault(name, {}).update(zip(columns, row, strict=True))

    def is_whole(self, name: str) -> bool:
        return name in self.step.tensors or name in self.step.scalars

    def may_have_sample_spread(self, name: str) -> bool:
        """smdebug stored the `std` of a sample under PyTorch, where ours is the population's."""
        return self._is_smdebugs and not self.is_whole(name)

    def may_be_sampled(self, name: str) -> bool:
        """Whether it is a large output that only `health` measured."""
        step = self.step
        if math.prod(step.specs[name].shape) <= statistics.SAMPLED_ABOVE or self.is_whole(name):
            return False
        info = step.infos[name]
        is_health = "health" in info.collections and name not in (step.asked or ())
        return is_health and info.kind in (Kind.OUTPUT, Kind.PREDICTION)

    def known(self, name: str, wanted: list[str]) -> dict[str, float]:
        """Those of the wanted statistics that can be had."""
        value = self.step.value(name)
        if value is not None:
            has_any = statistics.has_statistics(self.step.specs[name].dtype)
            measured = statistics.measure(value, wanted) if has_any else []
            return dict(zip(wanted, measured, strict=has_any))
        stored, shape = self.stored.get(name, {}), self.step.specs[name].shape
        known = stored if shape == UNKNOWN_SHAPE else stored | {"size": math.prod(shape)}
        derived = {column: statistics.derive(column, known) for column in wanted}
        return {column: float(value) for column, value in derived.items() if value is not None}


def compare(name: str, a: Side, b: Side, tolerance: Tolerance) -> Mismatch | bool:
    """How the tensor differs; else whether there were any values to compare."""
    shapes = a.step.specs[name].shape, b.step.specs[name].shape
    sizes = [math.prod(shape) for shape in shapes if shape != UNKNOWN_SHAPE]
    # Frameworks disagree on whether a number has the shape () or (1,).
    if len(sizes) == 2 and shapes[0] != shapes[1] and sizes != [1, 1]:
        return Mismatch("shape", *shapes, f"its shape is {shapes[0]} against {shapes[1]}")
    if name in a.step.scalars and a.step.scalars[name] == b.step.scalars.get(name):
        return True
    if name in _CHECKSUMS:  # near ones are no more alike than far ones
        return Mismatch("checksum", a.step.scalars[name], b.step.scalars[name], _CHECKSUMS[name])
    if a.is_whole(name) and b.is_whole(name):
        first, second = np.asarray(a.step.value(name)), np.asarray(b.step.value(name))
        return _compare_values(first, second, tolerance) or True
    if a.stored.get(name) and a.stored[name] == b.stored.get(name):
        return True
    return _compare_statistics(name, a, b, sizes, tolerance)


def _compare_statistics(
    name: str, a: Side, b: Side, sizes: list[int], tolerance: Tolerance
) -> Mismatch | bool:
    stored = [list(side.stored.get(name, ())) for side in (a, b)]
    columns = [
        x for x in dict.fromkeys([*_COUNTS, *stored[0], *stored[1], "l2"]) if x in statistics.ALL
    ]
    first_known, second_known = a.known(name, columns), b.known(name, columns)
    is_like_for_like = stored[0] == stored[1] and a.is_whole(name) == b.is_whole(name)
    sampled = a.may_be_sampled(name), b.may_be_sampled(name)
    is_like_for_like &= sampled[0] == sampled[1]
    rtol = tolerance.rtol if is_like_for_like else max(tolerance.rtol, _ROUNDING)
    left_out = _SPREADS if a.may_have_sample_spread(name) != b.may_have_sample_spread(name) else ()
    if any(sampled) and (rtol or tolerance.atol):  # the samples may be of different elements
        left_out += statistics.ESTIMATED
    shared = [x for x in first_known if x in second_known and x not in left_out]
    gaps = {x: _gap(x, first_known, second_known, sizes, rtol, tolerance.atol) for x in shared}
    if not any(gaps.values()):
        return bool(shared)
    column = max(gaps, key=gaps.__getitem__)
    x, y = first_known[column], second_known[column]
    return Mismatch(column, x, y, f"its {column} is {x:.9g} against {y:.9g}")


def _gap(
    column: str,
    a: Mapping[str, float],
    b: Mapping[str, float],
    sizes: list[int],
    rtol: float,
    atol: float,
) -> float:
    """How far the statistic moved, for its scale. 0 if elements within the tolerance could."""
    x, y = a[column], b[column]
    if x == y or (math.isnan(x) and math.isnan(y)):
        return 0.0
    if column in _UNBOUNDED and (rtol or atol):
        return 0.0
    if column in _COUNTS or not (math.isfinite(x) and math.isfinite(y)):
        return math.inf
    plain, size = column.removeprefix("abs_"), max([*sizes, 1])
    if plain == "variance":
        x, y = math.sqrt(abs(x)), math.sqrt(abs(y))
    weight = {"sum": size, "l1": size, "l2": math.sqrt(size)}.get(plain, 1)
    scale = max(abs(x), abs(y), size * (column == "zeros"))
    if sizes and plain in ("mean", "sum", "std", "variance"):
        # These can be near zero while the elements are not.
        norm = max(a.get("l2", 0.0), b.get("l2", 0.0))
        scale = max(scale, weight * norm / math.sqrt(size))
    return abs(x - y) / scale if abs(x - y) > weight * atol + rtol * scale else 0.0


def _compare_values(a: Array, b: Array, tolerance: Tolerance) -> Mismatch | None:
    flat_a, flat_b = a.reshape(-1), b.reshape(-1)
    count, largest, place = 0, -1.0, 0
    for start in range(0, a.size, _PIECE):
        gaps = _gaps(flat_a[start : start + _PIECE], flat_b[start : start + _PIECE], tolerance)
        count += int(np.count_nonzero(gaps))
        if gaps.max() > largest:
            largest, place = float(gaps.max()), start + int(gaps.argmax())
    if not count:
        return None
    x, y = flat_a[place].item(), flat_b[place].item()
    if a.size == 1:
        return Mismatch("values", x, y, f"it is {x!r} against {y!r}")
    index = [int(each) for each in np.unravel_index(place, a.shape)]
    message = f"{count} of {a.size} elements differ, most at {index}: {x!r} against {y!r}"
    return Mismatch("values", x, y, message)


def _gaps(a: Array, b: Array, tolerance: Tolerance) -> Array:
    """How far each pair of elements lies apart, and 0 where that is within the tolerance."""
    kinds = {a.dtype.kind, b.dtype.kind}
    if "U" in kinds:
        return np.where(a.astype(str) == b.astype(str), 0.0, np.inf)
    wide = np.complex128 if "c" in kinds else np.float64
    x, y = a.astype(wide), b.astype(wide)
    with np.errstate(all="ignore"):
        gaps = np.abs(x - y)
        if kinds <= set("iu"):  # beyond 2**53, float64 takes neighbours for equal
            gaps = np.maximum(gaps, a != b)
        else:
            gaps[~(np.isfinite(x) & np.isfinite(y))] = np.inf
            gaps[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
        allowed = tolerance.atol + tolerance.rtol * np.maximum(np.abs(x), np.abs(y))
        return np.where(np.isfinite(gaps) & (gaps <= allowed), 0.0, gaps)
