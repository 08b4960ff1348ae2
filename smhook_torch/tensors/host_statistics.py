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

#: Tensors by their index, grouped by dtype and shape.
_Alike = dict[tuple[torch.dtype, torch.Size], dict[int, Tensor]]


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.piece = np.empty(_PIECE, np.float32)
        self.work = np.empty(_PIECE, np.float32)
        self.wide = np.empty(_BATCH, np.float64)


_scratch = _Scratch()


def measure(tensors: Sequence[Tensor], columns: tuple[str, ...]) -> Floats:
    """A row for each plain tensor. Call this under `no_grad`."""
    rows = np.empty((len(tensors), len(columns)))
    is_fast = _FAST_COLUMNS.issuperset(columns)
    small: _Alike = {}
    hard = []
    with np.errstate(all="ignore"):
        for index, tensor in enumerate(tensors):
            size, dtype = tensor.numel(), tensor.dtype
            if not is_fast or not size or dtype not in _FAST_DTYPES:
                hard.append(index)
            elif size <= _SMALL:
                small.setdefault((dtype, tensor.shape), {})[index] = tensor
            elif (known := _measure_large(tensor, columns)) is not None:
                rows[index] = [known[column] for column in columns]
            else:
                hard.append(index)
        for batch, sizes, values in _joined(small):
            rows[batch], is_right = _measure_small(values, sizes, columns)
            if not is_right.all():
                hard += np.array(batch)[~is_right].tolist()
    for index in hard:
        rows[index] = _measure_exactly(tensors[index], columns)
    return rows


def _joined(groups: _Alike) -> Iterator[tuple[list[int], Array, Array]]:
    """Batches of indices, with their sizes and their values end to end, in scratch memory."""
    memory = torch.from_numpy(_scratch.piece)
    indices: list[int] = []
    sizes: list[int] = []
    end = 0
    for (dtype, shape), group in groups.items():
        size, keys, members = shape.numel(), list(group), list(group.values())
        for first in range(0, len(keys), _BATCH // size):
            chosen = slice(first, first + _BATCH // size)
            count = len(keys[chosen])
            if end + count * size > _BATCH:
                yield indices, np.array(sizes), _scratch.piece[:end]
                indices, sizes, end = [], [], 0
            place = memory[end : end + count * size].view(count, *shape)
            if dtype is torch.float32:
                torch.stack(members[chosen], out=place)
            else:
                place.copy_(torch.stack(members[chosen]) if count > 1 else members[first])
            indices += keys[chosen]
            sizes += [size] * count
            end += count * size
    if indices:
        yield indices, np.array(sizes), _scratch.piece[:end]


def _starts(sizes: Array) -> Array:
    return sizes.cumsum() - sizes  # type: ignore[no-any-return]


def _widened(values: Array) -> Floats:
    wide = _scratch.wide[: values.size]
    np.copyto(wide, values)
    return wide


def _measure_small(values: Array, sizes: Array, columns: tuple[str, ...]) -> tuple[Floats, Array]:
    """The rows, and which of them can be trusted."""
    starts = _starts(sizes)
    wide = _widened(values)
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    mean = np.add.reduceat(wide, starts) / sizes
    known: dict[str, Any] = {"min": low, "max": high, "mean": mean, "nans": 0.0, "infs": 0.0}
    if "abs_mean" in columns:
        known["abs_mean"] = np.add.reduceat(np.abs(wide, out=wide), starts) / sizes
    if "zeros" in columns:
        known["zeros"] = np.add.reduceat(values == 0, starts, dtype=np.int32)
    squares = np.add.reduceat(np.square(wide, out=wide), starts)
    variance = np.where(low == high, 0.0, squares / sizes - mean * mean)
    known["l2"], known["std"] = np.sqrt(squares), np.sqrt(variance)
    table = np.empty((len(sizes), len(columns)))
    for index, column in enumerate(columns):
        table[:, index] = known[column]
    return table, np.isfinite(squares) & ((low == high) | (variance > 1e-6 * mean * mean))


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
        spread = _sum_of_squares(piece) - size * mean * mean
        if spread < size * mean * mean:
            # The subtraction lost digits, so measure again around the mean.
            centre = np.float32(low if low == high else mean)
            centred = np.subtract(piece, centre, out=_scratch.work[:size])
            rest = _sum(centred) / size
            mean, spread = float(centre) + rest, _sum_of_squares(centred) - size * rest * rest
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


def _sum_of_squares(values: Array) -> float:
    whole = values.size - values.size % _ROW
    rows = values[:whole].reshape(-1, 1, _ROW)
    total = float(np.add.reduce(rows @ rows.swapaxes(1, 2), None, np.float64))
    return total if whole == values.size else total + float(values[whole:] @ values[whole:])


def _measure_exactly(tensor: Tensor, columns: tuple[str, ...]) -> list[float]:
    flat = flat_view(tensor).resolve_conj()
    if flat.is_floating_point() and flat.element_size() < 4:
        flat = flat.float()
    elif flat.dtype is torch.bool:
        flat = flat.view(torch.uint8)
    return statistics.measure(borrow(flat) if flat.numel() else np.empty(0), columns)
