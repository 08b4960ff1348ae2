"""Ending a step, and acting on a rule's request to stop."""

from smhook.adapter import Recorder
from smhook.model.mode import Mode
from smhook_tf.watching.cluster import Stopper


class StepEnder:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._stopper = Stopper(recorder)

    def end(self) -> str | None:
        """Mark the open step as done. Gives the reason if training must end with it.

        It is left open for values saved after it, unless the rules' verdict is needed at once.
        """
        recorder = self._recorder
        step = recorder.step
        recorder.finish_step()
        if step is None or not recorder.settings.may_stop:
            return None
        recorder.end_step()
        return self._stopper.after_training_step() if step.mode is Mode.TRAIN else None
