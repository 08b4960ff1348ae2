"""Learns from training how the loss is made, and makes it so of what an evaluation computes."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any, TypeGuard

from torch import Tensor, is_grad_enabled

from smhook.adapter import Mode, OpenStep
from smhook_torch.losses import formula
from smhook_torch.losses.formula import Formula
from smhook_torch.losses.functions import CROSS_ENTROPY, LossFunction
from smhook_torch.models.model import Layer
from smhook_torch.models.taps import is_not_a_real_pass
from smhook_torch.steps.clock import Steps
from smhook_torch.steps.job import Job
from smhook_torch.steps.signals import LossOrigin, add, as_number
from smhook_torch.tensors import shards
from smhook_torch.tensors.devices import Number
from smhook_torch.tensors.nested import keyed_tensors_in

#: A term is what a loss module gives, a number in a model's output, or a loss function's result.
_MODULE, _OUTPUT, _FUNCTION = "module", "output", "function"
#: A batch that lacks the terms of one formula may have the other's: it can be given no labels,
#: and have its loss computed outside the model.
_LEVELS = ((_MODULE, _OUTPUT, _FUNCTION), (_FUNCTION,))
_MOST_CALLS = 1200


class _Batch:
    """The terms of one step."""

    def __init__(self, step: OpenStep | None) -> None:
        self.step = step
        self.means: dict[str, list[Number]] = {}
        #: Each term's level, and whether it was a mean already or else a sum.
        self.kinds: dict[str, tuple[str, str]] = {}
        #: What its backward passes have shown, and how many updates came before the last.
        self.formulas: list[Formula] = []
        self.updates = 0


class Criteria:
    def __init__(self, job: Job, steps: Steps) -> None:
        self._job = job
        self._recorder = job.recorder
        self._steps = steps
        self._signals = job.signals
        self._formulas: list[Formula] = []
        self._batch = _Batch(None)
        #: Whether the last batch of evaluation had any term; None before the first.
        self._had_terms: bool | None = None
        self._latest: weakref.ref[Tensor] | None = None
        self._follow = job.recorder.guard("reading a loss", self._function_returned)

    # Terms

    def hear(self, function: LossFunction, args: Any, kwargs: Any, result: Any) -> None:
        target = args[1] if len(args) > 1 else kwargs.get("target")
        may_be_nan = type(target) is Tensor and target.is_floating_point() and is_grad_enabled()
        if may_be_nan and self._recorder.settings.health and not is_not_a_real_pass():
            self._signals.targets.append(target)
        if not self._steps.progress.is_light:
            self._follow(function, args, kwargs, result)

    def _function_returned(
        self, function: LossFunction, args: Any, kwargs: Any, result: Any
    ) -> None:
        if self._job.is_suspended or is_not_a_real_pass() or not _is_readable(result):
            return
        if (step := self._recorder.step) and step.plan.health_due and step.mode is Mode.EVAL:
            pair = [*args, *(kwargs[x] for x in ("input", "target") if x in kwargs)][:2]
            if len(pair) == 2:
                self._job.observers.tell("evaluated", *pair, CROSS_ENTROPY in function.name)
        if not (self._learns_from(result) or self._needs_a_loss):
            return
        mean = function.mean_of(args, kwargs, result)
        if self._learns_from(result):
            size = 1.0 if mean is result else result.detach().float().sum() / mean
            formula.mark(result, _FUNCTION, function.name, size)
            given = kwargs | dict(zip(("input", "target"), args, strict=False))
            compared = given.get("input"), given.get("target")
            self._job.observers.tell("loss_computed", function.original.__name__, *compared, result)
        # `__torch_function__` makes a second call, inside the first.
        latest, self._latest = self._latest() if self._latest else None, weakref.ref(result)
        if latest is None or latest.data_ptr() != result.data_ptr():
            reduction = "mean" if mean is result else "none" if result.dim() else "sum"
            self._collect(_FUNCTION, function.name, mean, reduction)

    def model_returned(self, layer: Layer, output: Any) -> None:
        if not (self.is_learning or self._needs_a_loss):
            return
        if not isinstance(output, Tensor) and self._needs_a_loss:
            is_mapping = isinstance(output, Mapping)
            loss = output.get("loss") if is_mapping else getattr(output, "loss", None)
            if _is_readable(loss) and loss.numel() == 1:
                self._signals.add_loss(LossOrigin.RETURNED, loss)
        numbers = [(k, x) for k, x in keyed_tensors_in(output) if not x.dim() and _is_readable(x)]
        for place, (key, number) in enumerate(numbers):
            self._take(_OUTPUT, f"{_name(layer)}/{place if key is None else key}", number)

    def module_returned(self, layer: Layer, output: Any) -> None:
        # A stock module's own function tells more: its reduction.
        is_stock = type(layer.module).__module__ == "torch.nn.modules.loss"
        if _is_readable(output) and output.numel() == 1:
            self._take(_MODULE, _name(layer), output, marks=not is_stock)

    def is_stray(self, layer: Layer) -> bool:
        """Whether this loss module is being called for a model that is not followed, as a copy."""
        step, progress = self._recorder.step, self._steps.progress
        if step is None or step.finished_at is None:
            return False
        if progress.updated:
            return not is_grad_enabled()
        return len(self._current().means.get(_name(layer), ())) >= self._calls_of_a_batch()

    def _calls_of_a_batch(self) -> int:
        return max([1, *self._formulas[0].shape.values()]) if self._formulas else _MOST_CALLS

    def _take(self, level: str, name: str, number: Tensor, marks: bool = True) -> None:
        if marks and self._learns_from(number):
            formula.mark(number, level, name)
        self._collect(level, name, number, "mean")

    def _collect(self, level: str, name: str, mean: Tensor, reduction: str) -> None:
        progress = self._steps.progress
        if mean.requires_grad and progress.called and not progress.awaits_backward:
            return  # a student's loss, after a teacher's pass without gradients
        if self._needs_a_loss:
            batch = self._current()
            batch.kinds.setdefault(name, (level, reduction))
            if len(means := batch.means.setdefault(name, [])) < _MOST_CALLS:
                means.append(as_number(mean))

    def _current(self) -> _Batch:
        if self._batch.step is not self._recorder.step:
            self._batch = _Batch(self._recorder.step)
        return self._batch

    @property
    def _needs_a_loss(self) -> bool:
        progress = self._steps.progress
        return not progress.updated and self._signals.needs_a_loss(progress.is_training)

    # Training

    @property
    def is_learning(self) -> bool:
        step = self._recorder.step
        return not self._formulas or (step is not None and step.plan.health_due)

    def _learns_from(self, result: Tensor) -> bool:
        return result.grad_fn is not None and self.is_learning

    def backward_begins(self, loss: Tensor) -> None:
        if self._learns_from(loss):
            batch, updates = self._current(), len(self._steps.progress.updated)
            found = [formula.read(loss, levels) for levels in _LEVELS]
            if batch.formulas:
                pairs = zip(batch.formulas, found, strict=True)
                found = [first.joined(later, updates == batch.updates) for first, later in pairs]
            batch.formulas, batch.updates = found, updates

    def step_ending(self) -> None:
        batch, known = self._current(), self._formulas
        if not self._steps.progress.updated:
            self._had_terms = bool(batch.means)
        elif batch.formulas and all(each.is_finite for each in batch.formulas):
            # The weights stay those of the first step, since a later batch may be a short one.
            outlines = ([(x.shape, x.is_whole) for x in each] for each in (known, batch.formulas))
            self._formulas = known if next(outlines) == next(outlines) else batch.formulas

    # Evaluation

    def settle(self) -> None:
        """Work out the open step's loss from its terms so far."""
        batch, progress = self._batch, self._steps.progress
        if batch.step is not self._recorder.step or not batch.means:
            return
        parts: list[Number] | None
        if progress.updated or progress.is_training:
            parts = self._only(_MODULE)
        elif self._had_terms is False and self._has_several_batches(batch):
            parts = None  # this evaluation computes no loss, and a copy's followed it
        else:
            whole = (each.apply(batch.means) for each in self._formulas)
            parts = next(filter(None, whole), None) or self._stand_in(batch)
        self._signals.set_loss(LossOrigin.TERMS, functools.reduce(add, parts) if parts else None)

    def _has_several_batches(self, batch: _Batch) -> bool:
        return any(len(means) > self._calls_of_a_batch() for means in batch.means.values())

    def _stand_in(self, batch: _Batch) -> list[Number] | None:
        """A single term, for a batch that does not compute the loss as training does."""
        known = self._formulas[-1] if self._formulas else None
        if known is None or known.is_opaque:
            return self._only(_MODULE) or self._only(_FUNCTION) or self._only(_OUTPUT)
        # A classifier is validated by its cross entropy, whatever else training adds to it.
        weights = known.weights.get(CROSS_ENTROPY, [] if known.is_whole else [1.0])
        is_reduced = batch.kinds.get(CROSS_ENTROPY, (_FUNCTION, "none"))[1] != "none"
        if is_reduced and weights and max(weights) <= 1 and len(batch.means[CROSS_ENTROPY]) == 1:
            return batch.means[CROSS_ENTROPY]
        return None if known.weights and not known.is_whole else self._only(_MODULE)

    def _only(self, level: str) -> list[Number] | None:
        """The one term of this level, if it is a mean. How several are weighed is unknown."""
        batch = self._batch
        names = [name for name, (its_level, _) in batch.kinds.items() if its_level == level]
        means = [mean for name in names for mean in batch.means[name]]
        return means if len(means) == 1 and batch.kinds[names[0]][1] == "mean" else None


def _name(layer: Layer) -> str:
    return f"{layer.model.name}/{layer.path}"


def _is_readable(value: Any) -> TypeGuard[Tensor]:
    if not isinstance(value, Tensor) or shards.is_distributed(value):
        return False
    return value.is_floating_point() and not (value.is_meta or value.is_nested)
