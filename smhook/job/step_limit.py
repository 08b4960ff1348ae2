"""Ending the job after `smhook run --steps N` steps of training."""

from typing import ClassVar

from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.job.order import Order, report
from smhook.model.mode import Mode


class StepLimit(Listener):
    """Exits as one step too many begins. All ranks count alike, so they need not agree.

    A framework's own way to stop would let the script go on, and save a model that is not trained.
    """

    #: In this process, so that folds do not each get the whole limit.
    _steps: ClassVar[int] = 0

    def __init__(self, recorder: Recorder, limit: int) -> None:
        self._recorder, self._limit = recorder, limit

    def step_began(self, step: OpenStep) -> None:
        if StepLimit._steps >= self._limit and _is_training(step):
            self._recorder.discard_step()
            self._recorder.stop_reason = f"smhook run --steps {self._limit}"
            report(Order.current().reports, "limit")
            raise SystemExit(0)

    def step_ending(self, step: OpenStep) -> None:
        StepLimit._steps += _is_training(step)


def _is_training(step: OpenStep) -> bool:
    return step.mode in (Mode.TRAIN, Mode.GLOBAL)
