"""Telling cheaply whether weights have changed, or gradients were cleared."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from smhook_torch import _private
from smhook_torch.models.model import Variable
from smhook_torch.tensors import shards
from smhook_torch.tensors.devices import widest_float

_SAMPLED = 8


class Fingerprint:
    """The parameters' state at one moment. `p.data -= ...` shows only in their values."""

    def __init__(self, variables: Sequence[Variable], after_backward: bool) -> None:
        self._parameters = [
            x.tensor
            for x in variables
            if x.tensor.requires_grad and not is_lazy(x.tensor) and not x.tensor.is_meta
        ]
        with_gradient = [each for each in self._parameters if each.grad is not None]
        self._sample = sorted(with_gradient or self._parameters, key=Tensor.numel)[:_SAMPLED]
        self._weights = _checksums(self._sample)
        self._had_gradients = after_backward and self._has_gradients()

    def accept_weights(self) -> None:
        self._weights = _checksums(self._sample)

    def weights_changed(self) -> bool:
        # A NaN differs from itself, which is as well: it hides any later update.
        return any(x != y for x, y in zip(_checksums(self._sample), self._weights, strict=True))

    def gradients_were_cleared(self) -> bool:
        return self._had_gradients and not self._has_gradients()

    def _has_gradients(self) -> bool:
        return any(_checksums([each.grad for each in self._sample if each.grad is not None]))


def _checksums(tensors: Sequence[Tensor]) -> list[float]:
    """Equal only if the values almost surely are, and 0 only if all are 0."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if not shards.is_partial(tensor):
            values = shards.local(tensor).detach()
            values = _private.sparse_values(values) if values.is_sparse else values.to_dense()
            values = values.abs() if values.is_complex() else values
            by_device.setdefault(values.device, []).append(values)
    sums: list[float] = []
    for device, group in by_device.items():  # one wait for each device
        sums += torch.stack(_private.foreach_norm(group, 1, dtype=widest_float(device))).tolist()
    return sums
