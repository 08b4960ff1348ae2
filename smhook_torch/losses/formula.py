"""The training loss as a weighted sum of terms, read from the graph that is backpropagated."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from smhook_torch import _private
from smhook_torch.tensors.devices import Number
from smhook_torch.tensors.graph import nodes_behind

_MOST_NODES = 10_000
_KEEP_THE_SUM = (
    *("SumBackward", "StackBackward", "CatBackward", "ToCopyBackward", "CloneBackward"),
    *("ViewBackward", "SqueezeBackward", "UnsqueezeBackward", "AliasBackward"),
)
_numbers = itertools.count()


class Term(NamedTuple):
    name: str
    #: The sum of its elements, over its mean.
    size: Number
    #: Tells apart the calls of one function, by their order.
    number: int


def mark(result: Tensor, level: str, name: str, size: Number = 1.0) -> None:
    """The mark is kept in the graph, so it keeps no graph alive."""
    node: Any = result.grad_fn
    node.metadata["smhook", level, result.output_nr] = Term(name, size, next(_numbers))


@dataclass(frozen=True)
class Formula:
    #: For each term's name, the weight of its mean at each call.
    weights: Mapping[str, list[float]]
    #: Whether the terms are all there is, a penalty on the parameters apart.
    is_whole: bool
    #: Whether the loss came straight out of compiled code, which could have done anything.
    is_opaque: bool = False
    #: Whether each term is backpropagated as it is, with no factor.
    is_plain: bool = False

    @property
    def shape(self) -> dict[str, int]:
        return {name: len(weights) for name, weights in self.weights.items()}

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(x) for weights in self.weights.values() for x in weights)

    def apply(self, means: Mapping[str, Sequence[Number]]) -> list[Number] | None:
        """The parts of a batch's loss. What comes after a full set of terms is another batch."""
        counts = ((len(means.get(name, ())), wanted) for name, wanted in self.shape.items())
        if not self.is_whole or any(not found or found % wanted for found, wanted in counts):
            return None
        pairs = (zip(self.weights[name], means[name], strict=False) for name in self.weights)
        return [weight * mean for weight, mean in itertools.chain(*pairs)]

    def joined(self, later: "Formula", is_micro_batch: bool) -> "Formula":
        """Of a step that has had both backward passes."""
        first, second = self.weights, later.weights
        if not is_micro_batch or self.shape.keys() != later.shape.keys():
            weights = {x: [*first.get(x, ()), *second.get(x, ())] for x in {**first, **second}}
        elif self.shape != later.shape or self.is_plain:
            return self  # the loop does not divide by the number of micro-batches
        else:
            weights = {x: list(map(_rounded_sum, first[x], second[x])) for x in first}
        return Formula(weights, self.is_whole and later.is_whole, self.is_opaque or later.is_opaque)


def read(loss: Tensor, levels: Sequence[str]) -> Formula:
    """Follow the loss back through sums, means and constant factors, to the nearest marks."""
    factors: dict[Term, float] = {}
    ends, rest = [], []
    pending: list[tuple[Any, int, float]] = [(loss.grad_fn, loss.output_nr, 1.0)]
    for _ in range(_MOST_NODES):
        if not pending:
            break
        node, output, factor = pending.pop()
        marks = (node.metadata.get(("smhook", level, output)) for level in levels)
        if term := next(filter(None, marks), None):
            factors[term] = factors.get(term, 0.0) + factor
            ends.append(node)
        elif (slopes := _slopes(node, output)) is None:
            rest.append(node)
        else:
            edges = zip(node.next_functions, slopes, strict=False)
            pending += [(x, place, factor * slope) for (x, place), slope in edges if x and slope]
    weights: dict[str, list[float]] = {}
    for term in sorted(factors, key=lambda each: each.number):
        weights.setdefault(term.name, []).append(_rounded_sum(factors[term] * float(term.size)))
    # A penalty has nothing in common with the terms but parameters.
    is_whole = bool(ends) and not pending and not (rest and _meet(rest, ends))
    is_opaque = not ends and any(map(_is_compiled, rest))
    return Formula(weights, is_whole, is_opaque, all(x == 1 for x in factors.values()))


def _slopes(node: Any, output: int) -> list[float] | None:
    """What the sum of each input's elements adds to the output's. None if that is not constant."""
    name, edges = node.name(), node.next_functions
    if name.startswith(_KEEP_THE_SUM):
        return [1.0] * len(edges)
    if name == "_DDPSinkBackward":
        return [float(place == output) for place in range(len(edges))]
    operation = name.partition("Backward")[0]
    if operation in ("Add", "Sub"):
        slopes = [1.0, _private.saved(node, "alpha") * (1 if operation == "Add" else -1)]
    elif operation in ("Mean", "Neg"):
        slopes = [1.0 if operation == "Mean" else -1.0]
    elif operation in ("Mul", "Div") and sum(x is not None for x, _ in edges) == 1:
        is_first = edges[0][0] is not None
        constant = _private.saved(node, "other" if is_first else "self")
        if constant is None or constant.numel() != 1 or not (is_first or operation == "Mul"):
            return None
        slopes = [float(constant if operation == "Mul" else 1 / constant.double())] * 2
    else:
        return None
    # A mean shrinks its input, and broadcasting repeats it.
    ratios = (_size(node, output) / _size(x, place) if x else 0 for x, place in edges)
    return [slope * ratio for slope, ratio in zip(slopes, ratios, strict=False)]


def _size(node: Any, output: int) -> int:
    return math.prod(_private.input_metadata(node)[output].shape) or 1


def _rounded_sum(*weights: float) -> float:
    """So that thirds add up to one, and a sum over its count is exactly a mean."""
    total = sum(weights)
    is_whole = math.isfinite(total) and math.isclose(total, round(total), rel_tol=1e-5)
    return float(round(total)) if is_whole else total


def _is_compiled(node: Any) -> bool:
    return isinstance(node, BackwardCFunction) or "DifferentiableGraph" in node.name()


def _meet(first: Iterable[Any], second: Iterable[Any]) -> bool:
    """Whether they have an operation in common. A parameter's node has nothing behind it."""
    behind = set(nodes_behind(second))
    shared = (node for node in nodes_behind(first) if node in behind)
    return any(x is not None for node in shared for x, _ in node.next_functions)
