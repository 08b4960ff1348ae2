"""How an adapter shows the rules what a step's tensors do not. See docs/adding-a-framework.md."""

import math
import zlib
from typing import Any

import numpy as np

from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.model.mode import Mode
from smhook.rules.builtin import activations, classes, experts, inputs, loop, losses, runs, trees
from smhook.rules.builtin.attention import show_attention
from smhook.rules.builtin.loop import LayerMode
from smhook.rules.builtin.optimizers import ClippingProbe, DiscardsProbe, OptimizerProbe
from smhook.rules.builtin.outputs import OutputProbe
from smhook.rules.builtin.outside import DriftProbe, OverwriteProbe
from smhook.rules.builtin.shapes import AxisFault, ShapesProbe
from smhook.rules.builtin.spike_evidence import carrying_rows
from smhook.rules.builtin.spike_probe import SpikeProbe
from smhook.rules.builtin.tokens import TokensProbe
from smhook.rules.builtin.validation_probe import Sheet, ValidationProbe
from smhook.rules.confusion import MOST_CLASSES
from smhook.rules.probe import on_host
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.names import ACTIVATIONS, Motion, Origin
from smhook.values.samples import (
    sample_batch,
    sample_matrix,
    sample_rows,
    sample_units,
    some_matrices,
)
from smhook.values.spread import Jump
from smhook.values.statistics import Array

__all__ = [
    "ACTIVATIONS",
    "MOST_CLASSES",
    "AxisFault",
    "Jump",
    "LayerMode",
    "Motion",
    "Origin",
    "Probes",
    "Sheet",
    "SpikeProbe",
    "carrying_rows",
    "sample_batch",
    "sample_matrix",
    "sample_rows",
    "sample_units",
    "some_matrices",
]


class Probes(Listener):
    """Call these on a step for which `due` is true; `non_finite` and `short_batch` on any.

    Tensors are the framework's own, detached, or NumPy arrays. They are sampled and copied at
    once, and read with the step's other values.
    """

    attention = staticmethod(show_attention)

    def __init__(self, recorder: Recorder) -> None:
        self._declare, self._recorder = recorder.declare, recorder
        self.attempt_began()
        recorder.listeners.add([self])

    def attempt_began(self) -> None:
        self.activation = activations.ActivationProbe()
        self.batch = inputs.BatchProbe()
        self.validation = ValidationProbe()
        self.classes = classes.ClassesProbe()
        self.parameters = loop.ParametersProbe()
        self.discards, self.clipping = DiscardsProbe(), ClippingProbe()
        self.optimizer = OptimizerProbe(self._recorder.earlier_optimizers)
        self.drift, self.overwrite = DriftProbe(), OverwriteProbe()
        self.layer_modes = loop.LayerModesProbe()
        self.logits = loop.LogitsProbe()
        self.shapes = ShapesProbe()
        self.tokens = TokensProbe()
        self.output = OutputProbe()
        self.moving_loss = losses.MovingLossProbe()
        self.replicas = runs.ReplicasProbe()
        self.routing = experts.RoutingProbe()
        self.trees = trees.TreesProbe()
        self.importance = trees.ImportanceProbe()

    @staticmethod
    def due(step: OpenStep) -> bool:
        return Kind.PROBE in step.plan.kinds

    def short_batch(self, step: OpenStep, share: float) -> None:
        """On any training step: its batch is only this share of the one before."""
        step.scalar(self._declare(names.SHORT_BATCH, Kind.SIGNAL), share)

    def labels(self, step: OpenStep, labels: Any) -> None:
        """What a step's loss was given as the truth. `diff` compares those of training."""

        def note(sample: Array) -> None:
            values = sample.astype(np.float64)
            self.validation.labels(step, values)
            if step.mode is not Mode.TRAIN:
                return
            if (values == values.round()).all():
                step.probe(names.LABELS, zlib.crc32(values.tobytes()))
            else:  # a network may have made them, and then they differ by its rounding
                step.probe(names.LABEL_SIZE, np.abs(values).mean())

        shape = tuple(labels.shape)
        if step.mode in (Mode.TRAIN, Mode.EVAL) and shape and 0 not in shape:
            is_narrow = math.prod(shape[1:]) <= MOST_CLASSES
            on_host(step, [(sample_rows if is_narrow else sample_batch)(labels)], note)

    def first_images(self, step: OpenStep, extremes: Any) -> None:
        """The least and the largest value of the images that the first layer with weights got."""

        def note(values: Array) -> None:
            for name, value in zip(("min", "max"), values, strict=True):
                step.probe(names.FIRST_IMAGES + name, value)

        on_host(step, [extremes], note)

    def stale_gradients(self, step: OpenStep, are_stale: bool) -> None:
        """Whether the step's backward pass added to gradients that an update had already used."""
        step.probe(names.STALE_GRADIENTS, are_stale)

    def rivals(self, step: OpenStep) -> None:
        """One model's loss ran through another, which is trained on a loss of its own."""
        step.probe(names.RIVALS, 1)

    def cross_entropy(self, step: OpenStep, classes: int) -> None:
        """The loss is a cross-entropy among so many classes, or has one as a term."""
        if classes > 1:
            step.probe(names.CLASS_COUNT, classes)

    @staticmethod
    def non_finite(
        step: OpenStep,
        origin: names.Origin,
        *,
        layer: str | None = None,
        layer_type: str | None = None,
        tensor: str | None = None,
        operation: str | None = None,
        detail: str | None = None,
        **more: Any,
    ) -> None:
        """A real NaN or infinity, on any rank. `detail` is a sentence for the finding's message."""
        place = {"layer": layer, "layer_type": layer_type, "tensor": tensor, "operation": operation}
        step.note(names.NON_FINITE, origin=origin, detail=detail, **place, **more)
