"""Statistics of tensors on an accelerator, queued with no wait for any result.

Tensors are joined into a matrix, each padded to whole rows, and a few operations reduce all the
rows at once. Sums are in float32, of values that are scaled and centred row by row. The host
puts each tensor's rows together, in float64.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from smhook.adapter import Array, Floats, reductions
from smhook_torch.tensors import devices
from smhook_torch.tensors.plain import flat_view, pieces_of

#: The size of a matrix. At most two exist at a time, and a mask.
MATRIX_BYTES = 24 << 20
_WIDEST_ROW = 1 << 15
#: The integer type of a float's width, the lowest bit of its exponent, and all those bits.
_EXPONENTS = {
    torch.float32: (torch.int32, 1 << 23, 0xFF << 23),
    torch.float64: (torch.int64, 1 << 52, 0x7FF << 52),
}

#: Tensors or parts of them, each with its tensor's index and its size.
_Pieces = list[tuple[int, int, Tensor]]


def queue(
    tensors: Sequence[Tensor], columns: tuple[str, ...]
) -> tuple[list[Tensor], Callable[[list[Array]], Floats]]:
    """Small results on the device, and what makes a row for each tensor from their values."""
    count, measured = len(tensors), reductions.to_measure(columns)
    results, places = [], [np.empty((0, 2), int)]
    sums: dict[str, Tensor] = {}
    for pieces, width in _batches(tensors):
        owners, sizes, _ = zip(*pieces, strict=True)
        heights = -(-np.array(sizes) // width)
        lengths = np.full(heights.sum(), width)
        lengths[heights.cumsum() - 1] -= heights * width - sizes
        sums = _reduce_rows(_matrix(pieces, width), lengths, measured)
        results.append(torch.stack(list(sums.values())))
        places.append(np.stack([np.repeat(owners, heights), lengths], 1))
    keys, place = list(sums), np.concatenate(places)

    def finish(arrays: list[Array]) -> Floats:
        rows = np.empty((0, len(measured)))
        if arrays:
            found = dict(zip(keys, np.concatenate(arrays, 1, dtype=np.float64), strict=True))
            known = _statistics_of_rows(found, place[:, 1])
            rows = np.stack([known[column] for column in measured], 1)
        return reductions.merge(count, place, rows, columns)

    return results, finish


def _batches(tensors: Sequence[Tensor]) -> Iterator[tuple[_Pieces, int]]:
    """As many pieces as fill a matrix, and its width."""
    groups: dict[tuple[torch.device, torch.dtype], _Pieces] = {}
    for index, tensor in enumerate(tensors):
        if size := tensor.numel():
            groups.setdefault((tensor.device, tensor.dtype), []).append((index, size, tensor))
    for (_, dtype), whole in groups.items():
        most = MATRIX_BYTES // max(dtype.itemsize, 4)
        pieces = [each for each in whole if each[1] <= most]
        for index, size, tensor in whole:
            if size > most:
                pieces += [(index, x.numel(), x) for x in pieces_of(tensor, most)]
        mean = sum(size for _, size, _ in pieces) // len(pieces)
        width = min(1 << max(mean.bit_length() - 3, 0), _WIDEST_ROW)  # pads by a quarter at most
        batch: _Pieces = []
        filled = 0
        # A matrix with no padding takes fewer operations.
        for piece in sorted(pieces, key=lambda each: each[1] % width > 0):
            padded = piece[1] + -piece[1] % width
            if batch and filled + padded > most:
                yield batch, width
                batch, filled = [], 0
            batch.append(piece)
            filled += padded
        yield batch, width


def _matrix(pieces: _Pieces, width: int) -> Tensor:
    """The one read of the tensors. Each starts a row, and zeros fill its last."""
    first = pieces[0][2]
    gaps = {-size % width for _, size, _ in pieces} - {0}
    zeros = first.new_zeros(width) if gaps else first
    padding = {gap: (zeros[:gap],) for gap in gaps}
    parts = (
        x for _, size, each in pieces for x in (flat_view(each), *padding.get(-size % width, ()))
    )
    joined = torch.cat(list(parts), out=first.new_empty(0))  # with `out`, autocast leaves it alone
    joined = joined.abs() if joined.is_complex() else joined
    return joined.to(devices.single_or_double(joined)).view(-1, width)


def _reduce_rows(rows: Tensor, lengths: Array, columns: Sequence[str]) -> dict[str, Tensor]:
    """Numbers for each row, of which only the first `lengths` values count. It changes `rows`."""
    work, width = torch.empty_like(rows), rows.shape[1]
    sizes: Tensor | int = width
    is_padding = None
    if lengths.min() < width:
        sizes = devices.upload(torch.from_numpy(lengths.astype(np.int32)), rows.device)
        is_padding = torch.arange(width, dtype=torch.int32, device=rows.device) >= sizes[:, None]

    def padded_with(filler: Tensor) -> Tensor:
        return rows if is_padding is None else torch.where(is_padding, filler, rows, out=work)

    def add_spread(prefix: str) -> None:
        centre = found[f"{prefix}centre"] = rows.sum(1).div_(sizes)
        torch.sub(rows, centre[:, None], out=work)
        if is_padding is not None:
            work.masked_fill_(is_padding, 0)
        found[f"{prefix}rest"], found[f"{prefix}squares"] = work.sum(1), work.square_().sum(1)

    filled = padded_with(rows[:, :1])
    found = {"min": filled.amin(1), "max": filled.amax(1)}
    if "abs_min" in columns:
        found["abs_min"] = torch.abs(filled, out=work).amin(1)
    if "prod" in columns:
        found["prod"] = padded_with(rows.new_ones(())).prod(1)
    # A sum of booleans would first widen them all to int64.
    found["nans"] = torch.ne(rows, rows, out=work).sum(1)
    if "zeros" in columns:
        found["nonzero"] = torch.ne(rows, 0, out=work).sum(1)
    scale = found["scale"] = _power_of_two_near(torch.maximum(-found["min"], found["max"]))
    torch.abs(rows.div_(scale[:, None]), out=work)
    found["magnitude"], found["infs"] = work.sum(1), work.eq_(math.inf).sum(1)
    add_spread("")
    if "abs_std" in columns:
        rows.abs_()
        add_spread("abs_")
    return found


def _power_of_two_near(magnitudes: Tensor) -> Tensor:
    """Finite and above 0. Dividing by it rounds nothing, so a narrow spread keeps its digits."""
    integer, lowest, exponent = _EXPONENTS[magnitudes.dtype]
    bits = magnitudes.view(integer).bitwise_and_(exponent)
    return bits.clamp_(lowest, exponent - lowest).view(magnitudes.dtype)


def _statistics_of_rows(found: dict[str, Floats], sizes: Array) -> dict[str, Floats]:
    known, scale = dict(found), found["scale"]
    with np.errstate(all="ignore"):
        known["abs_mean"] = found["magnitude"] / sizes * scale
        known["zeros"] = sizes - found.get("nonzero", sizes)
        for prefix in ("", "abs_") if "abs_centre" in found else ("",):
            centre, rest = found[f"{prefix}centre"], found[f"{prefix}rest"] / sizes
            variance = np.maximum(found[f"{prefix}squares"] / sizes - rest * rest, 0)
            known[f"{prefix}mean"] = np.where(np.isfinite(centre), centre + rest, centre) * scale
            known[f"{prefix}std"] = np.sqrt(variance) * scale
        norm = np.hypot(known["mean"], known["std"]) * np.sqrt(sizes)
        known["l2"] = np.where(found["infs"] > 0, math.inf, norm)
    return known
