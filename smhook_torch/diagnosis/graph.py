"""Reading autograd's graph without disturbing it."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def latest_node_number() -> int:
    """Autograd numbers a thread's nodes in the order in which it makes them."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node that a backward pass from these tensors would reach, once, nearest first."""
    waiting = deque(each.grad_fn for each in tensors if each.grad_fn is not None)
    seen = set(waiting)
    while waiting:
        node = waiting.popleft()
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)


def saved(node: Any, name: str) -> Tensor | None:
    """A tensor that a node keeps for the backward pass, if reading it is free of side effects.

    One that is packed, by a checkpoint or by offloading, would be recomputed or fetched.
    """
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is None or getattr(raw, "unpack_hook", True) is not None:
        return None
    try:
        tensor: Tensor | None = getattr(node, f"_saved_{name}")
    except RuntimeError:  # freed, or changed in place: the backward pass will say so itself
        return None
    return None if tensor is None else tensor.detach()
