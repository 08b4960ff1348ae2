"""What tensors are called, of which kind they are, and their layer's place in execution order."""

import itertools
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from smhook.capture.catalog import Entry
from smhook.capture.recorder import Recorder
from smhook.values.info import Kind

_DERIVED = (Kind.GRADIENT, Kind.UPDATE, Kind.OPTIMIZER)


def unique(name: str, taken: Container[str]) -> str:
    """The name itself, or else with `_2`, `_3` and so on."""
    candidates = (name if number == 1 else f"{name}_{number}" for number in itertools.count(1))
    return next(each for each in candidates if each not in taken)


def claim(name: str, taken: set[str]) -> str:
    """As `unique`, and the name is then taken too."""
    taken.add(name := unique(name, taken))
    return name


def kind_of_parameter(own_name: str) -> Kind:
    """A normalisation's shift is a bias, whatever its framework calls it."""
    is_bias = "bias" in own_name.lower() or own_name.rpartition("_")[2] == "beta"
    return Kind.BIAS if is_bias else Kind.WEIGHT


def kind_of_tensor(is_output: bool, of_model: bool) -> Kind:
    if of_model:
        return Kind.PREDICTION if is_output else Kind.BATCH
    return Kind.OUTPUT if is_output else Kind.INPUT


def name_of_tensor(stem: str, is_output: bool, index: int) -> str:
    """smdebug's. `index` counts a layer's tensors, and on through its calls in a step."""
    return f"{stem}_{'output' if is_output else 'input'}_{index}"


@dataclass(eq=False)
class Place:
    """Where a layer is. Its tensors are declared through this, so that they all say the same."""

    #: Its path within the model, and its class's name.
    layer: str | None
    layer_type: str | None
    model: str | None
    order: int | None = None
    _entries: dict[str, Entry] = field(default_factory=dict)

    @property
    def details(self) -> dict[str, Any]:
        return {
            "layer": self.layer,
            "layer_type": self.layer_type,
            "model": self.model,
            "order": self.order,
        }

    def declare(self, recorder: Recorder, name: str, kind: Kind, **more: Any) -> Entry:
        if name not in self._entries:
            self._entries[name] = recorder.declare(name, kind, **self.details | more)
        return self._entries[name]

    def derive(
        self, recorder: Recorder, source: str, kind: Kind, suffix: str = "", **more: Any
    ) -> Entry:
        """A parameter's gradient, update or optimizer state; for another kind, the parameter."""
        if kind not in _DERIVED:
            return self.declare(recorder, source, kind, **more)
        return self.declare(recorder, f"{kind}/{source}{suffix}", kind, source=source, **more)

    def put_in_order(self, recorder: Recorder, order: int) -> None:
        """Call it as the layer first returns. A tensor with an order of its own keeps that."""
        earlier, self.order = self.order, order
        for entry in self._entries.values():
            if entry.info.order == earlier:
                recorder.catalog.amend(entry, order=order)
