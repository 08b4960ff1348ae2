"""Weights, buffers, gradients, updates and optimizer state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from smhook.adapter import Entry, Kind, OpenStep, Plan, Recorder, naming
from smhook_torch.models.model import Model, Variable
from smhook_torch.tensors import shards
from smhook_torch.tensors.changes import Changes, has_room_for

_VALUES = frozenset({Kind.WEIGHT, Kind.BIAS, Kind.BUFFER})
_KINDS = _VALUES | {Kind.GRADIENT, Kind.UPDATE, Kind.OPTIMIZER}


class Variables:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.models: list[Model] = []
        #: The parameters that can be stored, and every parameter's id.
        self.parameters: list[Variable] = []
        self.identities: frozenset[int] = frozenset()
        #: Whether the step's weights lack some: a lazy layer's, or a model's that joined since.
        self.are_incomplete = False
        #: Whether any model's parameters are spread over ranks.
        self.are_sharded = False
        self._buffers: list[Variable] = []
        #: Entries that hold for as long as the models have these versions.
        self._versions: list[int] = []
        self._values: list[tuple[Entry, Tensor]] | None = None
        self._gradients: dict[Variable, Entry] = {}
        self._updates: dict[Variable, Entry] = {}
        self._taken_for: Plan | None = None
        self._changes = Changes(recorder)
        self._changing: dict[Entry, Variable] = {}
        #: Those that have been updated, so that their optimizer's state exists; and those about to.
        self._updated: set[Variable] = set()
        self._new: list[Variable] = []

    def add(self, model: Model) -> None:
        self.models.append(model)
        self.refresh()
        self.are_incomplete = True

    def refresh(self, thoroughly: bool = False) -> None:
        """Only a thorough look shows that a layer has been compiled."""
        models = self.models
        for model in models:
            if model.has_changed or (thoroughly and model.has_been_compiled):
                model.refresh()
        if (versions := [model.version for model in models]) == self._versions:
            return
        self._versions, self._values, self._gradients, self._updates = versions, None, {}, {}
        self.identities = frozenset(id(x.tensor) for model in models for x in model.parameters)
        storable = [model for model in models if not model.is_flattened]
        self.parameters = [x for model in storable for x in model.parameters]
        self.are_sharded = any(model.is_sharded or model.is_flattened for model in models)
        self._buffers = [x for model in models for x in model.buffers]

    def step_began(self) -> None:
        self._taken_for, self.are_incomplete = None, False
        if self._changing:
            self._forget_copies()

    def take_weights(self, step: OpenStep) -> None:
        """Once a step, and again if the step turns out to have another mode's plan."""
        plan = step.plan
        if self._taken_for is plan and not self.are_incomplete:
            return
        is_repeat, self._taken_for = self._taken_for is not None, plan
        self.are_incomplete = False
        if not plan.health_due and _KINDS.isdisjoint(plan.kinds) and Kind.OUTPUT not in plan.kinds:
            return
        self.refresh(thoroughly=plan.health_due or Kind.OUTPUT in plan.kinds)
        if _VALUES.isdisjoint(plan.kinds):
            return
        pairs = self._values
        if pairs is None:
            pairs = [
                (self._entry(x, naming.kind_of_parameter(x.key)), x.tensor) for x in self.parameters
            ]
        if Kind.BUFFER in plan.kinds:
            pairs = pairs + [(self._entry(x, Kind.BUFFER), x.tensor) for x in self._buffers]
        if self._values is None or Kind.BUFFER in plan.kinds:
            ready = [pair for pair in pairs if not is_lazy(pair[1])]
            self.are_incomplete = len(ready) < len(pairs)
            self._values = None if self.are_incomplete else pairs[: len(self.parameters)]
            pairs = ready
        _capture(step, [pair for pair in pairs if not step.has(pair[0])] if is_repeat else pairs)

    def take_late_weights(self, step: OpenStep) -> None:
        if self.are_incomplete:
            self.take_weights(step)

    def take_gradients(
        self, step: OpenStep, variables: Iterable[Variable], scale: Tensor | None = None
    ) -> None:
        pairs = []
        for variable in variables:
            gradient = variable.tensor.grad
            if gradient is None and not _can_learn(variable.tensor):
                continue
            entry = self._gradients.get(variable)
            if entry is None:
                entry = self._gradients[variable] = self._entry(variable, Kind.GRADIENT)
            if gradient is None:
                if step.plan.is_selected(entry):
                    self._recorder.skipped(entry, f"step {step.global_step} gave it no value")
            elif scale is None:
                pairs.append((entry, gradient))
            elif step.plan.request(entry):
                # One at a time, so that there is never a second copy of them all.
                _capture(step, [(entry, shards.local(gradient) / scale.to(gradient.device))])
        _capture(step, pairs)

    def remember(self, step: OpenStep, variables: Iterable[Variable]) -> None:
        """Copy the parameters whose update is wanted."""
        self._forget_copies()
        wanted: dict[Entry, Variable] = {}
        for variable in variables:
            if _can_learn(variable.tensor):
                entry = self._updates.get(variable)
                if entry is None:
                    entry = self._updates[variable] = self._entry(variable, Kind.UPDATE)
                if step.plan.request(entry):
                    wanted[entry] = variable
        tensors = [each.tensor for each in wanted.values()]
        new = [x for x in wanted.values() if x not in self._updated and x.tensor.grad is not None]
        self._new = new
        if has_room_for(tensors, [each.tensor for each in new]):
            self._changes.remember(tensors)
            self._changing = wanted
        else:
            self._recorder.notice(
                "no room for updates",
                "Some steps' updates are not stored: the device had too little room for a copy of "
                "the weights.",
                unseen=[Kind.UPDATE],
            )

    def take_updates(self, step: OpenStep) -> None:
        self._updated.update(self._new)
        if changing := self._changing:
            step.capture(changing, self._changes.since([x.tensor for x in changing.values()]))
            self._forget_copies()

    def _forget_copies(self) -> None:
        self._changes.forget()
        self._changing = {}

    def take_state(
        self, step: OpenStep, variables: Iterable[Variable], state: Mapping[Tensor, Any]
    ) -> None:
        pairs = [
            (self._entry(variable, Kind.OPTIMIZER, f"/{key}", value), value)
            for variable in variables
            if isinstance(own := state.get(variable.tensor), Mapping)
            for key, value in own.items()
            if isinstance(value, Tensor)
        ]
        _capture(step, pairs)

    def _entry(
        self, variable: Variable, kind: Kind, suffix: str = "", like: Tensor | None = None
    ) -> Entry:
        key = (kind, variable.key, suffix)
        entry = variable.layer.entries.get(key)
        if entry is None:
            entry = variable.layer.place.derive(self._recorder, variable.name, kind, suffix)
            variable.layer.entries[key] = entry
        if variable.layer.model.is_sharded and entry.info.shard is None:
            shard = shards.shard_of(variable.tensor if like is None else like)
            if shard is not None:
                self._recorder.catalog.amend(entry, shard=shard)
        return entry


def _can_learn(tensor: Tensor) -> bool:
    return tensor.requires_grad and not is_lazy(tensor)


def _capture(step: OpenStep, pairs: Sequence[tuple[Entry, Tensor]]) -> None:
    if pairs:
        entries, tensors = zip(*pairs, strict=True)
        step.capture(entries, tensors)
