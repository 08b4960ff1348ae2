"""Finding the steps of a loop that the user wrote, from its passes and updates."""

from collections.abc import Collection, Sequence
from typing import Any

import keras

from smhook.adapter import Kind, Listener, Mode, OpenStep
from smhook.exceptions import StopTraining
from smhook_tf import optimizers
from smhook_tf.graphs.choice import INNER_KINDS
from smhook_tf.steps.capture import StepCapture
from smhook_tf.steps.ending import end_step
from smhook_tf.steps.recording import Recording
from smhook_tf.watching.seen import SeenTensor

_OF_A_PASS = INNER_KINDS | {Kind.BATCH, Kind.LABEL}


class Loop(Listener):
    """A training step lasts until every optimizer has been applied, or one is applied again.

    Passes before an update are its micro-batches. With no optimizer in sight, each is a step.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._recorder = recording.recorder
        self._capture: StepCapture | None = None
        self._is_complete = False
        #: The models seen so far: their weights are taken as each step begins.
        self.models: list[Any] = []
        recording.recorder.listeners.add([self])

    @property
    def capture(self) -> StepCapture | None:
        """The open step, if it is this loop's."""
        capture = self._capture
        return capture if capture is not None and capture.step is self._recorder.step else None

    def register(self, model: Any) -> None:
        # A layer with no variables may have been made for this one call.
        if model not in self.models and (isinstance(model, keras.Model) or model.weights):
            self.models.append(model)

    def begin(self, mode: Mode) -> StepCapture:
        capture = StepCapture(self._recording, mode)
        self._capture, self._is_complete = capture, False
        for model in self.models:
            capture.model(model)
        return capture

    def begin_pass(self, mode: Mode, applies: Collection[Any] = ()) -> StepCapture:
        """The step of a pass that is about to run, and will apply these optimizers."""
        capture = self.capture
        if capture is not None and self._recorder.manual:
            return capture
        if capture is None or mode is not Mode.TRAIN or capture.inferred_mode is not mode:
            return self.begin(mode)
        if applies:
            is_over = any(optimizer in capture.updates for optimizer in applies)
            is_over = is_over or (self._is_complete and not capture.updates)
        else:
            is_over = self._is_complete
        return self.begin(mode) if is_over else capture

    def wants_tensors(self) -> bool:
        """Whether the pass now running should show more than its loss."""
        capture = self.capture
        if capture is None or not self._recording.writes:
            return False
        # After an update, the pass may turn out to be the next step's.
        plans = [capture.step.plan, *([self._recorder.peek(Mode.TRAIN)] if capture.updates else [])]
        return self._recording.traces_incidents or any(plan.kinds & _OF_A_PASS for plan in plans)

    def before_update(self, optimizer: Any, variables: Sequence[Any], is_compiled: bool) -> bool:
        """Whether the optimizer will update, and not just accumulate."""
        if not optimizers.will_update(optimizer):
            return False
        capture = self.begin_pass(Mode.TRAIN, [optimizer])
        capture.before_update(optimizer, variables, is_compiled)
        return True

    def end_pass(
        self, seen_tensors: Sequence[SeenTensor], applied: Collection[Any], goes_on: bool
    ) -> None:
        """Store a pass. `goes_on` if more passes must follow before the step is complete."""
        capture = self.capture
        if capture is None:
            return
        if self._recording.writes:
            capture.add(seen_tensors, roots_are_models=True)
            for optimizer in applied:
                capture.after_update(optimizer)
        for model in capture.models:
            self.register(model)
        awaited = [x for x in self._recording.wrapped_optimizers if x not in capture.updates]
        if not self._recorder.manual and not goes_on and not (applied and awaited):
            self.complete()

    def complete(self) -> None:
        capture = self.capture
        if capture is None:
            return
        self._is_complete = True
        capture.store_loss()
        reason = end_step(self._recorder)
        if reason is not None:
            raise StopTraining(reason)

    def step_ending(self, step: OpenStep) -> None:
        """Until now, another optimizer or tape could still have joined the step."""
        if self._capture is not None and self._capture.step is step:
            self._capture.finish()
            self._capture = None

    def detach(self) -> None:
        self.models.clear()
