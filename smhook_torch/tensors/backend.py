"""Copying and reducing PyTorch's tensors, on any device."""

import functools
import math
import operator
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smhook.adapter import DTYPES, Allocate, Array, Backend, Floats, Spec, statistics
from smhook.exceptions import UnsupportedTensor
from smhook_torch.tensors import device_statistics as on_device
from smhook_torch.tensors import devices, sampling, shards
from smhook_torch.tensors import host_statistics as on_host
from smhook_torch.tensors.plain import DTYPE_NAMES, flat_view, plain, to_array
from smhook_torch.tensors.sampling import Sample

#: On the host, tensors of one shape up to this size are copied in one call.
_STACKED_BYTES = 64 << 10
#: So many are quicker to copy one by one, if NumPy has their dtype.
_FEW = 3
_IN_NUMPY = (torch.float32, torch.int64, torch.float64, torch.int32, torch.float16, torch.bool)
#: On an accelerator, tensors up to this size wait there for the step's one transfer.
_BUNDLED_BYTES = 4 << 10
_TRANSFERS_KEPT = 64
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2)
_is_complete = operator.attrgetter("is_complete")


@dataclass(slots=True, eq=False)
class Later:
    """A result that an accelerator is still working on, or that is yet to be worked out."""

    #: Small tensors on the device, and what makes the result from their values.
    bundled: list[Tensor]
    finish: Callable[[list[Array]], Array]
    streams: set[Any] = field(default_factory=set)
    #: Once it is on its way: the copies that it needs, and the places of `bundled` in them.
    transfers: list[devices.Transfer] | None = None
    places: list[tuple[int, torch.dtype, torch.Size]] = field(default_factory=list)
    _result: Array | None = None

    def result(self) -> Array:
        if self._result is None:
            arrays, copies = [], self.transfers or ()
            for copy, (start, dtype, shape) in zip(copies, self.places, strict=False):
                stored = DTYPES[DTYPE_NAMES[dtype]]
                arrays.append(np.ndarray(shape, stored, copy.wait().numpy(), start).copy())
            self._result = self.finish(arrays)
        return self._result


class TorchBackend(Backend):
    def __init__(self) -> None:
        #: Freeing pinned memory is a call to the device, so it is left to the thread that sends.
        self._sent: deque[devices.Transfer] = deque(maxlen=_TRANSFERS_KEPT)
        self._devices: set[torch.device] = set()

    def owns(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def describe(self, tensor: Any) -> Spec:
        if type(tensor) not in shards.PLAIN:
            if type(tensor) is Sample:
                return _spec(tensor.dtype, tensor.shape)
            tensor = shards.local(tensor)
        if tensor.is_meta:
            raise UnsupportedTensor("it is on the meta device, so it has no values")
        if tensor.is_nested:
            raise UnsupportedTensor("it is a nested tensor, which has no single shape")
        return _spec(tensor.dtype, tensor.shape)

    @torch.no_grad()
    def snapshot(self, tensors: Sequence[Tensor], allocate: Allocate) -> list[Any]:
        copies: list[Any] = [None] * len(tensors)
        alike: dict[tuple[torch.dtype, torch.Size], dict[int, Tensor]] = {}
        are_few = len(tensors) <= _FEW
        for index, tensor in enumerate(map(plain, tensors)):
            if not devices.is_on_host(tensor):
                copies[index] = _snapshot_on_device(tensor)
            elif are_few and tensor.nbytes <= _STACKED_BYTES and tensor.dtype in _IN_NUMPY:
                copies[index] = tensor.clone(memory_format=torch.contiguous_format).numpy()
            else:
                alike.setdefault((tensor.dtype, tensor.shape), {})[index] = tensor
        for (dtype, shape), group in alike.items():
            members = list(group.values())
            buffer, stacked = allocate(members[0].nbytes * len(members)), (len(members), *shape)
            arrays = buffer.view(DTYPES[DTYPE_NAMES[dtype]]).reshape(stacked)
            if dtype in _IN_NUMPY:
                _stack(members, torch.from_numpy(arrays))
            elif buffer.size:
                _stack(members, torch.from_numpy(buffer).view(dtype).view(stacked))
            # Iterating is quicker, but would turn 0-d arrays into numbers.
            parts = arrays if shape else [arrays[place, ...] for place in range(len(members))]
            for index, part in zip(group, parts, strict=True):
                copies[index] = part
        return copies

    @torch.no_grad()
    def reduce(self, tensors: Sequence[Any], columns: tuple[str, ...]) -> Any:
        # A sparse tensor is never made dense: an embedding's gradient could fill the memory.
        zeros, samples, values = {}, {}, []
        summaries: list[Tensor] = []
        for index, tensor in enumerate(tensors):
            if type(tensor) is Sample:
                values.append(tensor.values)
                summaries += tensor.summary
                samples[index] = tensor.shape.numel(), len(tensor.values)
            elif tensor.is_sparse:
                values.append(tensor.detach().coalesce().values())
                zeros[index] = values[-1].numel(), tensor.numel() - values[-1].numel()
            else:
                values.append(plain(tensor))
        count = len(values)
        values += summaries
        measured = statistics.to_measure([*columns, "mean", "abs_mean"]) if zeros else columns

        def of_the_tensors(rows: Floats) -> Floats:
            if at := list(samples):
                sizes = np.array(list(samples.values()))
                rows[at] = sampling.estimate(sizes, rows[at], rows[count:], measured)
            return _with_zeros(rows[:count], zeros, measured, columns)

        is_local = list(map(devices.is_on_host, values))
        local = on_host.queue(list(compress(values, is_local)), measured)
        if all(is_local):
            return Later([], lambda _: of_the_tensors(local()), transfers=[])
        rows, is_remote = np.empty((len(values), len(measured))), np.logical_not(is_local)
        results, merge = on_device.queue(list(compress(values, is_remote)), measured)

        def finish(arrays: list[Array]) -> Array:
            rows[~is_remote], rows[is_remote] = local(), merge(arrays)
            return of_the_tensors(rows)

        return Later(results, finish, set(map(devices.current_stream, {x.device for x in results})))

    def wait(self) -> None:
        for device in self._devices:
            if (stream := devices.current_stream(device)) is not None:
                stream.synchronize()

    def detached(self, tensor: Any) -> Any:
        return plain(tensor).detach()

    def flat(self, tensor: Any) -> Any | None:
        is_plain = type(tensor) in shards.PLAIN and tensor.layout is torch.strided
        return flat_view(tensor.detach()) if is_plain else None

    def send(self, pending: Sequence[Any]) -> None:
        unsent = {x: None for x in pending if type(x) is Later and x.transfers is None}
        if not unsent:
            return
        bundles: dict[torch.device, list[Tensor]] = {}
        ends: dict[torch.device, int] = {}
        for later in unsent:
            for tensor in later.bundled:
                bundles.setdefault(tensor.device, []).append(tensor)
                start = ends.get(tensor.device, 0)
                ends[tensor.device] = start + tensor.nbytes
                later.places.append((start, tensor.dtype, tensor.shape))
        for stream in {stream for later in unsent for stream in later.streams} - {None}:
            if stream != (current := devices.current_stream(stream.device)):
                current.wait_stream(stream)
        sent = {device: devices.Transfer(_bundle(parts)) for device, parts in bundles.items()}
        self._sent.extend(sent.values())
        self._devices.update(sent)
        for later in unsent:
            later.transfers, later.bundled = [sent[x.device] for x in later.bundled], []

    def is_ready(self, pending: Sequence[Any]) -> bool:
        for each in pending:
            if type(each) is Later and (
                each.transfers is None or not all(map(_is_complete, each.transfers))
            ):
                return False
        return True

    def fetch(self, pending: Sequence[Any]) -> list[Array]:
        self.send(pending)
        return [each.result() if type(each) is Later else each for each in pending]


@functools.lru_cache(maxsize=4096)
def _spec(dtype: torch.dtype, shape: torch.Size) -> Spec:
    name = "float32" if dtype in _QUANTIZED else DTYPE_NAMES.get(dtype)
    if name is None:
        raise UnsupportedTensor(f"its dtype, {dtype}, has no stored form")
    return Spec(name, tuple(shape))


def _stack(tensors: list[Tensor], out: Tensor) -> None:
    if len(tensors) > 1 and tensors[0].nbytes <= _STACKED_BYTES:
        torch.stack(tensors, out=out)
    else:
        for place, tensor in enumerate(tensors):
            out[place].copy_(tensor)


def _bundle(parts: list[Tensor]) -> Tensor:
    """Their bytes, end to end, in a dtype that NumPy has."""
    if len(parts) == 1 and parts[0].dtype in _IN_NUMPY:
        return parts[0]
    return torch.cat([each.view(-1).view(torch.uint8) for each in parts])


def _snapshot_on_device(tensor: Tensor) -> Later:
    if 0 < tensor.nbytes <= _BUNDLED_BYTES:
        dense = tensor.clone(memory_format=torch.contiguous_format)
        return Later([dense], lambda arrays: arrays[0], {devices.current_stream(tensor.device)})
    transfer = devices.Transfer(tensor)
    return Later([], lambda _: to_array(transfer.wait()), transfers=[transfer])


def _with_zeros(
    rows: Floats,
    zeros: dict[int, tuple[int, int]],
    measured: tuple[str, ...],
    columns: tuple[str, ...],
) -> Floats:
    """Add what sparse tensors leave out. `zeros` has their counts of stored and other values."""
    if not zeros:
        return rows
    for index, (stored, left_out) in zeros.items():
        known = dict(zip(measured, rows[index], strict=True), size=stored)
        blank = dict.fromkeys(measured, 0.0) | {"size": left_out, "zeros": left_out}
        whole = statistics.merge([known, blank])
        rows[index] = [whole.get(column, math.nan) for column in measured]
    return rows[:, [measured.index(column) for column in columns]]
