"""The PyTorch hook."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from smhook.adapter import (
    Backend,
    BaseHook,
    Channel,
    Kind,
    Mode,
    OpenStep,
    Resume,
    Vitals,
    Worker,
    hook_getter,
    naming,
)
from smhook.exceptions import ConfigError
from smhook_torch import _private
from smhook_torch.diagnosis import Diagnosis
from smhook_torch.group import GroupChannel
from smhook_torch.models.compiler import untraced
from smhook_torch.models.model import Model, class_name, unwrap
from smhook_torch.steps import patches
from smhook_torch.steps.activations import Activations
from smhook_torch.steps.backward import Backward
from smhook_torch.steps.clock import Steps
from smhook_torch.steps.criteria import Criteria
from smhook_torch.steps.forward import Forward
from smhook_torch.steps.job import Job
from smhook_torch.steps.optimizers import optimizers_holding
from smhook_torch.steps.signals import LossOrigin
from smhook_torch.steps.trainee import TorchTrainee
from smhook_torch.steps.unseen import UnseenUpdates
from smhook_torch.steps.updates import Updates
from smhook_torch.tensors.backend import TorchBackend
from smhook_torch.tensors.devices import single_or_double
from smhook_torch.tensors.norms import norm_of_norms
from smhook_torch.trainers.batches import Trainers
from smhook_torch.trainers.deepspeed import DeepSpeed
from smhook_torch.trainers.interception import Interceptions
from smhook_torch.vitals import TorchVitals


class Hook(BaseHook):
    """Records a PyTorch job. After `register_module(model)`, the loop stays as it is."""

    framework = "torch"
    oldest_version = "2.6"
    how_to_attach = "call hook.register_module(model) before training"

    #: The id of the model that a trainer last began to fit.
    _fitted: int | None

    def register_module(self, module: nn.Module, name: str | None = None) -> None:
        """Record this model. `name` replaces its class name at the start of tensor names.

        It may be wrapped in DistributedDataParallel or compiled, before or after this call.
        """
        self._register(module, name)

    def register_hook(self, module: nn.Module) -> None:
        """smdebug's older name for `register_module`."""
        self.register_module(module)

    def register_loss(self, loss_module: nn.Module, name: str | None = None) -> None:
        """Record a loss module's inputs and output, which is also the `loss` of evaluation."""
        self._register(loss_module, name, is_loss=True)

    def record_loss(self, loss: Any) -> None:
        """Store the step's `loss`, in place of a detected one. Calls within a step add up."""
        self._record_loss(loss)

    def flush(self, timeout: float | None = None) -> bool:
        self.recorder.guard("flush", self._steps.bring_up_to_date)()
        return super().flush(timeout)

    def state_dict(self) -> dict[str, Any]:
        self.recorder.guard("counting steps", self._steps.bring_up_to_date)()
        return super().state_dict()

    def _register(
        self, module: nn.Module, name: str | None = None, is_loss: bool = False, joins: bool = False
    ) -> None:
        """`joins` if the model is known to be part of the training under way."""
        if not isinstance(module, nn.Module):
            method = "register_loss" if is_loss else "register_module"
            advice = " For a function's result, call hook.record_loss(loss)." * is_loss
            raise ConfigError(f"{method} takes a torch.nn.Module, not {module!r}.{advice}")
        if name is not None and (not isinstance(name, str) or not name):
            raise ConfigError(f"name must be a non-empty string, not {name!r}.")
        if not self.recorder.active:
            return
        inner = unwrap(module)[0]
        model = self._job.model_of(module)
        if model is None:
            if not (is_loss or isinstance(inner, _private.Loss)):
                self._take_over(inner)
                if self._has(inner):
                    self._leave_earlier_training()
                if not joins and self.recorder.guard("placing a model", self._may_follow)(inner):
                    self._start_over_tentatively()
                self._hold(inner)
            name = naming.unique(name or class_name(inner), [x.name for x in self._job.models])
            self._job.variables.add(model := Model(module, name, is_loss))
            if model.parameters:
                self._job.known_optimizers.model_joined()
        if model.is_flattened and not any(hasattr(x.tensor, "ds_id") for x in model.parameters):
            self.recorder.notice(
                f"flattened:{model.name}",
                f"Weights and gradients of {model.name} are not stored, because "
                "FullyShardedDataParallel flattens them. With fully_shard they are.",
                unseen=[Kind.WEIGHT, Kind.BIAS, Kind.GRADIENT],
            )
        self._forward.attach(model, module)
        patches.attach(self._follower)
        self._libraries.look()

    def _begin_fit(self, module: nn.Module) -> None:
        """A trainer is about to train this model, and no other."""
        self.recorder.guard("beginning a fit", self._make_way_for)(unwrap(module)[0])
        self._register(module, joins=True)

    def _make_way_for(self, module: nn.Module) -> None:
        if self._training.steps and self._fitted not in (None, id(module)):
            self._start_over([x for x in self._job.models if x.root.is_loss])
        else:
            self._leave_earlier_training()
            self._start_over_if_reset()
        self._fitted = id(module)

    def _may_follow(self, module: nn.Module) -> bool:
        """Whether a new model may be the next fold's or trial's."""
        trainable = {id(x) for x in module.parameters() if x.requires_grad}
        if self.recorder.manual or not (self._training.steps and trainable):
            return False
        if optimizers_holding(trainable):
            return True
        # A reloaded copy, or an average, that nothing will train.
        return not self._training.is_copied_by(TorchTrainee([Model(module, "")]))

    def _start_over(self, kept: Sequence[Model], rejoin: Callable[[], None] | None = None) -> None:
        self._begin_next_training(rejoin)
        for model in kept:
            self._add_again(model)

    def _start_over_tentatively(self) -> None:
        """If the earlier training goes on after all, the new models join it."""
        kept = [each for each in self._job.models if each.root.is_loss]

        def rejoin() -> None:
            for model in job.models[len(kept) :]:
                self._add_again(model)

        self._start_over(kept, rejoin)
        job = self._job

    def _add_again(self, model: Model) -> None:
        outermost = (*model.wrappers, model.module)[0]
        self._register(outermost, model.name, model.root.is_loss, joins=True)

    def _start_over_if_reset(self) -> None:
        """A new optimizer and other weights make the same model the next fold's."""
        if not self._training.steps or self.recorder.manual:
            return
        if not self._training.was_reset():
            self.recorder.look_closely(1)  # other layers may be about to learn
        else:
            self._start_over(self._job.models)
            self._is_known_new = True

    def _let_go_of(self, model: object) -> None:
        kept = [each for each in self._job.models if each.module is not model]
        if all(each.root.is_loss for each in kept):
            super()._let_go_of(model)
        else:
            self._resume = Resume(self._training.name) if self._has_started else self._resume
            self._start_over(kept)

    def _add_loss(self, loss: Any) -> None:
        if self._job.is_suspended:
            return
        step = self.recorder.step
        if step is None:
            super().record_loss(loss)
            return
        if not isinstance(loss, Tensor):
            loss = float(np.mean(loss, dtype=np.float64))
        elif loss.numel() != 1:
            loss = loss.detach().mean(dtype=single_or_double(loss))
        self._job.signals.add_loss(LossOrigin.RECORDED, loss)
        if step.finished_at is not None:
            self._job.signals.store_loss(step)

    # What BaseHook asks of a framework

    def _backend(self) -> Backend:
        return TorchBackend()

    def _framework_version(self) -> str:
        return str(torch.__version__)

    def _framework_worker(self) -> Worker | None:
        group = torch.distributed
        if group.is_available() and group.is_initialized():
            return Worker(group.get_rank(), group.get_world_size(), "torch.distributed")
        return None

    def _framework_channel(self) -> Channel | None:
        return GroupChannel("stop") if GroupChannel.is_possible() else None

    def _framework_vitals(self) -> Vitals:
        return TorchVitals(self._job.models)

    def _locate_failure(self, error: BaseException) -> Mapping[str, Any]:
        return self._diagnosis.last_step.write(error)

    def _setup(self) -> None:
        _private.NAMES.report_to(self.recorder)
        self._make_parts()
        self._fitted = None
        self._record_loss = untraced(self.recorder.guard("record_loss", self._add_loss))
        if self.recorder.active:
            self.recorder.listeners.add([self._steps, self._diagnosis])
            self._job.marks.attach()

    def _make_parts(self) -> None:
        job = self._job = Job(self.recorder, self._profiler)
        training = self._training
        training.trainee = TorchTrainee(job.models, job.optimizers, lambda: training.steps)
        self._diagnosis, activations = Diagnosis(job), Activations(job)
        steps = self._steps = Steps(job, activations)
        updates, criteria = Updates(job, steps, self._stopping), Criteria(job, steps)
        unseen = UnseenUpdates(job, steps, updates)
        backward = Backward(job, steps, criteria, unseen)
        forward = self._forward = Forward(job, steps, activations, criteria, unseen)
        check = self.recorder.guard("comparing weights", self._start_over_if_reset)
        check_soon = functools.partial(forward.before_next_pass, check)
        self._follower = patches.Follower(job, backward, updates, criteria.hear, check_soon)
        self._trainers, engines = Trainers(job, steps, forward), DeepSpeed(job, backward, updates)
        wanted = self._trainers.interceptions() | engines.interceptions()
        self._libraries = Interceptions(self.recorder, wanted)
        steps.catch_up, steps.on_ending = unseen.catch_up, forward.step_ending
        steps.settle_loss, forward.on_pass = criteria.settle, self._libraries.look

    def _show_model(self, step: OpenStep) -> None:
        variables = self._job.variables
        if not self._training.trainee.weights():  # they are sharded, or no longer in memory
            return
        variables.take_weights(step)
        gradients = {x: x.tensor.grad for x in variables.parameters if x.tensor.grad is not None}
        is_updated = step.mode is Mode.TRAIN and step.finished_at is not None
        # They may have been cleared in place, or be those of an update that was skipped.
        norms = self._job.signals.meter.measure(variables.parameters, None) if is_updated else None
        if norms is not None and 0 < norm_of_norms(norms.wait()) < math.inf:
            variables.take_gradients(step, gradients)

    def _detach(self) -> None:
        try:
            self.recorder.end_step()
        finally:
            patches.detach(self._follower)
            self._forward.detach()
            self._libraries.undo()
            self._job.marks.detach()
            self._job.observers.tell("detach")
            self._diagnosis.renewals.detach()
            self._make_parts()  # empty ones, so that a closed hook keeps no model alive

    def _begin_manual_step(self, mode: Mode) -> None:
        self._forward.begin_manual_step(mode)

    def _end_manual_step(self) -> None:
        self.recorder.end_step()
        self._steps.stop_if_asked()  # which then lets the script evaluate what it has trained


get_hook = hook_getter(Hook)
