"""Where one step ends and the next begins, in a loop that does not say."""

from collections.abc import Callable, Hashable

from mxnet import gluon

from smhook import StopTraining, modes
from smhook.adapter import OpenStep, Recorder
from smhook_mx.models import Models


class Clock:
    """A training step runs from a recorded forward pass until every Trainer has made its update.

    Outside training, a step ends when a block is called for the second time on one device.
    """

    def __init__(
        self, recorder: Recorder, models: Models, on_begin: Callable[[OpenStep], None]
    ) -> None:
        self._recorder = recorder
        self._models = models
        self._on_begin = on_begin
        #: Trainers that sat out a whole step, and so are not waited for.
        self._idle: set[int] = set()
        self.has_seen_training = False
        self._forget_step(is_training=False)

    def _forget_step(self, is_training: bool) -> None:
        self.is_training = is_training
        self._updated: set[int] = set()
        self._calls: set[Hashable] = set()
        self._has_loss = False

    def begin(self, mode: modes) -> OpenStep:
        recorder = self._recorder
        recorder.end_step()
        if mode is modes.TRAIN and recorder.stop_reason is not None:
            raise StopTraining(recorder.stop_reason)
        step = recorder.begin_step(mode)
        self._forget_step(is_training=mode is modes.TRAIN)
        self._on_begin(step)
        return step

    def step_for_forward(self, call: Hashable, is_recorded: bool) -> OpenStep | None:
        """The step that a forward pass is part of; None for one that is only an aside.

        `call` tells apart the models, and the devices of one.
        """
        recorder = self._recorder
        step, fixed = recorder.step, recorder.fixed_mode
        self.has_seen_training |= is_recorded
        if recorder.manual:
            return step
        if step is not None and fixed not in (None, step.mode):
            step = None
        is_repeat = call in self._calls
        if is_recorded and fixed not in (modes.EVAL, modes.PREDICT):
            step = self._training_step(step, is_repeat)
        elif fixed is modes.TRAIN or (step and self.is_training and step.finished_at is None):
            return None
        elif step is None or self.is_training or is_repeat:
            step = self.begin(modes.EVAL)
        self._calls.add(call)
        return step

    def _training_step(self, step: OpenStep | None, is_repeat: bool) -> OpenStep:
        if step is None:
            return self.begin(modes.TRAIN)
        if self.is_training:
            return step if step.finished_at is None else self.begin(modes.TRAIN)
        if is_repeat or self._has_loss or self._recorder.fixed_mode or step.sent:
            return self.begin(modes.TRAIN)
        # What looked like evaluation was another model's work for this step, such as a teacher's.
        self._recorder.correct_mode(modes.TRAIN)
        step.finished_at, self.is_training = None, True
        self._on_begin(step)
        return step

    def forward_done(self, was_loss: bool) -> None:
        self._has_loss |= was_loss
        if not self.is_training and not self._recorder.manual:
            self._recorder.finish_step()

    def step_for_update(self, trainer: gluon.Trainer | None) -> OpenStep:
        step = self._recorder.step
        if step is not None and self._recorder.manual:
            return step
        if step is None or not self.is_training:
            return self.begin(modes.TRAIN)
        if id(trainer) in self._updated:
            self._idle |= self._trainers() - self._updated
            return self.begin(modes.TRAIN)
        return step

    def update_done(self, trainer: gluon.Trainer | None) -> None:
        self._updated.add(id(trainer))
        self._idle.discard(id(trainer))
        if not self._recorder.manual and self._trainers() - self._idle <= self._updated:
            self._recorder.finish_step()

    @property
    def has_trainer_updated(self) -> bool:
        """Whether one has in the open step."""
        return bool(self._updated - {id(None)})

    def _trainers(self) -> set[int]:
        return set(map(id, self._models.trainers()))
