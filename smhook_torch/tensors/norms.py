"""Gradient norms, which are taken on every step and must neither overflow nor drift."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from smhook.adapter import Array, Floats, statistics
from smhook_torch import _private
from smhook_torch.tensors import devices
from smhook_torch.tensors.plain import borrow, flat_view, plain

_SMALL, _JOINED, _PIECE = 1 << 14, 1 << 17, 1 << 20
#: float32 sums are exact enough over this many values; float64 adds up the rows.
_ROW = 1 << 11
#: Below this sum, squares may have vanished in float32.
_LEAST_SQUARES = 1e-24


class _Joined(NamedTuple):
    """Small tensors on the host that one `cat` can put end to end."""

    members: slice
    starts: Array
    size: int


class Norms:
    """Measures tensors like those that it was made for, in a few calls.

    Making it sorts them into groups, which costs more than measuring them does.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        values = list(map(_values, tensors))
        self._are_plain = all(x is y for x, y in zip(values, tensors, strict=True))
        alike: dict[object, list[int]] = {}
        remote: dict[object, list[int]] = {}
        alone: list[int] = []
        for index, each in enumerate(values):
            if not devices.is_on_host(each):
                remote.setdefault((each.device, each.dtype), []).append(index)
            elif each.dim() and 0 < each.numel() <= _SMALL and not tensors[index].is_sparse:
                alike.setdefault((each.dtype, each.shape[1:]), []).append(index)
            else:
                alone.append(index)
        #: The order in which `measure` takes the tensors and gives their norms.
        self.order: list[int] = []
        self._joined: list[_Joined] = []
        for indices in alike.values():
            sizes = np.array([values[index].numel() for index in indices])
            batches = sizes.cumsum() // _JOINED
            for chosen in (batches == number for number in np.unique(batches)):
                members, own = self._place(np.array(indices)[chosen].tolist()), sizes[chosen]
                self._joined.append(_Joined(members, own.cumsum() - own, own.sum()))
        self._alone = self._place(alone)
        self._remote = [self._place(indices) for indices in remote.values()]

    def _place(self, indices: list[int]) -> slice:
        self.order += indices
        return slice(len(self.order) - len(indices), len(self.order))

    def measure(self, tensors: list[Tensor]) -> tuple[Floats, list[Tensor]]:
        """The norms of those on the host, then vectors on accelerators that are not waited for.

        Raises if the tensors are no longer like the first ones.
        """
        if not self._are_plain:
            tensors = list(map(_values, tensors))
        remote = [_queue(tensors[members]) for members in self._remote]
        if not self._alone.stop:
            return np.empty(0), remote
        squares = np.empty(self._alone.stop)
        with np.errstate(all="ignore"):
            for members, starts, size in self._joined:
                values = _real(torch.cat(tensors[members]).detach()).numpy().reshape(size)
                squares[members] = np.add.reduceat(np.square(values, out=values), starts)
            squares[self._alone] = [_sum_of_squares(each) for each in tensors[self._alone]]
        norms = np.sqrt(squares)
        if not _LEAST_SQUARES < squares.sum() < math.inf:
            for index in np.flatnonzero((squares <= _LEAST_SQUARES) | (squares == math.inf)):
                norms[index] = _exactly(tensors[index])
        return norms, remote


def norm_of_norms(norms: Sequence[float] | Floats) -> float:
    listed = norms.tolist() if isinstance(norms, np.ndarray) else norms
    total = math.hypot(*listed)  # which gives an infinity precedence
    return math.nan if total == math.inf and any(map(math.isnan, listed)) else total


def _values(tensor: Tensor) -> Tensor:
    return tensor.detach().coalesce().values() if tensor.is_sparse else plain(tensor)


def _real(tensor: Tensor) -> Tensor:
    if tensor.dtype is torch.float32 or tensor.dtype is torch.float64:
        return tensor
    return _real(tensor.abs()) if tensor.is_complex() else tensor.float()


@torch.no_grad()
def _queue(tensors: list[Tensor]) -> Tensor:
    first = tensors[0]
    members = [each.abs() for each in tensors] if first.is_complex() else tensors
    return torch.stack(_private.foreach_norm(members, 2, dtype=devices.widest_float(first.device)))


def _sum_of_squares(tensor: Tensor) -> float:
    flat, total = flat_view(tensor.detach()), 0.0
    for piece in [flat] if flat.dtype is torch.float32 else flat.split(_PIECE):
        values = borrow(_real(piece))
        whole = values.size - values.size % _ROW
        rows, rest = values[:whole].reshape(-1, 1, _ROW), values[whole:]
        total += np.add.reduce(rows @ rows.swapaxes(1, 2), None, np.float64) + rest @ rest
    return total


def _exactly(tensor: Tensor) -> float:
    return statistics.measure(borrow(_real(flat_view(tensor.detach()))), ("l2",))[0]
