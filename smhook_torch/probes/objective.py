"""The form of a loss, from the part of its graph that only adds, averages and weights terms."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from smhook_torch import _private
from smhook_torch.losses.rows import signed
from smhook_torch.tensors.graph import operation
from smhook_torch.tensors.shards import PLAIN

#: Operations that keep all values in their order; and those that only move values about.
RESHAPES = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Alias"}
)
REARRANGES = RESHAPES | {"Transpose", "T", "Permute", "Select", "Slice", "Index", "_DDPSink"}
_ADDS = REARRANGES | {"Add", "Sub", "Rsub", "Neg"}
_PIECEWISE_LINEAR = _ADDS | {
    *("Sum", "Mean", "Mul", "Div", "Cat", "Stack", "Unbind", "Expand", "Gather", "CopySlices"),
    *("Minimum", "Maximum", "Min", "Max", "Clamp", "Where", "MaskedFill", "MaskedSelect"),
}
_BINARY = {"BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"}
_OF_LABELS = {"NllLoss", "NllLoss2D"}
#: What a log-likelihood, or a ratio of likelihoods, ends in. A Gaussian's ends in a square.
_LIKELIHOODS = {"Log", "Log1P", "LogSoftmax", "Logsumexp", "Exp", "Pow", *_OF_LABELS, *_BINARY}
_SUM = 2  # of a loss's reductions


class Objective:
    def __init__(self, roots: Sequence[Tensor], is_scaled: bool = False) -> None:
        nodes: list[Any] = [each.grad_fn for each in roots if each.grad_fn is not None]
        self._roots = [
            (x.next_functions[0][0] or x) if is_scaled and operation(x) == "Mul" else x
            for x in nodes
        ]
        self._nodes = list(_walk(self._roots, _PIECEWISE_LINEAR))
        self._terms = [x for x in self._nodes if operation(x) not in _PIECEWISE_LINEAR]

    @property
    def classes(self) -> int | None:
        """How many its cross-entropies choose among, if it has any and they agree."""
        counts = set(map(_classes_of, self._terms)) - {None}
        return counts.pop() if len(counts) == 1 else None

    @property
    def is_of_labels_alone(self) -> bool:
        """Whether it is a plain cross-entropy of class numbers, with no room for other targets."""
        return bool(self._terms) and all(
            operation(x) in _OF_LABELS and _private.saved(x, "reduction") for x in self._terms
        )

    def count_summands(self) -> int:
        """How many values it adds up without averaging them."""
        count = 0
        for node in _walk(self._roots, _ADDS):
            is_sum = operation(node) == "Sum" or _private.saved(node, "reduction") == _SUM
            count += math.prod(shape_of_input(node)) if is_sum else operation(node) not in _ADDS
        return count

    def weights_of_likelihoods(self) -> list[Tensor]:
        """The constants that log-likelihoods are multiplied by, as returns or advantages are."""
        found = []
        for node in self._nodes:
            if operation(node) not in ("Mul", "Dot"):
                continue
            operands = [each for each, _ in node.next_functions]
            varying = [each for each in operands if each is not None]
            behind = map(operation, _walk(varying, _PIECEWISE_LINEAR))
            if len(varying) == 1 and any(each in _LIKELIHOODS for each in behind):
                second = "other" if operation(node) == "Mul" else "tensor"
                weight = _private.saved(node, "self" if operands[0] is None else second)
                if weight is not None and type(weight) in PLAIN and not weight.is_complex():
                    found.append(weight)
        return found


def _walk(roots: Iterable[Any], through: frozenset[str]) -> Iterator[Any]:
    """The nodes of these operations, and the first others behind them. Divisors are left out."""
    waiting = list(roots)
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        if (name := operation(node)) in through:
            for earlier, _ in node.next_functions[: 1 if name == "Div" else None]:
                if earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    waiting.append(earlier)


def _classes_of(node: Any) -> int | None:
    name = operation(node)
    if name in _OF_LABELS:
        return math.prod(shape_of_input(node)[:2][-1:])
    if name == "LogSoftmax":
        shape = shape_of_input(node)
        return shape[axis_of(node, "dim")] if shape else None
    return 2 if name in _BINARY else None


def source_of(node: Any) -> Any:
    """The node that computed this one's first input, past those that only move values about."""
    source = node.next_functions[0][0]
    while source is not None and operation(source) in REARRANGES:
        source = source.next_functions[0][0]
    return source


def shape_of(node: Any, output: int = 0) -> tuple[int, ...]:
    metadata = None if node is None else _private.input_metadata(node)[output]
    return () if metadata is None or metadata.is_nested_tensor else tuple(metadata.shape)


def shape_of_input(node: Any) -> tuple[int, ...]:
    return shape_of(*node.next_functions[0])


def axis_of(node: Any, argument: str) -> int:
    """An argument that names an axis, counted from the first."""
    return signed(_private.saved(node, argument)) % (len(shape_of(node)) or 1)
