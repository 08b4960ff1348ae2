"""Reading autograd's graph without disturbing it."""

from collections import deque
from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import Tensor

from smhook_torch import _private


def latest_node_number() -> int:
    """Autograd numbers a thread's nodes in the order in which it makes them."""
    return int(_private.next_node_number()) - 1


def operation(node: Any) -> str:
    return str(node.name().rpartition("::")[2].partition("Backward")[0])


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


def leaves_behind(ends: Iterable[Any], up_to: Container[Any] = ()) -> list[Tensor]:
    """The tensors whose `grad` that backward pass would add to."""
    return [node.variable for node in nodes_behind(ends, up_to) if hasattr(node, "variable")]
