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
from smhook_tf.steps.ending import end_step, runs_as_one
from smhook_tf.steps.recording import Recording
from smhook_tf.watching.autograph import new_patches
from smhook_tf.watching.seen import Role
from smhook_tf.watching.watch import unwatched

_UNSEEN = (INNER_KINDS - {Kind.PREDICTION}) | {Kind.BATCH, Kind.LABEL}


class OutsideView:
    """One batch's weights, updates, optimizer, metrics and loss, and what `predict` returns."""

    def __init__(self, recording: Recording, model: Any, mode: Mode, why: str) -> None:
        runs_as_one(recording.profiler)
        self._recording, self._model, self._mode, self._why = recording, model, mode, why
        self._capture = StepCapture(recording, mode)
        self._witness: OverheardMean | EmptiedState | None = None
        self._difference: MeanDifference | None = None
        self._running = contextlib.ExitStack()

    def before_batch(self) -> None:
        recorder, model, capture = self._recording.recorder, self._model, self._capture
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
        if wants_loss and (tracker := loss_tracker(model)) is not None:
            self._difference = MeanDifference(tracker)
            self._witness = self._witness_of(tracker)
        self._running.enter_context(unwatched())

    def after_batch(self, logs: Mapping[str, Any]) -> None:
        self._running.close()
        getattr(self._model, "state_sync", lambda: None)()  # on JAX
        capture = self._capture
        if self._mode is Mode.PREDICT:
            self._predictions(keras.tree.flatten(logs.get("outputs")))
        else:
            capture.metrics(logs)
            loss = self._own_loss()
            if loss is not None or "loss" in logs:
                capture.add_loss(float(logs["loss"]) if loss is None else loss)
        for optimizer in capture.updates:
            capture.after_update(optimizer)
        capture.finish()
        if end_step(self._recording.recorder) is not None:
            self._model.stop_training = True

    def abandon(self) -> None:
        """Forget a batch that began and never came, as at the end of data of unknown length."""
        self._running.close()
        if self._capture.step is self._recording.recorder.step:
            self._recording.recorder.discard_step()

    def _witness_of(self, tracker: Any) -> OverheardMean | EmptiedState | None:
        model, patches = self._model, self._running.enter_context(new_patches())
        if keras.backend.backend() != "jax":
            return OverheardMean(patches, model, tracker)
        # Only then is the mean sure to end as it would have, and no other figure to rest on it.
        if runs_plain_steps(model, self._mode) and model.steps_per_execution == 1:
            return EmptiedState(patches, model, tracker, f"{VERBS[self._mode]}_function")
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

    def _predictions(self, outputs: list[Any]) -> None:
        step, names, model = self._capture.step, self._recording.names, self._model
        if Kind.PREDICTION in step.plan.kinds:
            names.place(model, model)
            entries = [names.tensor(model, Role.OUTPUT, index) for index in range(len(outputs))]
            step.capture(entries, outputs)
