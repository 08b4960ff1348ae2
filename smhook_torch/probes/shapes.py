"""Reads from the loss's graph whether it broadcasts its arguments, and where its classes lie."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from smhook.probes import AxisFault
from smhook_torch import _private
from smhook_torch.losses.rows import signed
from smhook_torch.probes.objective import RESHAPES, axis_of, shape_of, shape_of_input
from smhook_torch.tensors.graph import operation

Shape = tuple[int, ...]

_COMPARES = frozenset({"MseLoss", "SmoothL1Loss", "HuberLoss"})
_PAIRS = _COMPARES | {"Sub", "Mul", "Div"}
#: These treat all pairs alike. A loss over pairs that is meant has a mask, a minimum, a hinge or
#: an exponential, which tells them apart.
_ALIKE = _PAIRS | RESHAPES | {"Mean", "Sum", "Add", "Rsub", "Neg", "Minimum", "Stack"}
_ALIKE |= {"Pow", "Abs", "Sqrt", "Log", "Cosh", "LinalgVectorNorm"}
_SOFTMAXES = ("Softmax", "LogSoftmax")
_MOST_NODES = 64


def find_broadcast(roots: Sequence[Tensor]) -> tuple[bool, tuple[Any, Shape, Shape] | None]:
    """Whether the loss compares element by element; and a node that compares all with all."""
    waiting = [each.grad_fn for each in roots if each.grad_fn is not None]
    found, compares = None, False
    for node in waiting:
        if (name := operation(node)) not in _ALIKE or len(waiting) > _MOST_NODES:
            continue
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        if name in _COMPARES:
            compares, whole = True, shape_of_input(node)
            for given in (_unexpanded(*edge) for edge in edges):
                found = (node, given, whole) if _are_pairs(whole, given) else found
            continue
        if name in _PAIRS:
            whole = shape_of(node)
            compares |= name == "Sub" and math.prod(whole) > 1
            operands = _operands(node, name)
            stretched = [x is not None and _are_pairs(whole, x) for x in operands]
            if all(stretched) and len(edges) > 1:
                return compares, None  # predictions against each other, as in an energy distance
            if _is_square(whole) and all(x is None or x == whole for x in operands):
                if len({x for x, _ in node.next_functions}) > 1:
                    continue  # each pair has a weight or a target of its own
            elif len(edges) == 1 and not hasattr(edges[0][0], "variable"):
                given = _unexpanded(*edges[0])
                if _are_pairs(whole, given) and (name == "Sub" or all(stretched)):
                    found = node, given, whole
        waiting += [x for x, _ in edges if x and x not in waiting]
    return compares or found is not None, found


def _operands(node: Any, name: str) -> list[Shape | None]:
    """Their shapes. A subtraction does not keep its constant."""
    shapes: list[Shape | None] = []
    for (source, place), side in zip(node.next_functions, ("self", "other"), strict=False):
        if source is not None:
            shapes.append(_unexpanded(source, place))
        else:
            constant = None if name == "Sub" else _private.saved(node, side)
            shapes.append(None if constant is None else tuple(getattr(constant, "shape", ())))
    return shapes


def _unexpanded(node: Any, place: int) -> Shape:
    """Under autocast a cast follows the expansion."""
    while node is not None and operation(node) in ("Expand", "ToCopy"):
        node, place = node.next_functions[0]
    return shape_of(node, place)


def _is_square(shape: Shape) -> bool:
    sizes = [size for size in shape if size != 1]
    return len(sizes) > 1 and sizes[0] == sizes[1]


def _are_pairs(whole: Shape, part: Shape) -> bool:
    """Whether `whole` has the batch on its first two axes, and `part` on only one of them."""
    padded = (1,) * (len(whole) - len(part)) + part
    kept = [size for size, of_whole in zip(padded, whole, strict=False) if of_whole != 1]
    rest = [size for size in whole if size != 1][2:]
    return _is_square(whole) and (kept[0] == 1) != (kept[1] == 1) and kept[2:] == rest


def find_wrong_axis(loss: Any) -> AxisFault | None:
    """Follow axis 1 of a loss's input back to the layer that made the scores.

    Through a reshape an axis is known by its length and its stride.
    """
    shape, node = shape_of_input(loss), loss.next_functions[0][0]
    if len(shape) < 2 or shape[1] < 2:
        return None
    classes, stride = shape[1], math.prod(shape[2:])
    is_of_labels = operation(loss).startswith("NllLoss")
    while node is not None:
        name, shape = operation(node), shape_of(node)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        axes = (x for x in range(len(shape)) if (shape[x], strides[x]) == (classes, stride))
        axis = next(axes, None)
        if shape == (classes, classes):
            return None  # similarities of a batch with itself are read both ways
        if name in _SOFTMAXES:
            along = axis_of(node, "dim")
            if along != axis and classes in shape[:along] + shape[along + 1 :]:
                return AxisFault("softmax", shape, along)
        elif name in ("Addmm", "Mm", "Convolution"):
            is_moved = is_of_labels and shape[1] == classes and axis != 1
            return AxisFault("moved", shape, 1) if is_moved else None
        elif name in ("Transpose", "T", "Permute") and axis is not None:
            stride = math.prod(shape_of_input(node)[_axis_before(node, name, axis) + 1 :])
        elif name not in RESHAPES and name != "Log":
            return None
        node = node.next_functions[0][0]
    return None


def _axis_before(node: Any, name: str, axis: int) -> int:
    if name == "Permute":
        return signed(_private.saved(node, "dims")[axis]) % len(shape_of(node))
    first, second = (0, 1) if name == "T" else (axis_of(node, "dim0"), axis_of(node, "dim1"))
    return {first: second, second: first}.get(axis, axis)
