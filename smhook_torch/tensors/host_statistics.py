"""Statistics of tensors in the CPU's memory.

Small tensors are joined and reduced together in float64. Large ones are read once from memory,
in pieces that stay in cache. What those short cuts cannot get right, such as non-finite values
or a spread far below the mean, goes to the float64 reference.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smhook.adapter import Array, Floats, statistics
from smhook_torch import _private
from smhook_torch.tensors.plain import borrow, flat_view

_SMALL = 1 << 14
_BATCH = 1 << 17
_PIECE = 1 << 20
#: float32 sums are exact enough over this many values; float64 adds up the rows.
_ROW = 1 << 11
_FAST_COLUMNS = frozenset(statistics.HEALTH)
_FAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
#: Between these, squares and their sums neither overflow nor vanish in float32.
_SAFE_LOW, _SAFE_HIGH = 1e-15, 1e16
_ONES = np.ones(_ROW, np.float32)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.piece = np.empty(_PIECE, np.float32)
        self.work = np.empty(_PIECE, np.float32)
        self.wide = np.empty(_BATCH + _SMALL, np.float64)


_scratch = _Scratch()


def measure(tensors: Sequence[Tensor], columns: tuple[str, ...]) -> Floats:
    """A row for each plain tensor. Call this under `no_grad`."""
    rows = np.empty((len(tensors), len(columns)))
    is_fast = _FAST_COLUMNS.issuperset(columns)
    sizes = np.array([x.numel() * (x.dtype in _FAST_DTYPES) for x in tensors], int) * is_fast
    small = ((sizes > 0) & (sizes <= _SMALL)).nonzero()[0]
    hard: list[int] = (sizes == 0).nonzero()[0].tolist()
    with np.errstate(all="ignore"):
        for index in (sizes > _SMALL).nonzero()[0].tolist():
            if (known := _measure_large(tensors[index], columns)) is None:
                hard.append(index)
            else:
                rows[index] = [known[column] for column in columns]
        if len(small):
            batches = _joined([tensors[index] for index in small.tolist()], sizes[small])
            sums = np.concatenate([_sums(*batch, columns) for batch in batches], axis=1)
            rows[small], is_right = _from_sums(sums, sizes[small], columns)
            hard += small[~is_right].tolist()
    for index in hard:
        rows[index] = measure_exactly(tensors[index], columns)
    return rows


def _joined(tensors: list[Tensor], sizes: Array) -> Iterator[tuple[Array, Array]]:
    """Batches of their values end to end, as float32, with the place where each tensor starts."""
    starts, first = sizes.cumsum() - sizes, 0
    while first < len(tensors):
        last = starts.searchsorted(starts[first] + _BATCH)
        values = _private.joined(tensors[first:last]).float()
        yield borrow(values), starts[first:last] - starts[first]
        first = last


def _sums(values: Array, starts: Array, columns: tuple[str, ...]) -> Floats:
    """A column for each tensor, which `_from_sums` reads."""
    wide, sums = _scratch.wide[: values.size], np.zeros((6, len(starts)))
    sums[0], sums[1] = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    if "zeros" in columns and (is_zero := values == 0).any():
        sums[2] = np.add.reduceat(is_zero.view(np.uint8), starts, dtype=np.uint16)
    np.copyto(wide, values)
    sums[3] = np.add.reduceat(wide, starts)
    if "abs_mean" in columns:
        sums[4] = np.add.reduceat(np.abs(wide, out=wide), starts)
    sums[5] = np.add.reduceat(np.square(wide, out=wide), starts)
    return sums


def _from_sums(sums: Floats, sizes: Array, columns: tuple[str, ...]) -> tuple[Floats, Array]:
    """The rows, and which of them can be trusted."""
    low, high, zeros, total, magnitude, squares = sums
    mean = total / sizes
    variance = np.where(low == high, 0.0, squares / sizes - mean * mean)
    known: dict[str, Any] = {"min": low, "max": high, "mean": mean, "nans": 0.0, "infs": 0.0}
    known |= {"abs_mean": magnitude / sizes, "zeros": zeros}
    known |= {"l2": np.sqrt(squares), "std": np.sqrt(variance)}
    table = np.empty((len(sizes), len(columns)))
    for index, column in enumerate(columns):
        table[:, index] = known[column]
    return table, np.isfinite(squares) & ((low == high) | (variance > 1e-8 * mean * mean))


def _pieces(flat: Tensor) -> Iterator[Tensor]:
    """As float32. Each is good until the next is taken."""
    for part in flat.split(_PIECE) if flat.numel() > _PIECE else [flat]:
        is_single = part.dtype is torch.float32
        yield part if is_single else torch.from_numpy(_scratch.piece[: part.numel()]).copy_(part)


def _measure_large(tensor: Tensor, columns: tuple[str, ...]) -> dict[str, float] | None:
    """None if float32 is not enough."""
    parts = []
    zeros, magnitude = 0, 0.0
    for part in _pieces(flat_view(tensor)):
        piece, size = borrow(part), part.numel()
        mean = _sum(piece) / size  # first, as it is the quickest to bring the piece into cache
        low, high = map(float, torch.aminmax(part))
        largest = max(-low, high)
        if not (_SAFE_LOW < largest < _SAFE_HIGH or largest == 0):
            return None
        spread = sum_of_squares(piece) - size * mean * mean
        if spread < size * mean * mean:
            # The subtraction lost digits, so measure again around the mean.
            centre = np.float32(low if low == high else mean)
            centred = np.subtract(piece, centre, out=_scratch.work[:size])
            rest = _sum(centred) / size
            mean, spread = float(centre) + rest, sum_of_squares(centred) - size * rest * rest
        if "abs_mean" in columns:
            has_both_signs = low < 0 < high
            work = _scratch.work[:size]
            magnitude += _sum(np.abs(piece, out=work)) if has_both_signs else abs(mean) * size
        if "zeros" in columns and low <= 0 <= high:
            zeros += int(np.count_nonzero(piece == 0))
        parts.append((size, low, high, mean, spread))
    sizes, lows, highs, means, spreads = zip(*parts, strict=True)
    size = sum(sizes)
    mean = math.fsum(n * x for n, x in zip(sizes, means, strict=True)) / size
    between = sum(n * (x - mean) ** 2 for n, x in zip(sizes, means, strict=True))
    variance = max(sum(spreads) + between, 0.0) / size
    return {
        "min": min(lows),
        "max": max(highs),
        "mean": mean,
        "std": math.sqrt(variance),
        "l2": math.sqrt(size * (variance + mean * mean)),
        "abs_mean": magnitude / size,
        "zeros": zeros,
        "nans": 0,
        "infs": 0,
    }


def _sum(values: Array) -> float:
    whole = values.size - values.size % _ROW
    total = float(np.add.reduce(values[:whole].reshape(-1, _ROW) @ _ONES, None, np.float64))
    return total if whole == values.size else total + float(values[whole:].sum(dtype=np.float64))


def sum_of_squares(values: Array) -> float:
    whole = values.size - values.size % _ROW
    rows = values[:whole].reshape(-1, 1, _ROW)
    total = float(np.add.reduce(rows @ rows.swapaxes(1, 2), None, np.float64))
    return total if whole == values.size else total + float(values[whole:] @ values[whole:])


def measure_exactly(tensor: Tensor, columns: tuple[str, ...]) -> list[float]:
    flat = flat_view(tensor).resolve_conj()
    if flat.is_floating_point() and flat.element_size() < 4:
        flat = flat.float()
    elif flat.dtype is torch.bool:
        flat = flat.view(torch.uint8)
    return statistics.measure(borrow(flat) if flat.numel() else np.empty(0), columns)
