"""What differs between the CPU and an accelerator."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from smhook.adapter import OpenStep

#: A number on the host, or a 0-d tensor on an accelerator that nobody has waited for yet.
Number = float | Tensor


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def when_known(step: OpenStep, tensors: Sequence[Tensor], use: Callable[..., None]) -> None:
    """Call `use` with their values as arrays: now, or on a device once the step's have arrived."""
    if all(map(is_on_host, tensors)):
        use(*(each.numpy() for each in tensors))
    else:
        step.on_host(tensors, use)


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


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on the device. From memory that is not pinned, it would wait for the stream."""
    if current_stream(device) is None:
        return tensor.to(device)
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def free_bytes(device: torch.device) -> float:
    """What this process could still allocate there."""
    if device.type != "cuda":
        return math.inf
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return float(reachable - torch.cuda.memory_allocated(device))
