"""This process's part of a DTensor. Nothing here runs a collective."""

import sys
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from smhook.adapter import Shard
from smhook.exceptions import UnsupportedTensor
from smhook_torch import _private

PLAIN = (Tensor, nn.Parameter)


def is_ordinary(value: object) -> TypeGuard[Tensor]:
    """A plain, dense tensor that has values."""
    if not isinstance(value, Tensor) or type(value) not in PLAIN or value.is_meta:
        return False
    return value.layout is torch.strided and not value.is_nested and value.numel() > 0


def is_distributed(tensor: object) -> bool:
    if type(tensor) in PLAIN:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_partial(tensor: Any) -> bool:
    return is_distributed(tensor) and any(each.is_partial() for each in tensor.placements)


def local(tensor: Any) -> Tensor:
    """The values that this process holds."""
    if not is_distributed(tensor):
        return tensor  # type: ignore[no-any-return]
    if is_partial(tensor):
        raise UnsupportedTensor("its value is a sum over ranks that has not been taken")
    with torch.no_grad():
        return tensor.to_local()  # type: ignore[no-any-return]


def shard_of(tensor: Any) -> Shard | None:
    """Where the local values lie in the whole, or None if they are the whole."""
    if not is_distributed(tensor) or all(each.is_replicate() for each in tensor.placements):
        return None
    _, offset = _private.local_place(tensor.shape, tensor.device_mesh, tensor.placements)
    return Shard(tuple(map(int, offset)), tuple(tensor.shape))


def is_first_replica(tensor: Any) -> bool:
    """Whether this rank is the one that counts these values in a sum over all ranks."""
    if not is_distributed(tensor):
        return bool(torch.distributed.get_rank() == 0)
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    return all(index == 0 for placement, index in places if placement.is_replicate())
