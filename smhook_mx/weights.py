"""Capturing parameters, their gradients and their updates."""

from collections.abc import Iterable

import numpy as np
from mxnet import gluon
from mxnet.ndarray import NDArray

from smhook.adapter import Kind, OpenStep, Recorder
from smhook_mx import _private
from smhook_mx.arrays import classic, sum_over_devices, unrecorded
from smhook_mx.kvstore import updates_on_servers
from smhook_mx.models import Models, Parameter

_OF_PARAMETERS = frozenset({Kind.WEIGHT, Kind.BIAS, Kind.BUFFER, Kind.UPDATE})


class Weights:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder = recorder
        self._models = models
        self._waiting: list[Parameter] = []
        self._before: dict[Parameter, NDArray] = {}
        self._is_due = self._keeps_before = False

    def begin(self, step: OpenStep, is_training: bool) -> None:
        self._before.clear()
        self._keeps_before = is_training and Kind.UPDATE in step.plan.kinds
        self._is_due = not step.plan.kinds.isdisjoint(_OF_PARAMETERS)
        self._waiting = []
        self.also_wait_for(self._models.parameters.values())
        self.capture_values(step)

    def also_wait_for(self, parameters: Iterable[Parameter]) -> None:
        """Those of a model that is registered in the middle of a step."""
        if self._is_due:
            self._waiting.extend(parameters)

    def capture_values(self, step: OpenStep) -> None:
        """Those that are initialised by now, and that this step does not have yet."""
        if not self._waiting:
            return
        ready = [each for each in self._waiting if each.copies and self._is_whole(step, each)]
        self._waiting = [each for each in self._waiting if not each.copies]
        step.capture([each.value for each in ready], [each.copies[0] for each in ready])
        if self._keeps_before:
            with unrecorded():
                for each in ready:
                    if each.gradients and step.plan.request(each.update):
                        self._before[each] = classic(each.copies[0]).copy()

    def capture_gradients(self, step: OpenStep, trainer: gluon.Trainer | None) -> None:
        """This trainer's, and those of parameters that are in no trainer."""
        if Kind.GRADIENT not in step.plan.kinds:
            return
        wanted = [
            each
            for each in self._models.parameters.values()
            if (each.trainer is None or each.is_held_by(trainer))
            and each.has_fresh_gradient
            and step.plan.request(each.gradient)
        ]
        if wanted and trainer is not None and updates_on_servers(trainer):
            self._recorder.notice(
                "worker gradients",
                "The servers apply the update, so stored gradients are this worker's own. For "
                "those summed over workers, give the Trainer update_on_kvstore=False.",
            )
        with unrecorded():
            for each in wanted:  # one by one: a sum over devices takes memory
                step.capture([each.gradient], [_whole_gradient(each)])

    def capture_updates(self, step: OpenStep, parameters: Iterable[Parameter]) -> None:
        with unrecorded():
            for each in parameters:
                if (before := self._before.pop(each, None)) is not None:
                    step.capture([each.update], [_widened(each.copies[0]) - _widened(before)])

    def _is_whole(self, step: OpenStep, parameter: Parameter) -> bool:
        is_whole = bool(parameter.copies[0].stype == "default")
        if not is_whole and step.plan.request(parameter.value):
            reason = "it is row_sparse, so only the kvstore has all its rows"
            self._recorder.skipped(parameter.value, reason)
        return is_whole


def _whole_gradient(parameter: Parameter) -> NDArray:
    trainer = parameter.trainer
    is_reduced = trainer and _private.kvstore(trainer) and not _private.updates_on_kvstore(trainer)
    gradient = sum_over_devices(parameter.gradients[:1] if is_reduced else parameter.gradients)
    if trainer is None or not _private.scaler_of(trainer):
        return gradient
    # A factor of 1 if the loop has called `amp.unscale`.
    return _widened(gradient) * (_private.scale(trainer) / _private.original_scale(trainer))


def _widened(array: NDArray) -> NDArray:
    array = classic(array)
    return array if np.dtype(array.dtype).itemsize >= 4 else array.astype("float32")
