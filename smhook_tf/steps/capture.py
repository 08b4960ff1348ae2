"""Turning what is seen of one step into its stored values."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import c_float
from dataclasses import dataclass
from typing import Any

import numpy as np

from smhook.adapter import Entry, Kind, Mode, Signals, Spec, naming
from smhook.probes import Probes
from smhook_tf import optimizers
from smhook_tf.framework import tf
from smhook_tf.steps.first_nan import Evidence
from smhook_tf.steps.names import path_of
from smhook_tf.steps.recording import Recording
from smhook_tf.tensors.backend import dense, norm_of, to_numpy
from smhook_tf.watching.seen import (
    IN_RECURRENCE,
    NUMBERS,
    Role,
    SeenTensor,
    merge_replicas,
    with_role,
)

PARAMETERS = frozenset({Kind.WEIGHT, Kind.BIAS, Kind.BUFFER})
_LARGEST_METRIC = 1024
_FLOAT32 = Spec("float32", ())


@dataclass(slots=True)
class _Update:
    """An optimizer as it was just before it was applied."""

    scale: float | None
    batches: int
    variables: Sequence[Any]
    before: list[Any]
    accumulated: dict[int, Any]


class StepCapture:
    """Call `model` and `before_update` while variables are intact, then `add`, `after_update`."""

    def __init__(self, recording: Recording, mode: Mode) -> None:
        self._recording = recording
        self.step = recording.recorder.begin_step(mode)
        self.inferred_mode = mode
        self.models: list[Any] = []
        self.updates: dict[Any, _Update] = {}
        #: Whether anything of a forward or backward pass has been added.
        self.has_passes = False
        self.loss: float | None = None
        self._counts: Counter[object] = Counter()
        self._taken: set[Entry] = set()
        self._backward_passes = 0
        #: By optimizer, or by the gradients that it is of.
        self._norms: dict[Any, float] = {}
        self._evidence = Evidence()

    @property
    def wants_weights(self) -> bool:
        return self._recording.writes and not PARAMETERS.isdisjoint(self.step.plan.kinds)

    def weights(self, variables: Iterable[Any]) -> None:
        if self.wants_weights:
            names = self._recording.names
            named = {names.variable(variable): variable for variable in variables}
            fresh = {entry: value for entry, value in named.items() if entry not in self._taken}
            self._taken.update(fresh)
            self.step.capture(fresh, fresh.values())

    def model(self, model: Any) -> None:
        """Take the weights of a model that this step uses."""
        if model not in self.models:
            self.models.append(model)
            names = self._recording.names
            if self.wants_weights or Kind.UPDATE in self.step.plan.kinds or not names.has(model):
                names.survey(model)
                self.weights([*model.weights, *self._recording.extra_variables])

    def before_update(self, optimizer: Any, variables: Sequence[Any], is_compiled: bool) -> None:
        if optimizer in self.updates:
            return
        recording, plan = self._recording, self.step.plan
        wrapped = recording.wrapped_optimizers
        others = [each for each in self.updates if each not in wrapped]
        index = wrapped.index(optimizer) if optimizer in wrapped else len(wrapped) + len(others)
        batches = optimizers.batches_per_update(optimizer)
        update = _Update(None, batches, variables, [], {})
        self.updates[optimizer] = update
        if not recording.writes or not (plan.kinds or recording.traces_incidents):
            return
        update.scale = optimizers.loss_scale(optimizer)
        self.weights(variables)
        if Kind.SIGNAL in plan.kinds:
            rate = recording.learning_rates.read(optimizer, is_compiled)
            recording.signals.learning_rate(self.step, self._rounded(rate), index)
        if Kind.UPDATE in plan.kinds:
            update.before = [recording.backend.freeze(variable) for variable in variables]
        if plan.health and (plan.health_due or recording.health.new_fit):
            recording.health.introduce(optimizer, variables)
        if plan.health_due and update.before and len(self.updates) == 1:
            recording.health.overwrites(self.step, variables, update.before)
        if batches > 1 and (plan.health or Kind.GRADIENT in plan.kinds):
            update.accumulated = optimizers.accumulated(optimizer, variables)
        if Kind.OPTIMIZER in plan.kinds:
            self._optimizer_variables(optimizer)

    def batch(
        self, model: Any, inputs: Sequence[Any], labels: Sequence[Any], of: int | None
    ) -> None:
        """What `fit` gave the model, out of `of` batches."""
        names, step = self._recording.names, self.step
        names.place(model, model)
        entries = [names.tensor(model, Role.INPUT, index) for index in range(len(inputs))]
        entries += names.labels(len(labels))
        step.capture(entries, [*inputs, *labels])
        self._evidence.batch += zip(entries, [*inputs, *labels], strict=True)
        if Probes.due(step):
            self._recording.health.batch(step, inputs, of)

    def add(self, seen_tensors: Sequence[SeenTensor], roots_are_models: bool) -> None:
        """Store what a pass showed. In `fit`, the batch is taken apart from this."""
        if not seen_tensors:
            return
        self.has_passes = True
        seen_tensors = merge_replicas(seen_tensors)
        self._backward_passes += len(with_role(seen_tensors, Role.LOSS))
        if Kind.LOSS in self.step.plan.kinds or self._recording.traces_incidents:
            self._add_losses(seen_tensors, in_loop=roots_are_models)
        for each in with_role(seen_tensors, Role.GIVEN):
            each.owner(each.value)
        for each in with_role(seen_tensors, Role.GRADIENT_NORM):
            if each.value is not None:
                scale = getattr(self.updates.get(each.owner), "scale", None)
                self._norms[each.owner] = optimizers.number(each.value) / (scale or 1)
        if all(each.role in NUMBERS for each in seen_tensors):
            return
        entries = self._recording.names.entries_of(seen_tensors, self._counts, roots_are_models)
        named = list(zip(entries, seen_tensors, strict=True))
        tensors = {
            entry: each.value
            for entry, each in named
            if entry and each.value is not None and entry.info.kind is not Kind.GRADIENT
            if roots_are_models or entry.info.kind is not Kind.BATCH
        }
        tensors |= self._gradients(named)
        self.step.capture(tensors, tensors.values())
        self._report_hidden(named, tensors)
        self._evidence.add(named, tensors)
        if Probes.due(self.step):
            self._recording.health.look_at(self.step, named, roots_are_models)

    def add_loss(self, loss: float) -> None:
        self.loss = loss + (self.loss or 0.0)

    def after_update(self, optimizer: Any) -> None:
        recording, step, update = self._recording, self.step, self.updates[optimizer]
        if update.scale is not None:
            scale = optimizers.loss_scale(optimizer) or 0.0
            skipped = scale < update.scale or scale == 0
            self._evidence.update_skipped |= skipped
            recording.signals.scaling(step, update.scale, skipped)
        if update.before:
            entries = [recording.names.derived(each, Kind.UPDATE) for each in update.variables]
            pairs = zip(update.variables, update.before, strict=True)
            step.capture(entries, [recording.backend.freeze(now) - before for now, before in pairs])
            update.before = []

    def metrics(self, logs: Mapping[str, Any]) -> None:
        """What Keras reports after the batch: for its own metrics, the epoch's running value."""
        if Kind.METRIC not in self.step.plan.kinds:
            return
        recorder, backend = self._recording.recorder, self._recording.backend
        for name, value in logs.items():
            if isinstance(value, Mapping):
                self.metrics(value)
            elif name != "loss":
                entry = recorder.catalog.entries.get(name)
                is_taken = name in Signals.NAMES or (entry and entry.info.kind is not Kind.METRIC)
                entry = recorder.declare(f"metric/{name}" if is_taken else name, Kind.METRIC)
                if isinstance(value, tf.Tensor) and _is_a_float32(value):  # as nearly all are
                    self.step.scalar(entry, float(to_numpy(value)), _FLOAT32)
                elif backend.owns(value) and math.prod(value.shape) > _LARGEST_METRIC:
                    advice = "; use hook.save_tensor" * recorder.script_has_hook
                    recorder.skipped(entry, f"it is too large for a metric{advice}")
                else:
                    self.step.capture([entry], [value])

    def store_loss(self) -> None:
        if self.loss is not None:
            self._recording.signals.loss(self.step, self._rounded(self.loss))

    def finish(self, add_batch: Callable[[], None] | None = None) -> None:
        """Store what describes the step as a whole. `add_batch` is called if it made a NaN."""
        recording, step = self._recording, self.step
        self.store_loss()
        if self._norms:
            self._evidence.gradient_norm = math.hypot(*self._norms.values())
            recording.signals.gradient_norm(step, self._evidence.gradient_norm)
        if step.plan.health or recording.traces_incidents:
            variables = next((each.variables for each in self.updates.values()), ())
            loss = step.recorded_loss if self.loss is None else self.loss
            self._evidence.add_batch = add_batch
            recording.first_nan.check(step, loss, variables, self._evidence)
        if self.updates and (recording.health.newcomers or recording.health.new_fit):
            recording.health.show_newcomers(step, self.loss)
        if Probes.due(step) and self.updates:
            given = [variable for each in self.updates.values() for variable in each.variables]
            recording.health.parameters(step, self.models, given, self._evidence.gradients)
            if min(len(self.updates), self._backward_passes) > 1:
                recording.health.rivals(step)
        self._evidence = Evidence()

    def _add_losses(self, seen_tensors: Sequence[SeenTensor], in_loop: bool) -> None:
        """From the best witness that there is."""
        witnesses: dict[Role, Callable[..., Any]] = {Role.LOSS: np.sum, Role.TRACKED_LOSS: np.mean}
        if in_loop and self.step.mode is not Mode.TRAIN:
            witnesses[Role.COMPUTED_LOSS] = np.mean
        for role, reduce in witnesses.items():
            values = [x.value for x in with_role(seen_tensors, role) if x.value is not None]
            for value in values:
                self.add_loss(float(reduce(to_numpy(dense(value)).astype(np.float64))))
            if values:
                return

    def _gradients(self, named: Sequence[tuple[Entry | None, SeenTensor]]) -> dict[Entry, Any]:
        """As the optimizer got them, but unscaled, and with what it had accumulated."""
        gradients: dict[Entry, Any] = {}
        reduced: dict[Entry, Any] = {}
        for entry, each in named:
            if entry is None or entry.info.kind is not Kind.GRADIENT or each.value is None:
                continue
            if each.role is Role.REDUCED_GRADIENT:
                reduced[entry] = each.value
                continue
            value, update = each.value, self.updates.get(each.context)
            if update is not None and update.scale is not None:
                value = dense(value) / update.scale
            if update is not None and update.batches > 1:
                value = (dense(value) + update.accumulated.get(id(each.owner), 0)) / update.batches
            gradients[entry] = (
                dense(gradients[entry]) + dense(value) if entry in gradients else value
            )
        recorder, local = self._recording.recorder, None
        if recorder.worker.source == "tf.distribute" and recorder.worker.world_size > 1:
            local = next((entry for entry in gradients if entry not in reduced), None)
            if local is not None and self.step.plan.request(local):
                message = "Gradients are this worker's own: their sum over workers is not visible."
                recorder.notice("local gradients", message, unseen=[Kind.GRADIENT])
        gradients |= reduced
        has_norm = any(each.role is Role.GRADIENT_NORM for _, each in named)
        if gradients and self.step.plan.health and not has_norm and local is None:
            self._norms[tuple(gradients)] = optimizers.number(norm_of([*gradients.values()]))
        return gradients

    def _report_hidden(
        self, named: Sequence[tuple[Entry | None, SeenTensor]], stored: Mapping[Entry, Any]
    ) -> None:
        plan, recorder = self.step.plan, self._recording.recorder
        for entry, each in named:
            is_lost = entry and each.hidden and plan.request(entry) and entry not in stored
            # Under `health` alone, the cell of every LSTM would cost the user a warning.
            if entry and is_lost and (plan.is_selected(entry) or each.hidden != IN_RECURRENCE):
                recorder.skipped(entry, str(each.hidden))

    def _optimizer_variables(self, optimizer: Any) -> None:
        taken = {entry.name for entry in self._taken}
        for variable in optimizer.variables:
            name = naming.claim(path_of(variable), taken)
            entry = self._recording.recorder.declare(name, Kind.OPTIMIZER)
            self._taken.add(entry)
            self.step.capture([entry], [variable])

    def _rounded(self, value: float) -> float:
        return c_float(value).value if self._recording.dtype == "float32" else value


def _is_a_float32(tensor: Any) -> bool:
    return tensor.dtype is tf.float32 and tensor.shape.rank == 0
