"""Showing the probes what a Keras loss compared, and what the model made of its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from smhook.adapter import Array, Mode, OpenStep
from smhook.probes import AxisFault, Probes
from smhook_tf import _private
from smhook_tf.tensors.backend import to_numpy
from smhook_tf.watching.seen import SeenTensor

_ELEMENT_WISE = ("mean_squared", "mean_absolute", "huber", "log_cosh")
_MOST_SCORES = 1 << 24


class Objective:
    """A step's batch and its pass come apart, in either order."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._looks = 0
        self._inputs: tuple[int, Sequence[Any]] = (-1, ())
        self._waiting: tuple[int, list[Callable[[Sequence[Any]], None]]] = (-1, [])

    def batch(self, step: OpenStep, inputs: Sequence[Any]) -> None:
        if step.mode is Mode.TRAIN:
            self._inputs = (step.global_step, inputs)
            (at, waiting), self._waiting = self._waiting, (-1, [])
            for use in waiting if at == step.global_step else ():
                use(inputs)

    def output(
        self, step: OpenStep, outputs: Sequence[Any], layer: str | None, function: str | None
    ) -> None:
        if self._probes.output.is_wanted():
            self._with_inputs(
                step, lambda x: self._probes.output(step, x, outputs, layer, function)
            )

    def is_early(self) -> bool:
        """Asked once a look. A compiled step's shapes and layers stay as they are."""
        self._looks += 1
        return self._looks <= self._probes.tokens.LOOKS

    def loss(
        self,
        step: OpenStep,
        labels: SeenTensor,
        scores: SeenTensor,
        layer: str | None,
    ) -> None:
        """`layer` made the scores."""
        function, options = _built_in(scores.owner)
        shape = tuple(scores.value.shape)
        if function.startswith(_ELEMENT_WISE):
            whole = _broadcast(tuple(labels.value.shape), shape)
            self._probes.shapes.broadcast(step, (shape, whole) if whole else None)
        elif "crossentropy" in function and shape and 0 < np.prod(shape) <= _MOST_SCORES:
            values = to_numpy(scores.value).astype(np.float32)
            axis = None if "binary" in function else options.get("axis", -1) % len(shape)
            name = type(scores.owner).__name__ if options else function
            if axis is not None:
                self._probes.shapes.class_axis(step, _wrong_axis(values, axis))
            if not options.get("from_logits"):
                are_logits = bool(values.min() < -0.01 or values.max() > 1.01)
                self._probes.logits.missing(step, name, "probabilities", are_logits, layer)
            elif axis is not None and shape[axis] > 1 and _adds_up(values, axis):
                self._probes.logits(step, name, "softmax", layer)

    def tokens(self, step: OpenStep, labels: SeenTensor, outputs: Sequence[SeenTensor]) -> None:
        """`labels` are those of the model's one loss."""
        function, options = _built_in(labels.owner)
        if len(labels.value.shape) < 2:
            return
        is_plain = function.startswith("sparse_categorical") and not labels.is_weighted
        sequences = [x.value.shape for x in outputs if x.value is not None]
        lengths = {shape[1] for shape in sequences if len(shape) == 3}
        facts: dict[str, Any] = {
            "ignored": options.get("ignore_class"),
            "may_be_masked": not is_plain or labels.owner.reduction in (None, "none"),
            "is_causal": _is_causal(outputs),
            "may_shift": len(lengths) > 1,
        }

        def show(inputs: Sequence[Any]) -> None:
            tokens = [to_numpy(each) for each in inputs if len(each.shape) == 2]
            if tokens := [each for each in tokens if each.dtype.kind in "iu"]:
                self._probes.tokens(step, tokens, to_numpy(labels.value), **facts)

        self._with_inputs(step, show)

    def _with_inputs(self, step: OpenStep, use: Callable[[Sequence[Any]], None]) -> None:
        if self._inputs[0] == step.global_step:
            use(self._inputs[1])
        else:
            at, waiting = self._waiting
            self._waiting = (step.global_step, [*waiting, use] if at == step.global_step else [use])


def _built_in(loss: Any) -> tuple[str, dict[str, Any]]:
    """The function and the options of one of Keras's losses. The user's own could do anything."""
    function = getattr(loss, "fn", None)
    if not all(getattr(x, "__module__", "").startswith("keras.") for x in (loss, function)):
        return "", {}
    return getattr(function, "__name__", ""), getattr(loss, _private.LOSS_OPTIONS, None) or {}


def _broadcast(labels: tuple[int, ...], scores: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape of their comparison, if either is stretched. Keras adds one last axis itself."""
    if len(labels) == len(scores) - 1 and scores[-1] == 1:
        labels += (1,)
    elif len(scores) == len(labels) - 1 and labels[-1] == 1:
        scores += (1,)
    whole = np.broadcast_shapes(labels, scores)
    return whole if labels and np.prod(whole) > min(np.prod(labels), np.prod(scores)) else None


def _adds_up(values: Array, axis: int) -> bool:
    return bool(values.min() >= 0 and np.allclose(values.sum(axis), 1, atol=0.01))


def _wrong_axis(scores: Array, axis: int) -> AxisFault | None:
    if _adds_up(scores, axis):
        return None
    if scores.shape[axis] == 1:
        return AxisFault("binary", scores.shape, axis)
    others = (x for x in range(scores.ndim) if scores.shape[x] > 1 and _adds_up(scores, x))
    return next((AxisFault("softmax", scores.shape, x) for x in others), None)


def _is_causal(outputs: Sequence[SeenTensor]) -> bool:
    """Whether some layers mix positions, and each of those only looks back."""
    verdicts = []
    for each in outputs:
        layer = each.owner
        if isinstance(layer, keras.layers.RNN):
            verdicts.append(layer.return_sequences and not layer.go_backwards)
        elif isinstance(layer, keras.layers.Conv1D) and layer.kernel_size != (1,):
            verdicts.append(layer.padding == "causal")
        elif "Attention" in type(layer).__name__ and layer.__module__.startswith("keras."):
            verdicts.append(each.is_causal)
        elif len(getattr(each.value, "shape", ())) == 2 and isinstance(layer, keras.layers.Dense):
            verdicts.append(False)  # a bottleneck
    return bool(verdicts) and all(verdicts)
