"""By how much the weights change in an update, which takes a copy of them."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from smhook.adapter import Array, Recorder
from smhook_torch import _private
from smhook_torch.tensors import devices, shards
from smhook_torch.tensors.plain import plain

#: The copy may take this share of a device's free memory. The update needs some of the rest.
_SHARE_OF_FREE_MEMORY = 0.25
#: For each value: AMSGrad's three moments in float32, and a master copy.
_STATE_BYTES = 16
#: On the host, larger copies go into reused memory: fresh pages cost many times the copy.
_FRESH_BYTES = 128 << 10


def has_room_for(weights: Sequence[Tensor], never_updated: Sequence[Tensor]) -> bool:
    """An optimizer makes its state in a weight's first update, while the copy is held."""
    needed: Counter[torch.device] = Counter()
    for tensors, is_state in ((weights, False), (never_updated, True)):
        for each in (shards.local(x) for x in tensors if not devices.is_on_host(x)):
            needed[each.device] += each.numel() * (_STATE_BYTES if is_state else each.itemsize)
    return all(size <= _SHARE_OF_FREE_MEMORY * devices.free_bytes(x) for x, size in needed.items())


class Changes:
    """The copy is negated, so that adding the new values to it gives the change."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._negated: list[Tensor] = []
        #: The indices of tensors that share a device and a dtype, and so a kernel.
        self._groups: list[list[int]] = []
        self._borrowed: list[Array] = []

    @torch.no_grad()
    def remember(self, tensors: Sequence[Tensor]) -> None:
        values = list(map(plain, tensors))
        negated = list(values)
        groups: dict[object, list[int]] = {}
        large = []
        for index, each in enumerate(values):
            if each.nbytes < _FRESH_BYTES or not devices.is_on_host(each):
                groups.setdefault((each.device, each.dtype), []).append(index)
            else:
                self._borrowed.append(buffer := self._recorder.commits.buffers.take(each.nbytes))
                memory = torch.from_numpy(buffer).view(each.dtype).view(each.shape)
                negated[index] = torch.neg(each, out=memory)
                large.append(index)
        for indices in groups.values():
            copies = _private.foreach_neg([values[index] for index in indices])
            for index, copy in zip(indices, copies, strict=True):
                negated[index] = copy
        self._negated, self._groups = negated, list(filter(None, [*groups.values(), large]))

    @torch.no_grad()
    def since(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Once, for the tensors that were remembered. The results are good until `forget`."""
        for indices in self._groups:
            now = [plain(tensors[index]) for index in indices]
            _private.foreach_add([self._negated[index] for index in indices], now)
        return self._negated

    def forget(self) -> None:
        if self._borrowed:
            self._recorder.commits.buffers.give_back(self._borrowed)
        self._negated, self._groups, self._borrowed = [], [], []
