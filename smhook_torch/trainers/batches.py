"""What Lightning and the Hugging Face Trainer know: each batch of evaluation, and their metrics."""

import functools
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from smhook.adapter import Function, Kind, Mode, OpenStep, Patches
from smhook_torch import _private
from smhook_torch.steps.clock import Steps
from smhook_torch.steps.forward import Forward
from smhook_torch.steps.job import Job
from smhook_torch.steps.signals import LossOrigin, as_number
from smhook_torch.trainers.interception import Wanted

_LIGHTNING_MODES = {
    "validation_step": Mode.EVAL,
    "test_step": Mode.EVAL,
    "predict_step": Mode.PREDICT,
}
_LIGHTNING_LOGS = "trainer.connectors.logger_connector.logger_connector"


class Trainers:
    def __init__(self, job: Job, steps: Steps, forward: Forward) -> None:
        self._job = job
        self._steps = steps
        self._recorder = recorder = job.recorder
        self._signals = job.signals
        self._begin = recorder.guard("beginning a step", forward.begin_manual_step)
        self._end = recorder.guard("ending a step", self._end_batch)
        self.log = recorder.guard("saving metrics", self._log)

    def interceptions(self) -> Wanted:
        wanted: Wanted = {
            ("transformers.trainer", "Trainer.evaluation_loop"): self._around_evaluation,
            ("transformers.trainer", "Trainer.training_step"): self._around_training,
            ("transformers.trainer", "Trainer.log"): self._around_log,
        }
        for package in ("lightning.pytorch", "pytorch_lightning"):
            wanted[f"{package}.trainer.call", _private.LIGHTNING_STEP] = self._around_strategy
            wanted[f"{package}.{_LIGHTNING_LOGS}", _private.LIGHTNING_LOG] = self._around_logs
        return wanted

    # The Trainer

    def _around_evaluation(
        self, original: Function, trainer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Subclasses replace `prediction_step`, so it is wrapped on the instance."""
        with Patches() as patches:
            if self._follows(trainer.model):
                run = functools.partial(self._run_batch, Mode.EVAL, _first)
                patches.wrap(trainer, "prediction_step", run)
            return original(trainer, *args, **kwargs)

    def _around_training(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A pass without gradients, to sample or for a baseline, is no evaluation here."""
        self._steps.is_in_training_step = True
        try:
            return original(*args, **kwargs)
        finally:
            self._steps.is_in_training_step = False

    def _around_log(
        self, original: Function, trainer: Any, logs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._follows(trainer.model):
            self.log(logs)
        return original(trainer, logs, *args, **kwargs)

    # Lightning

    def _around_strategy(
        self, original: Function, trainer: Any, hook_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        if hook_name == "training_step":
            return self._around_training(original, trainer, hook_name, *args, **kwargs)
        mode = _LIGHTNING_MODES.get(hook_name)
        if mode is None or not self._follows(trainer.lightning_module):
            return original(trainer, hook_name, *args, **kwargs)
        return self._run_batch(mode, _returned, original, trainer, hook_name, *args, **kwargs)

    def _around_logs(
        self, original: Function, connector: Any, metrics: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if metrics and self._follows(connector.trainer.lightning_module):
            self.log(metrics)
        return original(connector, metrics, *args, **kwargs)

    # Both

    def _follows(self, module: Any) -> bool:
        """A loss module may hold the trainer's model, and be what was registered."""
        layers = (x for model in self._job.models for x in model.layers.values())
        return self._job.model_of(module) is not None or any(x.module is module for x in layers)

    def _run_batch(
        self, mode: Mode, loss_in: Callable[[Any], Any], run: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        """However many passes the batch takes, they are one step."""
        recorder = self._recorder
        if recorder.manual:
            return run(*args, **kwargs)
        self._begin(mode)
        recorder.manual = True
        try:
            result = run(*args, **kwargs)
        finally:
            recorder.manual = False
        self._end(loss_in(result) if mode is Mode.EVAL else None)
        return result

    def _end_batch(self, loss: Any) -> None:
        if isinstance(loss, Tensor) and not loss.dim() and loss.is_floating_point():
            self._signals.add_loss(LossOrigin.TRAINER, loss)
        self._recorder.end_step()

    def _log(self, metrics: Mapping[str, Any]) -> None:
        numbers = {
            f"scalar/{name}": as_number(value)
            for name, value in metrics.items()
            if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        }

        def save(step: OpenStep) -> None:
            for name, number in numbers.items():
                self._signals.stored.store(step, name, number, Kind.SCALAR)

        if numbers and self._recorder.has_steps:
            self._recorder.on_current_step(save)


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) and result else None


def _returned(result: Any) -> Any:
    return result.get("loss") if isinstance(result, Mapping) else result
