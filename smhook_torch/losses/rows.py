"""Each row's loss, from what the loss's autograd node saved for the backward pass."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smhook_torch import _private
from smhook_torch.tensors.graph import operation
from smhook_torch.tensors.shards import PLAIN

_aten = torch.ops.aten
_MOST_NODES = 16
_REDUCES = frozenset({"Mean", "Sum"})
#: What may lie between a loss and its term. None of these changes the order of rows.
_LINEAR = _REDUCES | {"Add", "Mul", "Div", "Neg", "Clone", "ToCopy", "Alias", "_DDPSink"}
_LINEAR |= {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}


class _Form(NamedTuple):
    #: The unreduced loss, from the scores, the target if there is one, and the constant.
    unreduced: Callable[[Tensor, Any, Any], Tensor]
    #: What the node calls the constant; and the scores, if it has no target.
    constant: str | None = None
    lone: str | None = None


_OF_LABELS = _Form(lambda x, y, c: _aten.nll_loss_nd(x, y, None, 0, signed(c)), "ignore_index")
_FORMS = {
    "NllLoss": _OF_LABELS,
    "NllLoss2D": _OF_LABELS,
    "MseLoss": _Form(lambda x, y, _: _aten.mse_loss(x, y, 0)),
    "HuberLoss": _Form(lambda x, y, c: _aten.huber_loss(x, y, 0, c), "delta"),
    "SmoothL1Loss": _Form(lambda x, y, c: _aten.smooth_l1_loss(x, y, 0, c), "beta"),
    "BinaryCrossEntropy": _Form(lambda x, y, _: _aten.binary_cross_entropy(x, y, None, 0)),
    "BinaryCrossEntropyWithLogits": _Form(
        lambda x, y, _: _aten.binary_cross_entropy_with_logits(x, y, None, None, 0)
    ),
    "LogSoftmax": _Form(lambda x, *_: -x, lone="result"),  # weighted by soft labels
    "Pow": _Form(lambda x, _, c: x**c, "exponent", "self"),
    "Abs": _Form(lambda x, *_: x.abs(), lone="self"),
}
_operations: dict[type, str] = {}

#: The first term of a loss, as mere references: its scores, target, weights, operation and node,
#: and whether it is the only term.
Held = tuple[Tensor, Tensor | None, Tensor | None, str, Any, bool]


@dataclass(eq=False)
class LossTerm:
    """The same without its graph, whose nodes may hold tensors of their own."""

    scores: Tensor | None
    target: Tensor | None
    #: What the unreduced loss was multiplied by, as by a mask.
    weights: Tensor | None
    form: str
    constant: Any
    is_alone: bool = True

    def __post_init__(self) -> None:
        #: In place of the scores: the unreduced loss of labels, or else the table of `by_row`.
        self._values: Tensor | None = None
        self._version = None if self.target is None else _private.version(self.target)

    @classmethod
    def of(cls, held: Held) -> "LossTerm":
        scores, target, weights, form, node, is_alone = held
        name = _FORMS[form].constant
        if target is not None and target.requires_grad:
            target = target.detach()
        constant = name and _private.saved(node, name)
        return cls(scores.detach(), target, weights, form, constant, is_alone)

    @property
    def is_of_labels(self) -> bool:
        return _FORMS[self.form] is _OF_LABELS

    def let_go_of_scores(self, rows: int) -> None:
        """For those that are too large to keep. Of a cross-entropy it takes one small kernel."""
        if self.is_of_labels:
            self._values = self._unreduced()
        else:
            self._values, self.target, self.weights = self._sums(rows), None, None
        self.scores = None

    def by_row(self, rows: int) -> Tensor | None:
        """Each row's sum, above each row's count of terms. None if the terms are not in rows."""
        if self.target is not None and _private.version(self.target) != self._version:
            return None
        return self._sums(rows) if self.is_of_labels or self.scores is not None else self._values

    def describe(self, rows: int) -> dict[str, Any] | None:
        """What `losses_of` needs, as plain values. None if that would not be enough."""
        if self.target is None or (table := self.by_row(rows)) is None:
            return None
        fields = {key: getattr(self, key) for key in ("target", "weights", "form", "constant")}
        return {"fields": fields, "table": table}

    def _unreduced(self) -> Any:
        if self.scores is None:
            return self._values
        return _FORMS[self.form].unreduced(self.scores, self.target, self.constant)

    def _sums(self, rows: int) -> Tensor | None:
        values, weights = self._unreduced(), self.weights
        if weights is not None and weights.numel() != values.numel():
            return None
        if not (rows and values.dim() and values.numel()) or len(values) % rows:
            return None
        values = values.reshape(rows, -1)
        counts = torch.ones_like(values) if weights is None else weights.reshape(rows, -1)
        if self.is_of_labels and self.target is not None:
            counts = counts * (self.target.reshape(rows, -1) != signed(self.constant))
        parts = values if weights is None else values * counts, counts
        return torch.stack([each.sum(1, dtype=torch.float32) for each in parts])


def first_term(roots: Sequence[Tensor]) -> Held | None:
    """None for a loss of another form, and for one inside compiled code."""
    node: Any = roots[0].grad_fn if len(roots) == 1 else None
    weights, is_alone, is_reduced = None, True, False
    for _ in range(_MOST_NODES):
        if node is None:
            break
        if (name := _operations.get(type(node))) is None:
            name = _operations[type(node)] = operation(node)
        if form := _FORMS.get(name):
            lone = form.lone
            scores, target = (_private.saved(node, lone), None) if lone else _private.compared(node)
            if type(scores) not in PLAIN or (weights is None and name == "LogSoftmax"):
                break
            return scores, target, weights, name, node, is_alone
        if name not in _LINEAR:
            break
        first, *others = [each for each, _ in node.next_functions]
        second = others[0] if others else None
        is_reduced |= name in _REDUCES
        if first is not None and second is not None:
            if name != "Add":
                break
            is_alone = False
        elif name == "Mul" and is_reduced:
            factor = _private.saved(node, "self" if first is None else "other")
            if isinstance(factor, Tensor) and factor.dim():
                if weights is not None:
                    break
                weights = factor
        node = first or second
    return None


def losses_of(outputs: Iterable[Tensor], described: Mapping[str, Any]) -> list[float] | None:
    """Each row's loss, from whichever of a model's outputs gives those that training had."""
    target, known = described["fields"]["target"], described["table"]
    for output in outputs:
        term = LossTerm(None, **described["fields"])
        size, is_fit = output.numel(), output.numel() == target.numel()
        if term.is_of_labels:
            is_fit = size > target.numel() and not size % target.numel()
        if not (is_fit and output.is_floating_point()):
            continue
        if term.is_of_labels:
            scores = output.reshape(len(target), -1, *target.shape[1:]).float().log_softmax(1)
            if scores.shape[1] <= target.max():
                continue
        else:
            scores = output.reshape(target.shape).to(target.dtype)
            if term.form == "BinaryCrossEntropy" and not scores.equal(scores.clamp(0, 1)):
                scores = scores.sigmoid()
        term.scores = scores
        table = term.by_row(known.shape[1])
        if table is not None and (table - known)[0].abs().max() <= 0.02 * known[0].abs().max():
            return (table[0] / table[1]).tolist()
    return None


def signed(number: int) -> int:
    return number - 2**64 if number >= 2**63 else number
