"""When an exception ends the job, leaves in the run what the last step was doing."""

import traceback
from pathlib import PurePath
from typing import Any

from torch import Tensor

from smhook.adapter import OpenStep, error_text, running_in
from smhook_torch.models.model import Layer
from smhook_torch.steps.job import Job
from smhook_torch.tensors.nested import arguments_in

LAST_STEP = "last_step"
_MOST_FRAMES = 20
_MOST_INPUTS = 32


class LastStep:
    def __init__(self, job: Job) -> None:
        self._job = job
        #: The latest step, which outlives the recorder's.
        self.step: OpenStep | None = None

    def write(self, error: BaseException) -> dict[str, Any]:
        """Returns the phase and the layer."""
        step, call, self._job.call = self.step, self._job.call, None
        if step is None:
            return {}
        layer, loss = self._layer_that_raised(error), self._job.signals.loss
        arguments = {} if call is None else arguments_in(call.args, call.kwargs)
        inputs = [
            {"name": path, "shape": _shape(x), "dtype": str(x.dtype), "device": str(x.device)}
            for path, x in arguments.items()
        ]
        frames = traceback.extract_tb(error.__traceback__)
        place = {"phase": _phase_of(frames, layer), "layer": layer.name if layer else None}
        self._job.recorder.store_note(
            LAST_STEP,
            exception=error_text(error),
            mode=step.mode.name,
            step=step.mode_step,
            **place,
            finished=step.finished_at is not None,
            layer_type=layer.type if layer else None,
            inputs=inputs[:_MOST_INPUTS],
            # Not those on an accelerator, which may be what has failed.
            loss=repr(loss) if isinstance(loss, float) else None,
            traceback=[f"{x.filename}:{x.lineno} in {x.name}" for x in frames[-_MOST_FRAMES:]],
        )
        return place

    def _layer_that_raised(self, error: BaseException) -> Layer | None:
        layers = {id(x.module): x for model in self._job.models for x in model.layers.values()}
        return next((layers[id(x)] for x in running_in(error)[::-1] if id(x) in layers), None)


def _phase_of(frames: traceback.StackSummary, layer: Layer | None) -> str:
    folders = {PurePath(each.filename).parts[-3:-1] for each in frames}
    if ("torch", "autograd") in folders and any(each.name == "backward" for each in frames):
        return "backward"
    if layer is not None:
        return "forward"
    return "update" if ("torch", "optim") in folders else "script"


def _shape(tensor: Tensor) -> list[int] | None:
    return None if tensor.is_nested else list(tensor.shape)
