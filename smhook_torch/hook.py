"""The PyTorch hook."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from smhook.adapter import Backend, BaseHook, Worker
from smhook.current import current_hook
from smhook.exceptions import ConfigError
from smhook.hook import Location
from smhook.model.mode import Mode
from smhook_torch import diagnosis, patches, profiling
from smhook_torch.activations import Activations
from smhook_torch.backend import TorchBackend
from smhook_torch.backward import Backward
from smhook_torch.forward import Forward
from smhook_torch.models import Model, class_name, unwrap
from smhook_torch.observer import Job
from smhook_torch.optimizers import Optimizers
from smhook_torch.signals import Signals, Source
from smhook_torch.steps import Steps
from smhook_torch.unseen import UnseenUpdates
from smhook_torch.updates import Updates
from smhook_torch.variables import Variables


class Hook(BaseHook):
    """Records a PyTorch job. After `register_module(model)`, the loop stays as it is."""

    framework = "torch"
    oldest_version = "2.6"
    how_to_attach = "call hook.register_module(model) before training"

    def register_module(self, module: nn.Module, name: str | None = None) -> None:
        """Record this model. `name` replaces its class name at the start of tensor names.

        It may be wrapped in DistributedDataParallel or compiled, before or after this call.
        """
        self._register("register_module", module, name, is_loss=False)

    def register_hook(self, module: nn.Module) -> None:
        """smdebug's older name for `register_module`."""
        self.register_module(module)

    def register_loss(self, loss_module: nn.Module, name: str | None = None) -> None:
        """Record a loss module's inputs and output, which is also the `loss` of evaluation."""
        self._register("register_loss", loss_module, name, is_loss=True)

    def record_loss(self, loss: Any) -> None:
        """Store the step's `loss`, in place of a detected one. Calls within a step add up."""
        self._record_loss(loss)

    def flush(self, timeout: float | None = None) -> bool:
        self.recorder.guard("flush", self._steps.bring_up_to_date)()
        return super().flush(timeout)

    def state_dict(self) -> dict[str, Any]:
        self.recorder.guard("counting steps", self._steps.bring_up_to_date)()
        return super().state_dict()

    def _register(self, method: str, module: nn.Module, name: str | None, is_loss: bool) -> None:
        if not isinstance(module, nn.Module):
            advice = " For a function's result, call hook.record_loss(loss)." * is_loss
            raise ConfigError(f"{method} takes a torch.nn.Module, not {module!r}.{advice}")
        if name is not None and (not isinstance(name, str) or not name):
            raise ConfigError(f"name must be a non-empty string, not {name!r}.")
        if not self.recorder.active:
            return
        job, inner = self._job, unwrap(module)[0]
        model = next((each for each in job.models if each.module is inner), None)
        if model is None:
            model = Model(module, self._unique(name or class_name(inner)), is_loss)
            job.models.append(model)
            self._variables.refresh()
            self._optimizers.forget_parameters()
        if model.is_flattened:
            self.recorder.notice(
                f"flattened:{model.name}",
                f"Weights and gradients of {model.name} are not stored, because "
                "FullyShardedDataParallel flattens them. With fully_shard they are.",
            )
        self._forward.attach(model, module)
        patches.follow(self._backward, self._updates)

    def _unique(self, name: str) -> str:
        taken = {model.name for model in self._job.models}
        numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
        return next(each for each in (name, *numbered) if each not in taken)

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
            loss = loss.detach().mean(dtype=torch.promote_types(loss.dtype, torch.float32))
        self._signals.add_loss(Source.RECORDED, loss)
        if step.finished_at is not None:
            self._signals.store_loss(step)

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

    def _setup(self) -> None:
        self._make_parts()
        self._record_loss = patches.untraced(self.recorder.guard("record_loss", self._add_loss))
        if self.recorder.active:
            job = self._job
            self.recorder.add_listeners([self._steps])
            job.add_observers([*diagnosis.observers(job), *profiling.observers(job)])

    def _make_parts(self) -> None:
        job = self._job = Job(self.recorder)
        variables = self._variables = Variables(job)
        optimizers = self._optimizers = Optimizers(job, variables)
        signals = self._signals = Signals(job)
        activations = Activations(job)
        steps = self._steps = Steps(job, variables, optimizers, activations, signals)
        updates = self._updates = Updates(job, steps, variables, optimizers, signals)
        unseen = UnseenUpdates(job, steps, variables, optimizers, updates)
        self._backward = Backward(job, steps, variables, signals, unseen)
        self._forward = Forward(job, steps, activations, signals, unseen)
        steps.catch_up, steps.on_ending = unseen.catch_up, self._forward.step_ending

    def _detach(self) -> None:
        try:
            self.recorder.end_step()
        finally:
            patches.unfollow(self._backward)
            self._forward.detach()
            self._job.tell("detach")
            self._make_parts()  # empty ones, so that a closed hook keeps no model alive

    def _begin_manual_step(self, mode: Mode) -> None:
        self._forward.prepare(self._steps.begin(mode, is_manual=True))

    def _end_manual_step(self) -> None:
        self.recorder.end_step()
        self._steps.stop_if_agreed()


def get_hook(
    json_config_path: Location | None = None, create_if_not_exists: bool = True
) -> Hook | None:
    """This process's hook; else one made from the configuration; None if there is neither."""
    return current_hook(Hook, json_config_path, create_if_not_exists)
