"""DeepSpeed's engine, which scales the loss itself and hides the gradients from the optimizer.

Under ZeRO, or in half precision, the optimizer holds flat copies of the parameters, and is called
once for each part of them, or not at all. So the engine's calls stand for PyTorch's own.
"""

from typing import Any

import torch
from torch import Tensor

from smhook.adapter import Function, Kind
from smhook_torch import _private
from smhook_torch.models.model import Model
from smhook_torch.steps.backward import Backward
from smhook_torch.steps.job import Job
from smhook_torch.steps.optimizers import KnownOptimizer
from smhook_torch.steps.updates import Updates
from smhook_torch.trainers.interception import Wanted

_ENGINE = "deepspeed.runtime.engine"


class DeepSpeed:
    def __init__(self, job: Job, backward: Backward, updates: Updates) -> None:
        self._job, self._backward, self._updates = job, backward, updates
        guard = job.recorder.guard
        self._claim = guard("following DeepSpeed", self._claim_optimizer)
        self._before_backward = guard("following DeepSpeed", self._begin_backward)
        self._before_update = guard("following DeepSpeed", self._begin_update)
        self._after_update = guard("following DeepSpeed", self._end_update)

    def interceptions(self) -> Wanted:
        return {
            (_ENGINE, "DeepSpeedEngine.forward"): self._around_forward,
            (_ENGINE, "DeepSpeedEngine.backward"): self._around_backward,
            (_ENGINE, _private.DEEPSPEED_UPDATE): self._around_update,
        }

    def _around_forward(self, original: Function, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or self._claim(engine) is None:
            return original(engine, *args, **kwargs)
        result = original(engine, *args, **kwargs)
        if torch.is_grad_enabled():
            # For a loop that scales the loss itself, or took `backward` before it was wrapped.
            self._job.signals.scaled_by(_scale_of(engine) if engine.fp16_enabled() else None)
        return result

    def _around_backward(self, original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        is_scaled_by_torch = getattr(engine, "torch_autocast_z0_gradscaler", None) is not None
        if is_scaled_by_torch or self._job.model_of(engine) is None:
            return original(engine, *args, **kwargs)
        after = self._before_backward(engine, *args, **kwargs)
        with self._job.suspended():
            result = original(engine, *args, **kwargs)
        self._backward.scaled = None
        if after is not None:
            after()  # only now are the gradients reduced
        return result

    def _around_update(self, original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        scale = self._before_update(engine)
        if scale is None:
            return original(engine, *args, **kwargs)
        with self._job.suspended():
            result = original(engine, *args, **kwargs)
        self._after_update(engine, scale)
        return result

    def _claim_optimizer(self, engine: Any) -> tuple[Model, KnownOptimizer] | None:
        """None for another's engine, and for one that leaves the update to a plain optimizer."""
        model, optimizer = self._job.model_of(engine), getattr(engine, "basic_optimizer", None)
        if model is None or optimizer is None or optimizer is engine.optimizer:
            return None
        if not model.hides_gradients:
            model.hides_gradients = True
            model.refresh()
            self._tell_unseen(model)
        return model, self._job.known_optimizers.claim(optimizer, model)

    def _tell_unseen(self, model: Model) -> None:
        kinds, unseen = [Kind.GRADIENT, Kind.OPTIMIZER], "Gradients"
        if not _shows_updates(model):
            kinds, unseen = [*kinds, Kind.UPDATE], "Gradients, updates"
        if model.is_flattened:
            kinds, unseen = [*kinds, Kind.WEIGHT, Kind.BIAS], "Weights, gradients, updates"
        self._job.recorder.notice(
            f"flattened:{model.name}",
            f"{unseen} and optimizer state of {model.name} are not stored, because DeepSpeed "
            "keeps them in flat partitions. The gradient norm is DeepSpeed's own.",
            unseen=kinds,
        )

    def _begin_backward(
        self, engine: Any, loss: Tensor, *_: Any, scale_wrt_gas: bool = True, **__: Any
    ) -> Any:
        self._claim_optimizer(engine)
        self._job.signals.scaled_by(None)
        share = loss / engine.gradient_accumulation_steps() if scale_wrt_gas else loss
        return self._backward.before(share, None)

    def _begin_update(self, engine: Any) -> float | None:
        """Returns the loss scale, which the update may change."""
        if (claimed := self._claim_optimizer(engine)) is None:
            return None
        model, known = claimed
        self._updates.begin_hidden(known, _shows_updates(model))
        return _scale_of(engine)

    def _end_update(self, engine: Any, scale: float) -> None:
        is_skipped = bool(getattr(engine.optimizer, "overflow", False))
        self._job.signals.scaled_by(scale if is_skipped or engine.fp16_enabled() else None)
        norm = None if is_skipped else engine.get_global_grad_norm()
        self._updates.end_hidden(engine.basic_optimizer, norm, is_skipped)


def _scale_of(engine: Any) -> float:
    holder = getattr(engine.optimizer, "loss_scale_config", engine.optimizer)
    return float(getattr(holder, "cur_scale", 1))


def _shows_updates(model: Model) -> bool:
    """Half precision rounds away most of what an update does to the optimizer's own copy."""
    trained = (each.tensor for each in model.parameters if each.tensor.requires_grad)
    return not model.is_flattened and all(each.element_size() > 2 for each in trained)
