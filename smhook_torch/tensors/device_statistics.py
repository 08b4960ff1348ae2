"""Statistics of tensors on an accelerator, queued in batches with no wait for any result."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from smhook.values import statistics
from smhook.values.statistics import Floats
from smhook_torch.tensors import devices
from smhook_torch.tensors.plain import flat_view

#: The most values reduced at once, which bounds the temporary memory.
_BATCH = 1 << 22


@dataclass(slots=True)
class Queued:
    """Statistics of the pieces of some tensors: a matrix for each batch, with a row per piece."""

    count: int
    columns: tuple[str, ...]
    matrices: list[Tensor]
    #: For each row, which tensor the piece is of, and its size.
    pieces: list[tuple[int, int]]

    def merge(self, matrices: Sequence[Floats], wanted: tuple[str, ...]) -> Floats:
        """A row for each tensor, from the matrices on the host."""
        parts: list[list[dict[str, float]]] = [[] for _ in range(self.count)]
        rows = (row for matrix in matrices for row in matrix.tolist())
        for (index, size), row in zip(self.pieces, rows, strict=True):
            parts[index].append(dict(zip(self.columns, row, strict=True), size=size))
        empty = dict(zip(wanted, statistics.measure(np.empty(0), wanted), strict=True))
        merged = (statistics.merge(each) if each else empty for each in parts)
        return np.array([[known[column] for column in wanted] for known in merged], np.float64)


def queue(tensors: Sequence[Tensor], wanted: tuple[str, ...]) -> Queued:
    """Pieces of equal size are stacked, so a model's repeated blocks share their kernels."""
    means = [mean for std, mean in (("std", "mean"), ("abs_std", "abs_mean")) if std in wanted]
    queued = Queued(len(tensors), tuple(dict.fromkeys([*wanted, *means])), [], [])
    groups: dict[tuple[object, ...], list[tuple[int, Tensor]]] = {}
    for index, tensor in enumerate(tensors):
        for piece in flat_view(tensor).split(_BATCH) if tensor.numel() else ():
            groups.setdefault((piece.device, piece.dtype, len(piece)), []).append((index, piece))
    for members in groups.values():
        size = len(members[0][1])
        for start in range(0, len(members), _BATCH // size):
            indices, pieces = zip(*members[start : start + _BATCH // size], strict=True)
            stacked = torch.stack(pieces) if len(pieces) > 1 else pieces[0][None]
            queued.matrices.append(_measure_rows(stacked, queued.columns))
            queued.pieces += [(index, size) for index in indices]
    return queued


def _measure_rows(stacked: Tensor, columns: tuple[str, ...]) -> Tensor:
    wide = devices.widest_float(stacked.device)
    may_overflow = wide is torch.float32 or stacked.element_size() > 4
    values = (stacked.abs() if stacked.is_complex() else stacked).to(wide)
    known = {"min": values.amin(1), "max": values.amax(1)}
    for column, measure in (
        ("nans", lambda: values.isnan().sum(1)),
        ("infs", lambda: values.isinf().sum(1)),
        ("zeros", lambda: (values == 0).sum(1)),
        ("prod", lambda: values.prod(1)),
        ("abs_min", lambda: values.abs().amin(1)),
    ):
        if column in columns:
            known[column] = measure().to(wide)  # type: ignore[no-untyped-call]
    scale: Tensor | float = 1.0
    scaled = values
    if may_overflow:
        # By a power of two, which changes no digit.
        largest = torch.maximum(-known["min"], known["max"])
        scale = torch.exp2(largest.log2().floor().nan_to_num(0.0, 0.0, 0.0) - 1)
        scale = scale.clamp_min(torch.finfo(wide).tiny)
        scaled = values / scale[:, None]
    if "l2" in columns:
        known["l2"] = torch.linalg.vector_norm(scaled, dim=1) * scale
    for prefix in ("", "abs_"):
        if f"{prefix}mean" in columns:
            measured = scaled.abs() if prefix else scaled
            known[f"{prefix}mean"] = measured.mean(1) * scale
            if f"{prefix}std" in columns:
                known[f"{prefix}std"] = measured.std(1, correction=0) * scale
    return torch.stack([known[column] for column in columns], dim=1)
