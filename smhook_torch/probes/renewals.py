"""Rare events between updates: a new optimizer, and weights that are loaded or overwritten."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from smhook.adapter import Function, OpenStep, Patches, Scope, live_instances, users_line
from smhook.probes import Probes, sample_matrix, some_matrices
from smhook_torch.models.model import Variable
from smhook_torch.steps.job import Job, Observer
from smhook_torch.steps.optimizers import held_by
from smhook_torch.tensors.shards import is_ordinary

#: A GAN's second optimizer may wait so many steps for its first turn.
_FIRST_STEPS = 8


class Renewals(Observer):
    """It connects itself for the step that follows such an event."""

    def __init__(self, job: Job, probes: Probes) -> None:
        self._job, self._probes = job, probes
        self._patches = Patches()
        self._steps_left = 0
        self._was_updated = False
        self._lines: weakref.WeakKeyDictionary[Optimizer, str | None] = weakref.WeakKeyDictionary()
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        #: Whether the optimizer that is making its first update had no state.
        self._was_blank: bool | None = None
        self._renewals = 0
        self._epoch: int | None = None
        #: The matrices as they were before the first load since the last update, and its line.
        self._loaded: dict[Variable, Tensor] = {}
        self._load_line: str | None = None

    def attach(self) -> None:
        guard = self._job.recorder.guard
        for owner, name, callback in (
            (Optimizer, "__init__", guard("following a new optimizer", self._making)),
            (nn.Module, "load_state_dict", guard("following a load of weights", self._loading)),
        ):
            self._patches.wrap(owner, name, _preceded_by(callback))
        self._stay_for(_FIRST_STEPS)

    def detach(self) -> None:
        self._patches.undo()
        self._job.observers.remove([self])
        self._steps_left = 0

    def before_update(self, optimizer: Optimizer) -> None:
        self._was_updated = True
        if optimizer not in self._seen:
            self._seen.add(optimizer)
            self._was_blank = not _has_state(optimizer)
            self._probes.overwrite.forget()
        loaded, self._loaded = self._loaded, {}
        if loaded and (step := self._job.recorder.step) is not None:
            before = {each.name: sample for each, sample in loaded.items()}
            self._probes.overwrite.loaded(step, before, _samples(loaded), self._load_line)

    def after_update(self, optimizer: Optimizer | None) -> None:
        was_blank, self._was_blank, job = self._was_blank, None, self._job
        step = job.recorder.step if job.recorder.scope is Scope.ALL else None
        if was_blank is None or optimizer is None or step is None:
            return
        held, group = held_by(optimizer), optimizer.param_groups[0]
        own = [x for x in job.variables.parameters if id(x.tensor) in held]
        rate, loss = group.get("initial_lr", group.get("lr")), job.signals.backpropagated
        is_blank = was_blank and _has_state(optimizer)
        self._renewals += is_blank and optimizer in self._lines
        if self._renewals == 2 and self._epoch is None:
            self._epoch = _longest_epoch()
        self._probes.optimizer(
            step,
            type(optimizer).__name__,
            [x.name for x in own if x.tensor.requires_grad],
            rate=rate if isinstance(rate, int | float) else 0.0,
            loss=loss if isinstance(loss, float) else None,
            is_blank=is_blank,
            is_plain=type(optimizer).__module__.startswith("torch.optim."),
            line=self._lines.get(optimizer),
            epoch=self._epoch,
        )

    def step_ending(self, step: OpenStep) -> None:
        self._steps_left -= self._was_updated
        self._was_updated = False
        if not self._steps_left:
            self._job.observers.remove([self])

    def _stay_for(self, steps: int) -> None:
        if not self._steps_left:
            self._job.observers.add([self])
        # The step that is open may have had its update.
        self._steps_left, self._was_updated = max(self._steps_left, steps), False

    def _making(self, optimizer: Optimizer) -> None:
        self._lines[optimizer] = users_line()
        self._stay_for(1)

    def _loading(self, module: nn.Module) -> None:
        job, own = self._job, set(map(id, module.parameters()))
        trained = own & set().union(*map(held_by, job.optimizers))
        if trained and not job.is_suspended:
            new = [x for x in _matrices(job) if id(x.tensor) in trained and x not in self._loaded]
            self._loaded |= {x: sample_matrix(x.tensor.detach()).clone() for x in new}
            self._load_line = users_line()
            self._stay_for(1)


class Overwrites(Observer):
    """On looks and at spikes, for weights that are replaced but not by `load_state_dict`."""

    def __init__(self, job: Job, probes: Probes) -> None:
        self._job, self._probes = job, probes
        self._shown: OpenStep | None = None
        self._chosen: tuple[object, list[Variable]] = (None, [])

    def before_update(self, optimizer: Optimizer) -> None:
        if (step := self._job.probed_step()) is not None:
            self.show(step)

    def show(self, step: OpenStep) -> None:
        job = self._job
        if step is self._shown:
            return
        if self._chosen[0] is not job.variables.parameters:
            self._chosen = (job.variables.parameters, some_matrices(_matrices(job)))
            self._probes.overwrite.forget()  # layers have come or gone
        self._shown = step
        self._probes.overwrite(step, _samples(self._chosen[1]))


def _preceded_by(callback: Function) -> Function:
    def around(original: Function, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            callback(owner)
        return original(owner, *args, **kwargs)

    return around


def _has_state(optimizer: Optimizer) -> bool:
    """Plain SGD of some versions keeps a None for each parameter."""
    states = (x for x in getattr(optimizer, "state", {}).values() if isinstance(x, dict))
    return any(isinstance(value, Tensor) for state in states for value in state.values())


def _longest_epoch() -> int:
    """In batches; 0 if no loader tells."""
    lengths = [0]
    for loader in live_instances(DataLoader):
        with contextlib.suppress(AttributeError, TypeError, NotImplementedError):
            lengths.append(len(loader))
    return max(lengths)


def _matrices(job: Job) -> list[Variable]:
    if job.variables.are_sharded or job.recorder.scope is not Scope.ALL:
        return []
    ordinary = (x for x in job.variables.parameters if is_ordinary(x.tensor) and x.tensor.dim() > 1)
    return [x for x in ordinary if x.tensor.requires_grad and x.tensor.is_floating_point()]


def _samples(variables: Iterable[Variable]) -> dict[str, Tensor]:
    return {each.name: sample_matrix(each.tensor.detach()) for each in variables}
