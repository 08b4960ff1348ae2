"""Placing the first NaN or infinity of a step, as closely as what was seen of it allows."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smhook.adapter import Blame, Entry, FirstNaN, Kind, OpenStep, Recorder, Scope, first_nan
from smhook_tf.framework import tf
from smhook_tf.steps.names import Names, children
from smhook_tf.tensors.backend import array_of
from smhook_tf.watching.seen import Role, SeenTensor

_ADVICE = 'With incidents="full", the hook watches every step and names the layer.'


@dataclass(slots=True)
class Evidence:
    """The tensors of a step that can be searched, each list in execution order."""

    batch: list[tuple[Entry, Any]] = field(default_factory=list)
    outputs: list[tuple[Entry, Any]] = field(default_factory=list)
    gradients: dict[Entry, Any] = field(default_factory=dict)
    flows: list[SeenTensor] = field(default_factory=list)
    update_skipped: bool = False
    gradient_norm: float = 0.0
    #: Fills `batch`, on a step that has not read it.
    add_batch: Callable[[], None] | None = None

    def add(
        self, named: Iterable[tuple[Entry | None, SeenTensor]], tensors: Mapping[Entry, Any]
    ) -> None:
        for entry, value in tensors.items():
            if entry.info.kind in (Kind.BATCH, Kind.LABEL):
                self.batch.append((entry, value))
            elif entry.info.kind in (Kind.OUTPUT, Kind.PREDICTION):
                self.outputs.append((entry, value))
            elif entry.info.kind is Kind.GRADIENT:
                self.gradients[entry] = value
        roles = (Role.INPUT_GRADIENT, Role.OUTPUT_GRADIENT)
        self.flows += [each for _, each in named if each.role in roles and each.value is not None]


class Search:
    """The triggers are the loss, the gradient norm and one small variable near the model's input.

    A bad gradient flows back into that variable, so it is caught on its own step, before the next
    loss shows it.
    """

    def __init__(self, recorder: Recorder, names: Names) -> None:
        self._recorder = recorder
        self._names = names
        self._first_nan = FirstNaN(recorder)

    def check(
        self, step: OpenStep, loss: float | None, updated: Sequence[Any], seen: Evidence
    ) -> None:
        """Call after the step's update, with the variables that it changed."""
        incidents = self._recorder.settings.incidents
        if incidents == "off" or self._recorder.scope is not Scope.ALL:
            return
        is_bad = loss_is_bad = loss is not None and not math.isfinite(loss)
        if not is_bad and updated and not seen.update_skipped:
            sentinel = next((x for x in updated if math.prod(x.shape) <= first_nan.SMALL), None)
            suspects = [*seen.gradients.values()] if incidents == "full" else []
            suspects += updated if math.isnan(seen.gradient_norm) else ()
            is_bad = _is_spoilt(sentinel) or any(map(self._is_bad, suspects))
        if self._first_nan.is_news(is_bad):
            if seen.add_batch is not None:
                seen.add_batch()
            (self._forward(seen) if loss_is_bad else self._backward(seen, updated)).record(step)

    def _forward(self, seen: Evidence) -> Blame:
        if blame := self._in_forward_pass(seen):
            return blame
        return Blame("loss", "loss") if seen.outputs else Blame("unknown", "loss", detail=_ADVICE)

    def _backward(self, seen: Evidence, updated: Sequence[Any]) -> Blame:
        names = self._names
        gradients = seen.gradients or {names.derived(x, Kind.GRADIENT): x for x in updated}
        bad = [entry for entry, value in gradients.items() if self._is_bad(value)]
        if not bad:
            return Blame.on("update", next(names.variable(x) for x in updated if self._is_bad(x)))
        blame, order = Blame.on_gradient(bad), max(entry.info.order or 0 for entry in bad)
        flows = [each for each in seen.flows if self._is_bad(each.value)]
        # A NaN that flows back spoils all of a layer's gradients. One in its input spares the bias,
        # and shows nowhere else if the activation makes it 0, as a fused ReLU does on some CPUs.
        of_layer = {entry for entry in gradients if entry.info.layer == blame.layer}
        may_be_swallowed = not flows and (len(of_layer) == 1 or not of_layer.issubset(bad))
        if may_be_swallowed and (earlier := self._in_forward_pass(seen)):
            return earlier
        if any(each.role is Role.OUTPUT_GRADIENT for each in flows):
            return Blame("loss", blame.tensor)
        if not seen.flows:
            return blame._replace(detail=f"That is the last layer with a bad gradient. {_ADVICE}")
        # The backward pass meets inputs last to first, and a child's before its parent's.
        for culprit in [each.owner for each in flows[-1:]]:
            found = names.place(culprit)
            holds_closer = children(culprit) and (blame.layer or "").startswith(f"{found.layer}.")
            if (found.order or 0) > order and not holds_closer:
                return blame._replace(layer=found.layer, layer_type=found.layer_type)
        return blame

    def _in_forward_pass(self, seen: Evidence) -> Blame | None:
        """The weights have been updated by now, so they say nothing."""
        batch, outputs = ([(x, _values(y)) for x, y in each] for each in (seen.batch, seen.outputs))
        return self._first_nan.in_forward_pass(batch, (), outputs, is_unexplained=True)

    def _is_bad(self, tensor: Any) -> bool:
        return self._first_nan.is_bad(_values(tensor))


def _values(tensor: Any) -> Any:
    while isinstance(tensor, tf.IndexedSlices | tf.SparseTensor | tf.RaggedTensor):
        tensor = tensor.values
    return tensor


def _is_spoilt(small_variable: Any) -> bool:
    """Asked on every step, so by the shortest way."""
    return small_variable is not None and not np.isfinite(array_of(small_variable)).all()
