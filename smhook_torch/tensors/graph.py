"""Reading autograd's graph without disturbing it."""

from collections import deque
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def latest_node_number() -> int:
    """Autograd numbers a thread's nodes in the order in which it makes them."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def nodes_behind(ends: Iterable[Any], up_to: Container[Any] = ()) -> Iterator[Any]:
    """Each node that a backward pass from these tensors or nodes reaches, once, nearest first."""
    nodes = (each.grad_fn if isinstance(each, Tensor) else each for each in ends)
    waiting = deque(each for each in nodes if each is not None and each not in up_to)
    seen = set(waiting)
    while waiting:
        node = waiting.popleft()
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen and earlier not in up_to:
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
