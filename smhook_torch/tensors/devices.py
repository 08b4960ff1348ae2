"""What differs between the CPU and an accelerator."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

#: A number on the host, or a 0-d tensor on an accelerator that nobody has waited for yet.
Number = float | Tensor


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


def start_transfer(tensor: Tensor) -> Tensor:
    """A host copy that is complete after `wait`. Later work on the stream cannot change it."""
    is_queued = current_stream(tensor.device) is not None
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=is_queued)
    return host.copy_(tensor, non_blocking=is_queued)


def wait(streams: Iterable[Any]) -> None:
    for stream in streams:
        if stream is not None:
            stream.synchronize()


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
