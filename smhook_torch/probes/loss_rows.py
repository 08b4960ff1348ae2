"""Each row's loss, from what the loss's autograd node saved for the backward pass."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smhook_torch import _private
from smhook_torch.probes.objective import REARRANGES, operation
from smhook_torch.tensors.shards import PLAIN

_aten = torch.ops.aten
_MOST_NODES = 16
_REDUCES = frozenset({"Mean", "Sum"})
_LINEAR = REARRANGES - {"Select", "Slice", "Index", "Transpose", "T", "Permute"}
_LINEAR |= _REDUCES | {"Add", "Mul", "Div", "Neg"}


class _Form(NamedTuple):
    """The names of what a node saves, and how the unreduced loss follows from that."""

    saved: tuple[str, ...]
    unreduced: Callable[..., Tensor]


def _of_labels(scores: Tensor, target: Tensor, ignored: int) -> Tensor:
    return _aten.nll_loss_nd(scores, target, None, 0, _signed(ignored))  # type: ignore[no-any-return]


_PAIR = ("self", "target")
FORMS = {
    "NllLoss": _Form((*_PAIR, "ignore_index"), _of_labels),
    "NllLoss2D": _Form((*_PAIR, "ignore_index"), _of_labels),
    "MseLoss": _Form(_PAIR, lambda x, y: _aten.mse_loss(x, y, 0)),
    "HuberLoss": _Form((*_PAIR, "delta"), lambda x, y, d: _aten.huber_loss(x, y, 0, d)),
    "SmoothL1Loss": _Form((*_PAIR, "beta"), lambda x, y, b: _aten.smooth_l1_loss(x, y, 0, b)),
    "BinaryCrossEntropy": _Form(_PAIR, lambda x, y: _aten.binary_cross_entropy(x, y, None, 0)),
    "BinaryCrossEntropyWithLogits": _Form(
        _PAIR, lambda x, y: _aten.binary_cross_entropy_with_logits(x, y, None, None, 0)
    ),
    "LogSoftmax": _Form(("result",), torch.neg),  # weighted by soft labels
    "Pow": _Form(("self", "exponent"), torch.pow),
    "Abs": _Form(("self",), torch.abs),
}
_operations: dict[type, str] = {}


class LossTerm:
    """The first term of one backward pass's loss. It holds references, and computes nothing."""

    __slots__ = ("_values", "_version", "form", "is_alone", "saved", "weights")

    def __init__(
        self, form: str, saved: list[Any], weights: Tensor | None, is_alone: bool = True
    ) -> None:
        self.form, self.saved, self.is_alone = form, saved, is_alone
        #: What the unreduced loss was multiplied by, as by a mask.
        self.weights = weights
        self._values: Tensor | None = None
        self._version = None if self.target is None else _private.version(self.target)

    @property
    def target(self) -> Tensor | None:
        return self.saved[1] if FORMS[self.form].saved[1:2] == ("target",) else None

    @property
    def is_of_labels(self) -> bool:
        return self.form.startswith("Nll")

    def let_go_of_graph(self) -> None:
        """Its nodes may hold tensors of their own, which must not outlast their micro-batch."""
        self.saved = [x.detach() if getattr(x, "grad_fn", None) else x for x in self.saved]

    @torch.no_grad()
    def let_go_of_scores(self, rows: int) -> None:
        """For those that are too large to keep. Of a cross-entropy it takes one small kernel."""
        if self.is_of_labels:
            self._values, self.saved[0] = FORMS[self.form].unreduced(*self.saved), None
        else:
            self._values = self._sums(rows)
            self.saved, self.weights = [None] * len(self.saved), None

    @torch.no_grad()
    def by_row(self, rows: int) -> Tensor | None:
        """Each row's sum, above each row's count of terms. None if the terms are not in rows."""
        if self.target is not None and _private.version(self.target) != self._version:
            return None
        return self._sums(rows) if self.is_of_labels or self.saved[0] is not None else self._values

    def describe(self, rows: int) -> dict[str, Any] | None:
        """What `losses_of` needs, as plain values. None if that would not be enough."""
        if self.target is None or (table := self.by_row(rows)) is None:
            return None
        return {"form": self.form, "saved": self.saved[1:], "weights": self.weights, "table": table}

    def _sums(self, rows: int) -> Tensor | None:
        values, weights = self._values, self.weights
        values = FORMS[self.form].unreduced(*self.saved) if values is None else values
        if values.numel() % rows or (weights is not None and weights.numel() != values.numel()):
            return None
        if values.dim() > 1 and len(values) % rows:
            return None
        values = values.reshape(rows, -1)
        counts = torch.ones_like(values) if weights is None else weights.reshape(rows, -1)
        if self.is_of_labels:
            counts = counts * (self.saved[1].reshape(rows, -1) != _signed(self.saved[2]))
        parts = values if weights is None else values * counts, counts
        return torch.stack([each.sum(1, dtype=torch.float32) for each in parts])


def first_term(roots: Sequence[Tensor]) -> LossTerm | None:
    """None for a loss of another form, and for one inside compiled code."""
    node: Any = roots[0].grad_fn if len(roots) == 1 else None
    weights, is_alone, is_reduced = None, True, False
    for _ in range(_MOST_NODES):
        if node is None:
            break
        if (name := _operations.get(type(node))) is None:
            name = _operations[type(node)] = operation(node)
        if form := FORMS.get(name):
            saved = [_private.saved(node, each, False) for each in form.saved]
            is_readable = type(saved[0]) in PLAIN and saved[0].dim() and saved[-1] is not None
            is_loss = weights is not None or name != "LogSoftmax"
            return LossTerm(name, saved, weights, is_alone) if is_readable and is_loss else None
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
    target, known = described["saved"][0], described["table"]
    for output in outputs:
        term = LossTerm(described["form"], [output, *described["saved"]], described["weights"])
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
        term.saved[0] = scores
        table = term.by_row(known.shape[1])
        if table is not None and (table - known)[0].abs().max() <= 0.02 * known[0].abs().max():
            return (table[0] / table[1]).tolist()
    return None


def _signed(number: int) -> int:
    return number - 2**64 if number >= 2**63 else number
