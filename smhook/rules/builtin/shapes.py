"""A loss that pairs the wrong values: its arguments broadcast, or its classes lie elsewhere."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from smhook.capture.open_step import OpenStep
from smhook.rules.context import at_line, noted
from smhook.rules.finding import Finding
from smhook.rules.probe import FedProbe
from smhook.rules.rule import NetworkRule
from smhook.values import names
from smhook.values.step import Step

#: What follows when a model is trained towards the wrong targets.
MISLED = (
    *("loss_not_decreasing", "loss_spike", "confusion", "class_imbalance", "overfit"),
    *("overtraining", "dead_relu", "saturated_activation", "vanishing_gradient", "all_zero"),
)

_AXIS_FAULTS = {
    "softmax": (
        "gets a softmax that was taken along axis {axis} of {shape}, which is not that of the "
        "classes. So an example's scores do not add up to 1.",
        "Take the softmax along the axis of the classes.",
    ),
    "moved": (
        "takes its classes from another axis than the last layer puts them on, which is axis "
        "{axis} of {shape}. So it mixes the scores of different positions.",
        "Move the classes with permute or transpose first. A view or a reshape moves nothing.",
    ),
    "targets": (
        "takes axis 1 of {shape} for the classes, but the targets add up to 1 along axis {axis}.",
        "Move the classes to axis 1 with permute or transpose, in the scores and in the targets.",
    ),
    "binary": (
        "takes a softmax along axis {axis} of {shape}, but there is only one score for each "
        "example, and so no classes to choose among.",
        "Use a binary cross-entropy, or give the model one output for each class.",
    ),
}


class AxisFault(NamedTuple):
    """`shape` and `axis` are those that the message for this kind names."""

    kind: Literal["softmax", "moved", "targets", "binary"]
    shape: Sequence[int]
    axis: int


class ShapesProbe(FedProbe):
    """Each method takes None if the loss could be read and is sound. `line` is the loss's."""

    def broadcast(
        self, step: OpenStep, shapes: Sequence[Sequence[int]] | None, line: str | None = None
    ) -> None:
        """The predictions' shape, and that of their comparison with the targets."""
        is_sound = shapes is None
        state = {"shapes": shapes and [list(each) for each in shapes], "line": line}
        self.note_change(step, names.BROADCAST, ("broadcast", is_sound), **state)

    def class_axis(self, step: OpenStep, fault: AxisFault | None, line: str | None = None) -> None:
        state = fault and {"kind": fault.kind, "shape": list(fault.shape), "axis": fault.axis}
        self.note_change(step, names.CLASS_AXIS, ("axis", fault is None), fault=state, line=line)


@dataclass(kw_only=True, eq=False)
class LossBroadcast(NetworkRule):
    """Predictions and targets differ in shape, so the loss compares values that do not belong."""

    needs = "`health`, and an element-wise loss outside compiled code in PyTorch or Keras"
    explains = MISLED

    def observe(self, step: Step) -> Iterator[Finding]:
        for state in noted(step, names.BROADCAST):
            self.has_data = True
            if state["shapes"]:
                given, compared = map(tuple, state["shapes"])
                effect = (
                    "targets of another shape, which it broadcasts to theirs. So several "
                    "predictions are pulled towards one target"
                    if given == compared
                    else f"targets of another shape, and broadcasts them to {compared}. So each "
                    "prediction is compared with many targets, and the model learns their mean"
                )
                yield self.finding(
                    step,
                    f"The loss{at_line(state)} gets predictions of shape {given} and {effect}.",
                    "Give predictions and targets the same shape"
                    + self.context.worded(
                        ".",
                        torch=", as with predictions.squeeze(-1).",
                        tensorflow=". Check the last layer's units, and return_sequences.",
                    ),
                )


@dataclass(kw_only=True, eq=False)
class WrongAxis(NetworkRule):
    """A softmax or a cross-entropy runs along another axis than that of the classes."""

    needs = "`health`, and a loss over classes outside compiled code in PyTorch or Keras"
    explains = ("double_softmax", "label_alignment", "padding_in_loss", *MISLED)

    def observe(self, step: Step) -> Iterator[Finding]:
        for state in noted(step, names.CLASS_AXIS):
            self.has_data = True
            if fault := state["fault"]:
                message, advice = _AXIS_FAULTS[fault["kind"]]
                message = message.format(axis=fault["axis"], shape=tuple(fault["shape"]))
                yield self.finding(step, f"The loss{at_line(state)} {message}", advice)
