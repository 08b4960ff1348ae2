"""Turning any tensor into plain values."""

import numpy as np
import torch
from torch import Tensor

from smhook.adapter import DTYPES, Array
from smhook.exceptions import UnsupportedTensor
from smhook_torch.tensors import shards

#: The stored name of each dtype that has one.
DTYPE_NAMES: dict[torch.dtype, str] = {
    getattr(torch, name): name for name in DTYPES if hasattr(torch, name)
}


def plain(tensor: Tensor) -> Tensor:
    """This process's values, in an ordinary dense tensor that may share their memory.

    It may require gradients, since detaching many tensors costs more than one `no_grad`.
    """
    if type(tensor) in shards.PLAIN and tensor.layout is _STRIDED and not tensor.is_quantized:
        return tensor
    tensor = shards.local(tensor).detach()
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    if tensor.is_quantized:
        return tensor.dequantize()
    if type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not _NO_DISPATCH:
        return _unwrapped(tensor)
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


_STRIDED = torch.strided
_NO_DISPATCH = Tensor.__torch_dispatch__


def _unwrapped(tensor: Tensor) -> Tensor:
    """A subclass with its own storage scheme gives its values by being copied from."""
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if type(copied := values.copy_(tensor)) is not Tensor:
        raise UnsupportedTensor(f"a {type(tensor).__name__} does not give up its values")
    return copied


def by_stride(tensor: Tensor) -> Tensor:
    """With its axes in the order of memory. That is contiguous if the values fill their memory."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def flat_view(tensor: Tensor) -> Tensor:
    """The values in any order, without a copy if they fill their memory, as in channels_last."""
    return tensor.flatten() if tensor.is_contiguous() else by_stride(tensor).contiguous().view(-1)


def pieces_of(tensor: Tensor, most: int) -> list[Tensor]:
    """Views of at most so many values, which hold all of the tensor's between them."""
    if tensor.numel() <= most:
        return [tensor]
    if (ordered := by_stride(tensor)).is_contiguous():
        return list(ordered.view(-1).split(most))
    halves = tensor.chunk(2, tensor.shape.index(max(tensor.shape)))
    return [piece for half in halves for piece in pieces_of(half, most)]


def borrow(tensor: Tensor) -> Array:
    """A NumPy view of a user's tensor. `Tensor.numpy` would forbid resizing it for ever."""
    is_bare = not (tensor.requires_grad or tensor.is_neg())
    return np.from_dlpack(tensor if is_bare else tensor.detach().resolve_neg())


def to_array(owned: Tensor) -> Array:
    """A NumPy view of a contiguous host tensor of our own, whatever its dtype."""
    dtype = DTYPES[DTYPE_NAMES[owned.dtype]]
    if not owned.numel():
        return np.empty(owned.shape, dtype)
    return owned.view(-1).view(torch.uint8).numpy().view(dtype).reshape(owned.shape)
