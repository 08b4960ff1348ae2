"""The numbers of a step: its loss, gradient norm, learning rates and loss scale."""

import functools
import operator
from collections import deque
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from smhook.adapter import Floats, Kind, Mode, OpenStep, Recorder, Signals, Spec, names
from smhook_torch.models.model import Model, Variable
from smhook_torch.steps.gradient_norms import GradientNorms, Measured
from smhook_torch.tensors import devices, shards
from smhook_torch.tensors.devices import Number
from smhook_torch.tensors.norms import norm_of_norms

_RECORD_IT = "Call hook.record_loss(loss) to store it."
_is_sharded = operator.attrgetter("is_sharded")


class LossOrigin(IntEnum):
    """Where a loss came from. A higher one is believed first."""

    TERMS = 1  # made of the results of loss functions, as in training
    RETURNED = 2  # the `loss` in a model's output
    BACKWARD = 3
    TRAINER = 4  # what a trainer has for a batch of evaluation
    RECORDED = 5


#: The sum so far from each source.
Losses = dict[LossOrigin, Number]


def as_number(value: Any) -> Number:
    if not isinstance(value, Tensor):
        return float(value)
    tensor = value if type(value) is Tensor else shards.local(value)
    if devices.is_on_host(tensor):
        return float(tensor.item())
    return tensor.detach().reshape(()).to(devices.single_or_double(tensor), copy=True)


class StepSignals:
    def __init__(self, recorder: Recorder, models: Sequence[Model]) -> None:
        self._recorder, self._models = recorder, models
        self.stored = Signals(recorder)
        self._loss_dtype = "float32"
        self.sees_backward = False
        self.meter = GradientNorms(models)
        #: It is given an update's unscaled norms once they are on the host: perhaps steps later,
        #: and on another thread, but before their step is committed.
        self.on_norms: Callable[[OpenStep, Sequence[Variable], Floats], None] = lambda *_: None
        #: The targets that loss functions were given since the last backward pass.
        self.targets: deque[Tensor] = deque(maxlen=16)
        #: What `store_usual` last worked out, and for which plan, parameters and groups.
        self._usual: tuple[object, dict[str, Spec] | None] = None, None
        self.reset()

    def reset(self) -> None:
        self.targets.clear()
        self.meter.passes = 0
        #: The open step's loss so far.
        self.loss: Number | None = None
        self.has_stored_loss = False
        #: As of the latest backward pass, if it was measured: on every rank, under `health`.
        self.norms: Measured | None = None
        #: The scaler that scaled the open step's loss, and the scale that it used.
        self.scaler: torch.amp.GradScaler | None = None
        self.loss_scale: Number | None = None
        self._losses: Losses = {}
        #: The losses from before the last update, while it is unsure where the later belong.
        self._settled: Losses | None = None
        #: The norms of what the step's optimizers have got so far.
        self._parts: list[float] = []

    def scaled_by(self, scale: Number | None, scaler: torch.amp.GradScaler | None = None) -> None:
        self.loss_scale, self.scaler = scale, scaler or self.scaler

    # The loss

    def needs_a_loss(self, is_training: bool) -> bool:
        """Whether it is wanted, and no backward pass can be counted on to show it."""
        step = self._recorder.step
        if step is None or (self.sees_backward and is_training):
            return False
        return step.plan.health or Kind.LOSS in step.plan.kinds

    @property
    def backpropagated(self) -> Number | None:
        """The loss, but not one that the script has recorded and an accelerator still holds."""
        is_held = isinstance(self.loss, Tensor)
        return self._losses.get(LossOrigin.BACKWARD, self.loss) if is_held else self.loss

    def set_loss(self, source: LossOrigin, number: Number | None) -> None:
        before, was_stored = self.loss, self.has_stored_loss
        self._losses.pop(source, None)
        if number is not None:
            self._losses[source] = number
        self._total_up()
        self.has_stored_loss = was_stored and self.loss is before

    def add_loss(self, source: LossOrigin, value: Any, dtype: torch.dtype | None = None) -> None:
        number, earlier = as_number(value), self._losses.get(source)
        self._losses[source] = number if earlier is None else add(earlier, number)
        self.sees_backward |= source is LossOrigin.BACKWARD
        dtype = value.dtype if isinstance(value, Tensor) else dtype
        self._loss_dtype = "float64" if dtype in (None, torch.float64) else "float32"
        self._total_up()

    def add_backpropagated(self, number: float, dtype: torch.dtype) -> None:
        if self._losses or self._settled or dtype is torch.float64:
            self.add_loss(LossOrigin.BACKWARD, number, dtype)
        else:
            self._losses[LossOrigin.BACKWARD] = self.loss = number
            self._loss_dtype, self.has_stored_loss, self.sees_backward = "float32", False, True

    def _total_up(self) -> None:
        losses = _merged(self._settled, self._losses) if self._settled else self._losses
        self.loss = losses[max(losses)] if losses else None
        self.has_stored_loss = False

    def store_loss(self, step: OpenStep) -> None:
        if not self.has_stored_loss and self.loss is not None and Kind.LOSS in step.plan.kinds:
            self.stored.store(step, names.LOSS, self.loss, Kind.LOSS, self._loss_dtype)
            self.has_stored_loss = True

    def explain_missing_loss(self, step: OpenStep, was_updated: bool) -> None:
        if self.loss is not None or Kind.LOSS not in step.plan.kinds:
            return
        if was_updated:
            self._recorder.notice(
                "no loss",
                f"Step {step.global_step} has no `loss`, because none was seen to be "
                "backpropagated.",
                unseen=[Kind.LOSS],
                with_hook=_RECORD_IT,
            )
        elif step.mode is Mode.EVAL and self.sees_backward:
            self._recorder.notice(
                "no evaluation loss",
                f"Evaluation step {step.global_step} has no `loss`: it was not seen to compute "
                "the loss that training uses.",
                quiet=True,
                with_hook=_RECORD_IT,
            )

    def set_aside(self) -> None:
        """What follows may belong to the next step."""
        self._settled, self._losses = _merged(self._settled or {}, self._losses), {}

    def take_unsettled(self) -> tuple[Any, ...]:
        """Remove what came after `set_aside`, for `restore` to put in the next step."""
        taken = self._losses, self.norms, self.scaler, self.loss_scale
        self._losses, self.norms = {}, None
        self._total_up()
        return taken

    def restore(self, taken: tuple[Any, ...]) -> None:
        self._losses, self.norms, self.scaler, self.loss_scale = taken
        self._total_up()

    # The gradient norm

    def measure_gradients(self, variables: Sequence[Variable], scale: Number | None) -> None:
        self.norms = self.meter.measure(variables, scale)

    def count_gradients(self, step: OpenStep, identities: frozenset[int] | None) -> None:
        """Add to the step's norm the gradients of these parameters, or of all."""
        if (measured := self.norms) is None:
            return
        parts, counted = self._parts, measured.identities
        if identities is not None and identities != counted:
            counted &= identities

        def count(norms: Floats) -> None:
            self.on_norms(step, measured.variables, norms)
            total = measured.total
            if counted is not measured.identities or measured.replicas:
                ids = [id(each.tensor) for each in measured.variables]
                norms = norms[[x in counted and x not in measured.replicas for x in ids]]
                total = None
            self._add_norm(step, parts, norm_of_norms(norms) if total is None else total)

        measured.then(step, count)

    def add_gradient_norm(self, step: OpenStep, part: Number) -> None:
        add_part = functools.partial(self._add_norm, step, self._parts)
        step.on_host([part], add_part) if isinstance(part, Tensor) else add_part(part)

    def _add_norm(self, step: OpenStep, parts: list[float], part: Any) -> None:
        parts.append(float(part))
        if Kind.SIGNAL in step.plan.kinds:
            total = norm_of_norms(parts) if parts[1:] else parts[0]
            self.stored.gradient_norm(step, total, any(map(_is_sharded, self._models)))

    # The optimizer's and the scaler's

    def store_usual(self, step: OpenStep, owned: frozenset[int], groups: Sequence[Any]) -> bool:
        """Store all numbers of a step's only update at once. False if they are not as usual."""
        numbers: list[Any] = [self.loss]
        if (measured := self.norms) is None:
            return False
        if (total := measured.total) is not None:
            numbers.append(total)
        for group in groups:
            numbers.append(group.get("lr"))
        key = step.plan, measured.identities, owned, self._loss_dtype, *map(type, numbers)
        if key != self._usual[0]:
            is_usual = measured.identities <= owned and all(type(x) is float for x in numbers)
            self._usual = key, self._specs(step, measured, len(groups)) if is_usual else None
        if (specs := self._usual[1]) is None:
            return False
        if specs:
            step.scalars(specs, numbers)
        self.has_stored_loss = True
        self.meter.update_came()
        if total is None:
            self.count_gradients(step, None)
        else:
            self._parts.append(total)
            self.on_norms(step, measured.variables, measured.at_hand)
        return True

    def _specs(self, step: OpenStep, measured: Measured, groups: int) -> dict[str, Spec] | None:
        norm = [] if measured.total is None else [names.GRADIENT_NORM]
        others = [*norm, *(Signals.name_of_rate(0, group) for group in range(groups))]
        if not step.plan.kinds:
            return {}
        dtypes = {names.LOSS: self._loss_dtype} | dict.fromkeys(others, "float64")
        specs = None if measured.replicas else self.stored.specs_for(step, dtypes)
        return specs if specs and len(specs) == len(dtypes) else None

    def store_learning_rates(self, step: OpenStep, groups: Sequence[Any], optimizer: int) -> None:
        for index, group in enumerate(groups):
            if (rate := group.get("lr")) is not None:
                rate = rate if type(rate) is float else as_number(rate)
                self.stored.learning_rate(step, rate, optimizer, index)

    def store_scaling(self, step: OpenStep, was_skipped: bool | Tensor) -> None:
        if self.loss_scale is not None:
            self.stored.scaling(step, self.loss_scale, was_skipped)


def add(first: Number, second: Number) -> Number:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first + second.to(first.device)
    return first + second


def _merged(first: Losses, second: Losses) -> Losses:
    both = {source: add(first[source], second[source]) for source in first.keys() & second.keys()}
    return first | second | both
