"""Statistics of tensors in the CPU's memory.

Small tensors are joined and reduced together in float64. Large ones are read once from memory,
in pieces that stay in cache. What those short cuts cannot get right, such as non-finite values
or a spread far below the mean, goes to the float64 reference.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from smhook.adapter import Array, Floats, statistics
from smhook_torch import _private
from smhook_torch.tensors.plain import borrow, flat_view

_SMALL = 1 << 14
_BATCH = 1 << 17
_BATCHES_HELD = 3
_PIECE = 1 << 20
#: float32 sums are exact enough over this many values; float64 adds up the rows.
_ROW = 1 << 11
_FAST_COLUMNS = frozenset(statistics.HEALTH)
_FAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
#: Between these, squares and their sums neither overflow nor vanish in float32.
_SAFE_LOW, _SAFE_HIGH = 1e-15, 1e16


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.piece = np.empty(_PIECE, np.float32)
        self.work = np.empty(_PIECE, np.float32)
        self.wide = np.empty(_BATCH + _SMALL, np.float64)


_scratch = _Scratch()


class _Batch(NamedTuple):
    """Small tensors, by their indices, and where each starts when they lie end to end."""

    indices: list[int]
    starts: Array
    sizes: Floats


def queue(tensors: Sequence[Tensor], columns: tuple[str, ...]) -> Callable[[], Floats]:
    """What gives a row for each plain tensor, as it is now. Call this under `no_grad`.

    The last few small ones are only copied. Training empties the processor's caches, so a step's
    batches are quicker to reduce one after another than each at its own moment.
    """
    rows, is_fast = np.empty((len(tensors), len(columns))), _FAST_COLUMNS.issuperset(columns)
    sizes = [x.numel() if is_fast and x.dtype in _FAST_DTYPES else 0 for x in tensors]
    batches, others = _sort(tuple(sizes))
    for index in others:
        with np.errstate(all="ignore"):
            known = _measure_large(tensors[index], columns) if sizes[index] else None
        rows[index] = (
            [known[x] for x in columns] if known else measure_exactly(tensors[index], columns)
        )
    held: list[tuple[_Batch, Array]] = []

    def finish() -> Floats:
        while held:
            batch, values = held.pop()
            with np.errstate(all="ignore"):
                rows[batch.indices] = _measure_small(batch, values, columns)
        return rows

    for batch in batches:
        if len(held) == _BATCHES_HELD:
            finish()
        joined = _private.joined([tensors[index] for index in batch.indices])
        if len(batch.indices) == 1 or joined.dtype is not torch.float32:
            joined = joined.to(torch.float32, copy=True)
        held.append((batch, joined.numpy()))
    return finish


@functools.lru_cache(maxsize=256)
def _sort(sizes: tuple[int, ...]) -> tuple[list[_Batch], list[int]]:
    """Batches of the small tensors, and the indices of the others."""
    small = [index for index, size in enumerate(sizes) if 0 < size <= _SMALL]
    counts = np.array([sizes[index] for index in small], int)
    starts, first, batches = counts.cumsum() - counts, 0, []
    while first < len(small):
        part = slice(first, starts.searchsorted(starts[first] + _BATCH))
        batches.append(_Batch(small[part], starts[part] - starts[first], 1.0 * counts[part]))
        first = part.stop
    return batches, sorted(set(range(len(sizes))).difference(small))


def _measure_small(batch: _Batch, values: Array, columns: tuple[str, ...]) -> Floats:
    _, starts, sizes = batch
    wide, table = _scratch.wide[: values.size], np.zeros((len(statistics.HEALTH), len(starts)))
    low, high, mean, std, l2, abs_mean, zeros, _, _ = table
    low[:], high[:] = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    if "zeros" in columns:
        zeros[:] = np.add.reduceat((values == 0).view(np.uint8), starts, dtype=np.uint16)
    wide[:] = values
    mean[:] = np.add.reduceat(wide, starts) / sizes
    if "abs_mean" in columns:
        abs_mean[:] = np.add.reduceat(np.abs(wide, out=wide), starts) / sizes
    squares, level = np.add.reduceat(np.multiply(wide, wide, out=wide), starts), mean * mean
    varies = low != high
    variance = (squares / sizes - level) * varies
    l2[:], std[:] = np.sqrt(squares), np.sqrt(np.abs(variance))
    rows = table.take([statistics.HEALTH.index(column) for column in columns], 0).T
    # A NaN or an infinity makes the variance a NaN, which fails this too.
    for row, is_right in enumerate((variance >= 1e-8 * level * varies).tolist()):
        if not is_right:
            own = values[starts[row] : starts[row] + int(sizes[row])]
            rows[row] = statistics.measure(own, columns)
    return rows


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
    """PyTorch adds in a cascade, which keeps the digits. BLAS would start threads of its own."""
    return torch.from_numpy(values).sum().item()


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
