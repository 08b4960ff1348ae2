"""Statistics of tensors on an accelerator, queued in batches with no wait for any result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from smhook.adapter import reductions
from smhook_torch.tensors import devices
from smhook_torch.tensors.plain import flat_view

_REDUCTIONS = reductions.Reductions(
    min=lambda rows: rows.amin(1, keepdim=True),
    max=lambda rows: rows.amax(1, keepdim=True),
    mean=lambda rows: rows.mean(1, keepdim=True),
    std=lambda rows: rows.std(1, correction=0, keepdim=True),
    l2=lambda rows: torch.linalg.vector_norm(rows, dim=1, keepdim=True),
    prod=lambda rows: rows.prod(1, keepdim=True),
    count=lambda rows: rows.sum(1, keepdim=True).to(devices.widest_float(rows.device)),
    where=torch.where,
)


def queue(
    tensors: Sequence[Tensor], columns: tuple[str, ...]
) -> tuple[list[Tensor], list[tuple[int, int]]]:
    """Matrices and pieces for `reductions.merge`.

    Pieces of equal size are stacked, so a model's repeated blocks share their kernels.
    """
    matrices, pieces, most = [], [], reductions.PIECE
    groups: dict[tuple[torch.device, torch.dtype, int], list[tuple[int, Tensor]]] = {}
    for index, tensor in enumerate(tensors):
        for piece in flat_view(tensor).split(most) if tensor.numel() else ():
            groups.setdefault((piece.device, piece.dtype, len(piece)), []).append((index, piece))
    for (device, dtype, size), members in groups.items():
        wide = devices.widest_float(device)
        may_overflow = wide is torch.float32 or dtype.itemsize > 4
        for start in range(0, len(members), most // size):
            indices, batch = zip(*members[start : start + most // size], strict=True)
            stacked = torch.stack(batch) if len(batch) > 1 else batch[0][None]
            values = (stacked.abs() if dtype.is_complex else stacked).to(wide)
            matrices.append(
                torch.cat(reductions.measure(_REDUCTIONS, values, columns, may_overflow), 1)
            )
            pieces += [(index, size) for index in indices]
    return matrices, pieces
