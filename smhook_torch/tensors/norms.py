"""Gradient norms, which are taken on every step and must neither overflow nor drift."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from smhook_torch import _private
from smhook_torch.tensors import devices
from smhook_torch.tensors import host_statistics as host
from smhook_torch.tensors.devices import Number
from smhook_torch.tensors.plain import plain


@torch.no_grad()
def norms(tensors: Sequence[Tensor]) -> list[Number]:
    """The l2 norm of each: a float for one on the host, else a tensor that is not waited for."""
    found: list[Number] = [0.0] * len(tensors)
    groups: dict[tuple[torch.device | None, torch.dtype], dict[int, Tensor]] = {}
    for index, tensor in enumerate(tensors):
        values = tensor.detach().coalesce().values() if tensor.is_sparse else plain(tensor)
        device = None if devices.is_on_host(values) else values.device
        if values.numel():
            groups.setdefault((device, values.dtype), {})[index] = values
    for (device, dtype), group in groups.items():
        members = list(group.values())
        measured: Sequence[Number]
        if device is None:
            measured = host.norms(members).tolist()
        else:
            members = [each.abs() for each in members] if dtype.is_complex else members
            measured = _private.foreach_norm(members, 2, dtype=devices.widest_float(device))
        for index, norm in zip(group, measured, strict=True):
            found[index] = norm
    return found


def norm_of_norms(parts: Sequence[Number]) -> Number:
    if len(parts) == 1:
        return parts[0]
    numbers = [part for part in parts if isinstance(part, float)]
    total = math.nan if any(map(math.isnan, numbers)) else math.hypot(*numbers)
    if len(numbers) == len(parts):
        return total
    tensors = [part for part in parts if isinstance(part, Tensor)]
    squares = torch.stack([each.to(tensors[0].device) for each in tensors]).square().sum()
    return (squares + total * total).sqrt()
