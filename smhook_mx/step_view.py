"""Capturing the inputs and outputs of blocks into one step."""

import functools
from collections import Counter

from mxnet.ndarray import NDArray

from smhook.adapter import Entry, Kind, OpenStep, Recorder
from smhook.probes import ACTIVATIONS, Probes
from smhook_mx.arrays import wait_on_host
from smhook_mx.health import Health
from smhook_mx.models import Layer, Models
from smhook_mx.passes import Receiver

_OF_PASSES = frozenset(
    {Kind.BATCH, Kind.INPUT, Kind.OUTPUT, Kind.PREDICTION, Kind.LABEL, Kind.PROBE}
)


class StepView:
    def __init__(self, recorder: Recorder, models: Models, health: Health) -> None:
        self._models = models
        self._health = health
        self._counts: Counter[tuple[Layer, bool]] = Counter()
        self._guarded_store = recorder.guard("capturing a block's tensor", self._store)
        self.receiver = recorder.guard("naming a block's tensor", self._receiver)

    def begin(self, step: OpenStep) -> None:
        self._step = step
        self._counts.clear()

    def is_needed_for(self, outermost: Layer) -> bool:
        plan = self._step.plan
        if not plan.kinds.isdisjoint(_OF_PASSES):
            return True
        if outermost.is_loss:
            return Kind.LOSS in plan.kinds
        return "losses" in plan.collections and any(
            layer.is_loss and layer.is_within(outermost) for layer in self._models.layers.values()
        )

    def _receiver(self, layer: Layer, is_output: bool, position: int) -> Receiver | None:
        index = self._counts[layer, is_output]
        self._counts[layer, is_output] += 1
        entry = self._models.tensor(layer, is_output, index, position)
        is_probed = is_output and layer.activation in ACTIVATIONS and Probes.due(self._step)
        if not (is_probed or self._step.plan.request(entry)):
            return None
        return functools.partial(self._receive, entry, layer if is_probed else None)

    def _receive(self, entry: Entry, probed: Layer | None, array: NDArray) -> None:
        wait_on_host([array])
        self._guarded_store(entry, probed, array)

    def _store(self, entry: Entry, probed: Layer | None, array: NDArray) -> None:
        self._step.capture([entry], [array])
        if probed is not None:
            self._health.saw_activation(probed, entry.name, array)
