"""The numbers of a step: its loss, gradient norm, learning rates and loss scale."""

from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from smhook.adapter import Kind, Mode, OpenStep, Recorder, Signals, names
from smhook_torch.models.model import Model, Variable
from smhook_torch.tensors import devices, shards
from smhook_torch.tensors.devices import Number
from smhook_torch.tensors.norms import norm_of_norms, norms

_RECORD_IT = "Call hook.record_loss(loss) to store it."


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
        self._is_stored = True
        self._sees_backward = False
        self._scale: Number | None = None
        #: Parameters whose gradients another rank counts.
        self._replicas: Collection[int] = ()
        self.reset()

    def reset(self) -> None:
        #: The open step's loss so far.
        self.loss: Number | None = None
        #: Of the gradients that this process holds, unscaled and before clipping, as of the
        #: latest backward pass. Measured on every rank, but only if `health` is selected.
        self.gradient_norm: Number | None = None
        #: The parts of that norm, still scaled, by the id of their parameter.
        self.parameter_norms: dict[int, Number] | None = None
        #: The scaler that scaled the open step's loss, and the scale that it used.
        self.scaler: torch.amp.GradScaler | None = None
        self.loss_scale: Number | None = None
        self._losses: Losses = {}
        #: The losses from before the last update, while it is unsure where the later belong.
        self._settled: Losses | None = None
        #: The norm of what the step's optimizers have got so far.
        self._norm: Number | None = None

    def scaled_by(self, scale: Number | None, scaler: torch.amp.GradScaler | None = None) -> None:
        self.loss_scale, self.scaler = scale, scaler or self.scaler

    # The loss

    def needs_a_loss(self, is_training: bool) -> bool:
        """Whether it is wanted, and no backward pass can be counted on to show it."""
        step = self._recorder.step
        if step is None or (self._sees_backward and is_training):
            return False
        return step.plan.health or Kind.LOSS in step.plan.kinds

    def set_loss(self, source: LossOrigin, number: Number | None) -> None:
        self._losses.pop(source, None)
        if number is not None:
            self._losses[source] = number
        self._total_up()

    def add_loss(self, source: LossOrigin, value: Any) -> None:
        number, earlier = as_number(value), self._losses.get(source)
        self._losses[source] = number if earlier is None else add(earlier, number)
        self._sees_backward |= source is LossOrigin.BACKWARD
        is_single = isinstance(value, Tensor) and value.dtype is not torch.float64
        self._loss_dtype = "float32" if is_single else "float64"
        self._total_up()

    def _total_up(self) -> None:
        losses = _merged(self._settled, self._losses) if self._settled else self._losses
        self.loss = losses[max(losses)] if losses else None
        self._is_stored = False

    def store_loss(self, step: OpenStep) -> None:
        if not self._is_stored and self.loss is not None and Kind.LOSS in step.plan.kinds:
            self.stored.store(step, names.LOSS, self.loss, Kind.LOSS, self._loss_dtype)
            self._is_stored = True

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
        elif step.mode is Mode.EVAL and self._sees_backward:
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
        taken = self._losses, self.parameter_norms, self.gradient_norm, self.scaler, self.loss_scale
        self._losses, self.parameter_norms = {}, None
        self._total_up()
        return taken

    def restore(self, taken: tuple[Any, ...]) -> None:
        self._losses, self.parameter_norms, self.gradient_norm, self.scaler, self.loss_scale = taken
        self._total_up()

    # The gradient norm

    def measure_gradients(self, variables: Sequence[Variable], scale: Number | None) -> None:
        if any(model.hides_gradients for model in self._models):
            variables = [each for each in variables if not each.layer.model.hides_gradients]
        found = {id(x.tensor): grad for x in variables if (grad := x.tensor.grad) is not None}
        if any(model.is_sharded for model in self._models):
            # A gradient that is still a partial sum belongs to an unfinished accumulation.
            found = {key: x for key, x in found.items() if not shards.is_partial(x)}
            self._replicas = {key for key, x in found.items() if not shards.is_first_replica(x)}
        self.parameter_norms = dict(zip(found, norms(list(found.values())), strict=True))
        self._scale = scale
        self.gradient_norm = self._norm_of(found) if found else None

    def count_gradients(self, step: OpenStep, identities: Collection[int] | None) -> None:
        """Add to the step's norm the gradients of these parameters, or of all."""
        latest, whole = self.parameter_norms, self.gradient_norm
        if not latest or whole is None or Kind.SIGNAL not in step.plan.kinds:
            return
        keys = [
            key
            for key in latest
            if (identities is None or key in identities) and key not in self._replicas
        ]
        self.add_gradient_norm(step, whole if len(keys) == len(latest) else self._norm_of(keys))

    def add_gradient_norm(self, step: OpenStep, part: Number) -> None:
        self._norm = part if self._norm is None else norm_of_norms([self._norm, part])
        self.stored.gradient_norm(step, self._norm, any(x.is_sharded for x in self._models))

    def _norm_of(self, keys: Iterable[int]) -> Number:
        latest = self.parameter_norms or {}
        norm = norm_of_norms([latest[key] for key in keys])
        return norm if self._scale is None else norm / self._scale

    # The optimizer's and the scaler's

    def store_learning_rates(self, step: OpenStep, groups: Sequence[Any], optimizer: int) -> None:
        for index, group in enumerate(groups):
            if (rate := group.get("lr")) is not None:
                self.stored.learning_rate(step, as_number(rate), optimizer, index)

    def store_scaling(self, step: OpenStep, was_skipped: bool) -> None:
        if self.loss_scale is not None:
            self.stored.scaling(step, self.loss_scale, was_skipped)


def add(first: Number, second: Number) -> Number:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first + second.to(first.device)
    return first + second


def _merged(first: Losses, second: Losses) -> Losses:
    both = {source: add(first[source], second[source]) for source in first.keys() & second.keys()}
    return first | second | both
