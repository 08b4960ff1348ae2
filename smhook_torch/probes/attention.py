"""A sample of each attention layer's logits, reduced where they are."""

import contextlib
import functools
import itertools
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from smhook_torch.models.model import Layer

_ROWS = 8  # queries, of each head and example
_EXAMPLES = 2
#: More than one example is taken only within the first, and fewer than all heads beyond the second.
_FEW_VALUES, _MOST_VALUES = 1 << 16, 1 << 22
_CALLS_PER_LAYER = 4
_MOST_HELD = 1 << 20  # logits
_STEPS_TO_A_PRODUCT = 24
_OF_ACTIVATIONS = ("BmmBackward0", "BaddbmmBackward0")
_OF_WEIGHTS = ("MmBackward0", "AddmmBackward0", "ConvolutionBackward0")


class Logits:
    """Samples of one shape are reduced together, so that a layer costs few operations."""

    def __init__(self) -> None:
        self._calls: Counter[Layer] = Counter()
        self._held: dict[object, list[tuple[Layer, Tensor]]] = {}
        self._held_values = 0
        self._reduced: list[tuple[list[Layer], Tensor]] = []

    def of_fused(
        self,
        layer: Layer,
        result: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        **others: Any,
    ) -> None:
        """An ear for `scaled_dot_product_attention`, which never makes the logits whole."""
        keys, width = key.shape[-2:]
        if keys < 2 or not self._has_room(layer):
            return
        if query.shape[:-2] != key.shape[:-2]:  # either may be broadcast
            query = query.expand(*result.shape[:-1], width)
            key = key.expand(*query.shape[:-3], *(1, *key.shape)[-min(query.dim(), 3) :])
        query, key = _by_head(query), _by_head(key)
        chosen, of_keys, batch, bias = _plan(query.shape, key.shape, is_causal, key.device)
        queries = query[chosen].reshape(batch, -1, width).float()
        key = key[of_keys].reshape(batch, keys, width).float()
        with _in_single_precision(key.device.type):
            logits = bias.baddbmm(queries, key.mT, alpha=width**-0.5 if scale is None else scale)
        if attn_mask is not None:
            mask = _by_head(attn_mask.expand(*result.shape[:-1], keys))[chosen]
            logits = logits.view(mask.shape)
            logits = logits.where(mask, -torch.inf) if mask.dtype is torch.bool else logits + mask
        self._add(layer, logits)

    def of_softmax(
        self, layer: Layer, result: Tensor, input: Tensor, dim: Any = None, *_: Any, **others: Any
    ) -> None:
        is_along_keys = input.dim() >= 3 and others.get("axis", dim) in (-1, input.dim() - 1)
        if is_along_keys and input.shape[-1] > 1 and _are_scores(input) and self._has_room(layer):
            scores = _by_head(input)
            examples, heads = _part_of(scores.shape[0], scores.shape[1], _ROWS * scores.shape[3])
            sample = scores[examples, :heads, _spread(scores.shape[2], _ROWS)]
            self._add(layer, sample.to(torch.float32, copy=True))

    def take(self) -> list[tuple[list[Layer], Tensor]]:
        """For each call and sampled row: its two largest logits and its entropy."""
        self._reduce()
        reduced, self._reduced, self._calls = self._reduced, [], Counter()
        return reduced

    def _has_room(self, layer: Layer) -> bool:
        self._calls[layer] += 1
        return self._calls[layer] <= _CALLS_PER_LAYER

    def _add(self, layer: Layer, logits: Tensor) -> None:
        self._held.setdefault((logits.shape, logits.device), []).append((layer, logits))
        self._held_values += logits.numel()
        if self._held_values > _MOST_HELD:
            self._reduce()

    def _reduce(self) -> None:
        held, self._held, self._held_values = self._held, {}, 0
        for alike in held.values():
            layers, samples = zip(*alike, strict=True)
            logits = torch.stack(samples).flatten(1, -2)
            entropy = torch.special.entr(logits.softmax(-1)).sum(-1, keepdim=True)
            self._reduced.append((list(layers), torch.cat([logits.topk(2).values, entropy], -1)))


def _are_scores(tensor: Tensor) -> bool:
    """Whether it comes from a product of two activations, and not from a layer's weights.

    A frozen or checkpointed layer has no graph to tell, so there its shape does.
    """
    if tensor.grad_fn is None:
        return tensor.dim() > 3 or tensor.shape[1] == tensor.shape[2]
    nodes: list[Any] = [tensor.grad_fn]
    for node in itertools.islice(nodes, _STEPS_TO_A_PRODUCT):  # it grows on the way
        if node.name() in _OF_ACTIVATIONS:
            return True
        if node.name() not in _OF_WEIGHTS:
            nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return False


def _by_head(tensor: Tensor) -> Tensor:
    """A view by example, head, position and one more axis."""
    while tensor.dim() > 4:
        tensor = tensor[0]
    return tensor if tensor.dim() == 4 else tensor[(None,) * (4 - tensor.dim())]


def _part_of(examples: int, heads: int, values_per_head: int) -> tuple[slice, int]:
    count = min(max(_FEW_VALUES // (heads * values_per_head), 1), _EXAMPLES)
    return _spread(examples, count), min(max(_MOST_VALUES // values_per_head, 1), heads)


def _spread(size: int, most: int) -> slice:
    stride = -(-size // most)
    return slice(stride - 1, None, stride)


@functools.lru_cache(maxsize=8)
def _plan(
    query: torch.Size, key: torch.Size, is_causal: bool, device: torch.device
) -> tuple[tuple[slice, ...], tuple[slice, ...], int, Tensor]:
    """The sample of the queries and of the keys, its number of matrices, and their causal bias."""
    examples, heads = _part_of(key[0], key[1], key[2] * key[3])
    group, rows = query[1] // key[1], _spread(query[2], _ROWS)  # a group of heads shares its keys
    places = torch.arange(query[2], device=device)[rows, None].repeat(group, 1)
    is_hidden = (torch.arange(key[2], device=device) > places) & is_causal
    bias = torch.zeros_like(is_hidden, dtype=torch.float32).masked_fill_(is_hidden, -torch.inf)
    batch = len(range(key[0])[examples]) * heads
    return (examples, slice(heads * group), rows), (examples, slice(heads)), batch, bias


def _in_single_precision(device: str) -> contextlib.AbstractContextManager[Any]:
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_cast else contextlib.nullcontext()
