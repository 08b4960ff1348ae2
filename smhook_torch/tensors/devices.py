"""What differs between the CPU and an accelerator."""

from collections.abc import Iterable, Sequence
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


def start_transfer(tensor: Tensor) -> Tensor:
    """A host copy that is complete after `wait`. Later work on the stream cannot change it."""
    is_queued = current_stream(tensor.device) is not None
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=is_queued)
    return host.copy_(tensor, non_blocking=is_queued)


def wait(streams: Iterable[Any]) -> None:
    for stream in streams:
        if stream is not None:
            stream.synchronize()


def has_room_for(tensors: Sequence[Tensor]) -> bool:
    needed: dict[torch.device, int] = {}
    for tensor in tensors:
        if tensor.is_cuda:
            needed[tensor.device] = needed.get(tensor.device, 0) + tensor.nbytes
    return all(size <= _SHARE_OF_FREE_MEMORY * _free_bytes(x) for x, size in needed.items())


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)
