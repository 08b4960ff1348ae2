"""What a callback can see by itself, for a step function that cannot be stood in for."""

import contextlib
from collections.abc import Mapping
from typing import Any

import keras

from smhook.adapter import Kind, Mode
from smhook_tf.fit.runner import VERBS, runs_plain_steps
from smhook_tf.fit.running_loss import EmptiedState, MeanDifference, OverheardMean, loss_tracker
from smhook_tf.graphs.choice import INNER_KINDS
from smhook_tf.steps.capture import StepCapture
from smhook_tf.steps.ending import end_step
from smhook_tf.steps.recording import Recording
from smhook_tf.watching.seen import Role
from smhook_tf.watching.watch import unwatched

_UNSEEN = (INNER_KINDS - {Kind.PREDICTION}) | {Kind.BATCH, Kind.LABEL}


class OutsideView:
    """Weights, updates, the optimizer, metrics, the loss, and what `predict` returns."""

    def __init__(self, recording: Recording, mode: Mode, why: str) -> None:
        self._recording, self._mode, self._why = recording, mode, why
        self._capture: StepCapture | None = None
        self._witness: OverheardMean | EmptiedState | None = None
        self._difference: MeanDifference | None = None
        self._running = contextlib.ExitStack()

    def before_batch(self, model: Any) -> None:
        recorder = self._recording.recorder
        self.abandon()
        capture = self._capture = StepCapture(self._recording, self._mode)
        kinds = capture.step.plan.kinds
        if kinds & _UNSEEN:
            recorder.notice(
                "callback only",
                f"Gradients, the batch and layers' inputs and outputs are not stored: {self._why}. "
                "Weights, updates, optimizer variables, metrics and the loss are.",
                unseen=_UNSEEN,
            )
        if model.steps_per_execution > 1:
            message = "Each block of steps_per_execution batches is recorded as one step"
            recorder.notice("blocks", f"{message}: {self._why}.", unseen=[Kind.LOSS])
        capture.model(model)
        if self._mode is Mode.TRAIN and model.optimizer is not None:
            capture.before_update(model.optimizer, model.trainable_variables, is_compiled=False)
        wants_loss = Kind.LOSS in kinds and self._mode is not Mode.PREDICT
        tracker = loss_tracker(model) if wants_loss else None
        self._difference = tracker and MeanDifference(tracker)
        self._witness = tracker and self._witness_of(model, tracker)
        if self._witness is not None:
            self._running.callback(self._witness.patches.undo)
        self._running.enter_context(unwatched())

    def after_batch(self, model: Any, logs: Mapping[str, Any]) -> None:
        self._running.close()
        capture, self._capture = self._capture, None
        if capture is None:
            return
        if self._mode is Mode.PREDICT:
            self._predictions(capture, model, keras.tree.flatten(logs.get("outputs")))
        else:
            capture.metrics(logs)
            loss = self._own_loss()
            if loss is not None or "loss" in logs:
                capture.add_loss(float(logs["loss"]) if loss is None else loss)
        for optimizer in capture.updates:
            capture.after_update(optimizer)
        capture.finish()
        if end_step(self._recording.recorder) is not None:
            model.stop_training = True

    def abandon(self) -> None:
        """Forget a batch that began and never came, as at the end of data of unknown length."""
        self._running.close()
        if self._capture is not None and self._capture.step is self._recording.recorder.step:
            self._recording.recorder.discard_step()
        self._capture = None

    def _witness_of(self, model: Any, tracker: Any) -> OverheardMean | EmptiedState | None:
        if keras.backend.backend() != "jax":
            return OverheardMean(model, tracker)
        # Only then is the mean sure to end as it would have, and no other figure to rest on it.
        if runs_plain_steps(model, self._mode) and model.steps_per_execution == 1:
            return EmptiedState(model, tracker, f"{VERBS[self._mode]}_function")
        return None

    def _own_loss(self) -> float | None:
        if self._witness and (loss := self._witness.loss()) is not None:
            return loss
        if not self._difference or (found := self._difference.since()) is None:
            return None
        loss, rounding = found
        if rounding > 0.01 * abs(loss):
            self._recording.recorder.notice(
                "rounded loss",
                "`loss` may be over 1% off: it is worked out from Keras's total for the epoch, "
                f"which is far larger, as {self._why}.",
                unseen=[Kind.LOSS],
                with_hook="hook.record_loss stores an exact one.",
            )
        return loss

    def _predictions(self, capture: StepCapture, model: Any, outputs: list[Any]) -> None:
        if Kind.PREDICTION in capture.step.plan.kinds:
            names = self._recording.names
            names.place(model, model)
            entries = [names.tensor(model, Role.OUTPUT, index) for index in range(len(outputs))]
            capture.step.capture(entries, outputs)
