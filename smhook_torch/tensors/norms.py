"""Gradient norms, which are taken on every step and must neither overflow nor drift."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from smhook.adapter import Array, Floats
from smhook_torch import _private
from smhook_torch.tensors import devices
from smhook_torch.tensors import host_statistics as host
from smhook_torch.tensors.plain import borrow, flat_view, plain

_SMALL, _JOINED, _PIECE = 1 << 14, 1 << 17, 1 << 20
_SINGLE = (torch.float32, torch.bfloat16, torch.float16)
#: Below this, squares may have vanished in float32.
_LEAST_NORM = 1e-12
_NONE = np.empty(0)


class _Batch:
    """Small tensors on the host, put end to end by one `cat` for each shape of row."""

    def __init__(self, tensors: list[Tensor], first: int, memory: Tensor) -> None:
        sizes = np.array([each.numel() for each in tensors])
        self._starts, self._values = sizes.cumsum() - sizes, memory[: sizes.sum()].numpy()
        self._parts: list[tuple[slice, Tensor, int]] = []
        for shape, alike in itertools.groupby(range(len(tensors)), lambda x: tensors[x].shape[1:]):
            places = list(alike)
            start, size = self._starts[places[0]], int(sizes[places].sum())
            members = slice(first + places[0], first + places[-1] + 1)
            self._parts.append((members, memory[start : start + size].view(-1, *shape), size))

    def squares(self, tensors: list[Tensor]) -> Array:
        for members, place, size in self._parts:
            if torch.cat(tensors[members], out=place).numel() != size:
                raise ValueError("a tensor was resized")
        return np.add.reduceat(np.square(self._values, self._values), self._starts)


class Norms:
    """Measures tensors like those that it was made for, in a few calls.

    Making it sorts them into groups, which costs more than measuring them does.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        values = list(map(_values, tensors))
        self._are_plain = all(x is y for x, y in zip(values, tensors, strict=True))
        small: list[int] = []
        alone: list[int] = []
        remote: dict[object, list[int]] = {}
        for index, each in enumerate(values):
            if not devices.is_on_host(each):
                remote.setdefault((each.device, each.dtype), []).append(index)
            else:
                is_small = each.dim() and 0 < each.numel() <= _SMALL and each.dtype in _SINGLE
                (small if is_small and not tensors[index].is_sparse else alone).append(index)
        small.sort(key=lambda index: values[index].shape[1:])
        ends = np.cumsum([values[index].numel() for index in small], dtype=int)
        with torch.inference_mode(False):
            room = min(int(ends.max(initial=0)), _JOINED + _SMALL)
            memory = torch.empty(room, dtype=torch.float32, device="cpu")
        #: The order in which `measure` takes the tensors and gives their norms.
        self.order: list[int] = []
        self._batches: list[_Batch] = []
        for number in np.unique(ends // _JOINED):
            indices = np.compress(ends // _JOINED == number, small).tolist()
            first = self._place(indices).start
            self._batches.append(_Batch([values[index] for index in indices], first, memory))
        self._alone = self._place(alone)
        self._remote = [self._place(indices) for indices in remote.values()]

    def _place(self, indices: list[int]) -> slice:
        self.order += indices
        return slice(len(self.order) - len(indices), len(self.order))

    def measure(self, tensors: list[Tensor]) -> tuple[Floats, float, list[Tensor]]:
        """The norms of those on the host, their norm, and vectors that are not waited for.

        Raises if the tensors are no longer like the first ones.
        """
        if not self._are_plain:
            tensors = list(map(_values, tensors))
        remote = [_queue(tensors[members]) for members in self._remote] if self._remote else []
        if not self._alone.stop:
            return _NONE, 0.0, remote
        squares: list[float] = []
        with np.errstate(all="ignore"):
            for batch in self._batches:
                squares += batch.squares(tensors).tolist()
            squares += map(_sum_of_squares, tensors[self._alone])
        norms, total = np.sqrt(squares), math.sqrt(sum(squares))
        if _LEAST_NORM < total < math.inf:
            return norms, total, remote
        for index in np.flatnonzero((norms <= _LEAST_NORM) | (norms == math.inf)).tolist():
            (norms[index],) = host.measure_exactly(tensors[index], ("l2",))
        return norms, norm_of_norms(norms), remote


def norm_of_norms(norms: Sequence[float] | Floats) -> float:
    listed = norms.tolist() if isinstance(norms, np.ndarray) else norms
    total = math.hypot(*listed)  # which gives an infinity precedence
    return math.nan if total == math.inf and any(map(math.isnan, listed)) else total


def _values(tensor: Tensor) -> Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor  # as after create_graph=True
    return tensor.coalesce().values() if tensor.is_sparse else plain(tensor)


def _real(tensor: Tensor) -> Tensor:
    if tensor.dtype is torch.float32 or tensor.dtype is torch.float64:
        return tensor
    return _real(tensor.abs()) if tensor.is_complex() else tensor.float()


def _queue(tensors: list[Tensor]) -> Tensor:
    first = tensors[0]
    members = [each.abs() for each in tensors] if first.is_complex() else tensors
    return torch.stack(_private.foreach_norm(members, 2, dtype=devices.widest_float(first.device)))


def _sum_of_squares(tensor: Tensor) -> float:
    flat = flat_view(tensor.detach())
    pieces = [flat] if flat.dtype is torch.float32 else flat.split(_PIECE)
    return sum(host.sum_of_squares(borrow(_real(piece))) for piece in pieces)
