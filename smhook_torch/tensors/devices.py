"""What differs between the CPU and an accelerator."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

#: A number on the host, or a 0-d tensor on an accelerator that nobody has waited for yet.
Number = float | Tensor

#: Copies of the weights may take this share of a device's free memory.
_SHARE_OF_FREE_MEMORY = 0.25


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def single_or_double(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def current_stream(device: torch.device) -> Any:
    """None for a device that has no streams."""
    module = getattr(torch, device.type, None)
    if device.type == "cpu" or not hasattr(module, "current_stream"):
        return None
    return module.current_stream(device)  # type: ignore[union-attr]


class Transfer:
    """A copy to the host, queued on the current stream. Later work there cannot change it.

    A second copy, of one byte, tells that it is complete. So any thread can ask without a call to
    the device, which would break a CUDA graph that is being captured.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._stream = stream = current_stream(tensor.device)
        is_queued = stream is not None
        self.host = torch.empty(
            tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=is_queued
        )
        self.host.copy_(tensor.detach(), non_blocking=is_queued)
        if is_queued:
            flag = torch.zeros(1, dtype=torch.bool, device="cpu", pin_memory=True)
            self._flag = flag.copy_(_true_on(tensor.device), non_blocking=True).numpy()
            self._event = stream.record_event()

    @property
    def is_complete(self) -> bool:
        return self._stream is None or bool(self._flag[0])

    def wait(self) -> Tensor:
        """For this copy alone, and not for what was queued after it."""
        if not self.is_complete:
            self._event.synchronize()
        return self.host


@functools.cache
def _true_on(device: torch.device) -> Tensor:
    true = torch.ones(1, dtype=torch.bool, device=device)
    current_stream(device).synchronize()  # once, so that any stream may read it
    return true


def has_room_for(tensors: Sequence[Tensor]) -> bool:
    needed: dict[torch.device, int] = {}
    for tensor in tensors:
        if tensor.is_cuda:
            needed[tensor.device] = needed.get(tensor.device, 0) + tensor.nbytes
    return all(size <= _SHARE_OF_FREE_MEMORY * _free_bytes(x) for x, size in needed.items())


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)
