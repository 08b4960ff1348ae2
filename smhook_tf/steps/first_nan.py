"""Placing the first NaN or infinity of a step, as closely as what was seen of it allows."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from smhook.adapter import Entry, Kind, OpenStep, Recorder, Scope
from smhook.probes import Probes
from smhook_tf.steps.names import Names, children
from smhook_tf.tensors.backend import keras_backend
from smhook_tf.watching.seen import Role, SeenTensor

_MOST_INCIDENTS = 3
_SMALL = 4096
_ADVICE = 'With incidents="full", the hook watches every step and names the layer.'


@dataclass(slots=True)
class Evidence:
    """The tensors of a step that can be searched, each list in execution order."""

    batch: list[tuple[Entry, Any]] = field(default_factory=list)
    outputs: list[tuple[Entry, Any]] = field(default_factory=list)
    gradients: dict[Entry, Any] = field(default_factory=dict)
    flows: list[SeenTensor] = field(default_factory=list)
    update_skipped: bool = False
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


class FirstNaN:
    """The triggers are the loss and one small variable near the model's input.

    A bad gradient flows back into that variable, so it is caught on its own step, before the next
    loss shows it.
    """

    def __init__(self, recorder: Recorder, names: Names) -> None:
        self._recorder = recorder
        self._names = names
        self._incidents = 0
        self._was_bad = False

    def check(
        self, step: OpenStep, loss: float | None, updated: Sequence[Any], seen: Evidence
    ) -> None:
        """Call after the step's update, with the variables that it changed."""
        incidents = self._recorder.settings.incidents
        if incidents == "off" or self._recorder.scope is not Scope.ALL:
            return
        loss_is_bad = loss is not None and not math.isfinite(loss)
        is_bad = loss_is_bad
        if not is_bad and updated and not seen.update_skipped:
            sentinel = next((x for x in updated if math.prod(x.shape) <= _SMALL), None)
            suspects = [*seen.gradients.values()] if incidents == "full" else []
            is_bad = any(map(_is_bad, [sentinel, *suspects]))
        is_new, self._was_bad = is_bad and not self._was_bad, is_bad
        if is_new and self._incidents < _MOST_INCIDENTS:
            self._incidents += 1
            if seen.add_batch is not None:
                seen.add_batch()
            place = self._forward(seen) if loss_is_bad else self._backward(seen, updated)
            Probes.non_finite(step, **place)

    def _forward(self, seen: Evidence) -> dict[str, Any]:
        if place := _in_forward_pass(seen):
            return place
        if not seen.outputs:
            return {"origin": "unknown", "tensor": "loss", "detail": _ADVICE}
        return {"origin": "loss", "tensor": "loss"}

    def _backward(self, seen: Evidence, updated: Sequence[Any]) -> dict[str, Any]:
        names = self._names
        gradients = seen.gradients or {names.derived(x, Kind.GRADIENT): x for x in updated}
        bad = [entry for entry, value in gradients.items() if _is_bad(value)]
        if not bad:
            broken = next(names.variable(each) for each in updated if _is_bad(each))
            detail = "The gradients were finite, and the variable was not after the update."
            return _blame("update", broken) | {"detail": detail}
        first = max(bad, key=lambda entry: entry.info.order or 0)
        flows = [each for each in seen.flows if _is_bad(each.value)]
        # A NaN that flows back spoils all of a layer's gradients. One in its input spares the bias,
        # and shows nowhere else if the activation makes it 0, as a fused ReLU does on some CPUs.
        of_layer = {entry for entry in gradients if entry.info.layer == first.info.layer}
        may_be_swallowed = not flows and (len(of_layer) == 1 or not of_layer.issubset(bad))
        if may_be_swallowed and (earlier := _in_forward_pass(seen)):
            return earlier
        if any(each.role is Role.OUTPUT_GRADIENT for each in flows):
            return {"origin": "loss", "tensor": first.name}
        place = _blame("backward", first)
        # The backward pass meets inputs last to first, and a child's before its parent's.
        culprit = flows[-1].owner if flows else None
        found = None if culprit is None else names.place(culprit)
        if found and (found.order > (first.info.order or 0)) and not _holds(culprit, first, names):
            return place | {"layer": found.layer, "layer_type": found.layer_type}
        if not seen.flows:
            place["detail"] = f"That is the last layer with a bad gradient. {_ADVICE}"
        return place


def _in_forward_pass(seen: Evidence) -> dict[str, Any] | None:
    for entry, value in seen.batch:
        if _is_bad(value):
            return {"origin": "batch", "tensor": entry.name}
    counts = [_count_bad(value) for _, value in seen.outputs]
    for index, (nans, infinities) in enumerate(counts):
        # Infinities that the next layer absorbs are meant, as those of an attention mask.
        if nans or (infinities and all(any(each) for each in counts[index + 1 : index + 2])):
            return _blame("forward", seen.outputs[index][0])
    return None


def _holds(layer: Any, entry: Entry, names: Names) -> bool:
    """Whether the entry belongs to a layer inside this one, which is then the closer place."""
    return bool(children(layer)) and (entry.info.layer or "").startswith(
        names.place(layer).layer + "."
    )


def _blame(origin: str, entry: Entry) -> dict[str, Any]:
    info = entry.info
    return {
        "origin": origin,
        "layer": info.layer,
        "layer_type": info.layer_type,
        "tensor": info.name,
    }


def _is_bad(value: Any) -> bool:
    return value is not None and any(_count_bad(value))


def _count_bad(value: Any) -> tuple[int, int]:
    """NaNs and infinities."""
    backend = keras_backend()
    if isinstance(value, tf.IndexedSlices | tf.SparseTensor | tf.RaggedTensor):
        value = value.values
    if "float" not in str(value.dtype):
        return 0, 0
    if math.prod(value.shape) > _SMALL:
        ((nans, infinities),) = backend.fetch([backend.reduce([value], ("nans", "infs"))])[0]
        return int(nans), int(infinities)
    (array,) = backend.fetch([backend.freeze(value)])
    if np.isfinite(array).all():
        return 0, 0
    return int(np.isnan(array).sum()), int(np.isinf(array).sum())
