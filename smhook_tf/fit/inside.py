"""One batch of Keras on JAX or on PyTorch, recorded as it is on TensorFlow."""

import functools
from collections.abc import Mapping
from typing import Any

import keras

from smhook.adapter import Function, Kind, Mode
from smhook_tf import _private, optimizers
from smhook_tf.fit.runner import VERBS
from smhook_tf.framework import BACKEND
from smhook_tf.graphs.choice import INNER_KINDS
from smhook_tf.steps.capture import StepCapture
from smhook_tf.steps.ending import end_step, runs_as_one
from smhook_tf.steps.recording import Recording
from smhook_tf.tensors.backend import array_of, tensors_in
from smhook_tf.watching.autograph import new_patches
from smhook_tf.watching.seen import NUMBERS, Role, SeenTensor, with_role
from smhook_tf.watching.watch import Watch


def why_not_inside(model: Any) -> str | None:
    if BACKEND not in ("jax", "torch") or _private.uses_nnx():
        return "the hook cannot see inside a step on this backend of Keras"
    if model.steps_per_execution > 1:
        return f"Keras runs several batches in one call on {BACKEND}"
    if BACKEND == "torch" and model.jit_compile and not model.run_eagerly:
        return "torch.compile hides them"
    return None


class InsideView:
    """Variables are read in Keras's events, since on JAX the model has none while a step runs."""

    def __init__(self, recording: Recording, model: Any, mode: Mode, function: Any) -> None:
        runs_as_one(recording.profiler)
        self._recording, self._model, self._mode = recording, model, mode
        #: How many batches an epoch has, where Keras knows.
        self.batches: int | None = None
        self._run: Function = self._watch_eagerly
        if BACKEND == "jax":
            from smhook_tf.fit.on_jax import TracedStep

            self._run = TracedStep(recording.recorder, model, mode).run
        self._patches = new_patches()
        self._capture: StepCapture | None = None
        self._batch: Any = None
        self._seen: list[SeenTensor] = []
        self._carried: list[SeenTensor] = []

    def before_batch(self) -> None:
        model, recording, is_full = self._model, self._recording, False
        optimizer = model.optimizer if self._mode is Mode.TRAIN else None
        # A batch whose gradients Keras only accumulates is a part of the next step.
        if optimizer is None or optimizers.will_update(optimizer):
            capture = self._capture = StepCapture(recording, self._mode)
            capture.model(model)
            if optimizer is not None:
                capture.before_update(optimizer, model.trainable_variables, is_compiled=False)
            is_full = bool(capture.step.plan.kinds & INNER_KINDS) or recording.traces_incidents
            # Only the gradients themselves give the norm of their sum.
            is_full |= capture.step.plan.health and any(
                x.batches > 1 for x in capture.updates.values()
            )
        around = functools.partial(self._around, is_full)
        self._patches.wrap(model, f"{VERBS[self._mode]}_function", around)

    def after_batch(self, logs: Mapping[str, Any]) -> None:
        self._patches.undo()
        capture, batch, seen = self._capture, self._batch, self._seen
        self._capture, self._batch, self._seen = None, None, []
        if capture is None:
            self._carried += with_role(seen, Role.TRACKED_LOSS)
            return
        getattr(self._model, "state_sync", lambda: None)()
        kinds, add_batch = capture.step.plan.kinds, None
        if self._recording.writes and kinds:
            on_host = [x if x.value is None else x.holding(array_of(x.value)) for x in seen]
            capture.add([*self._carried, *on_host], roots_are_models=False)
            if self._mode is not Mode.PREDICT:
                capture.metrics(logs)
            if capture.loss is None and "loss" in logs:
                capture.add_loss(optimizers.number(logs["loss"]))
            for optimizer in capture.updates:
                capture.after_update(optimizer)
            add_batch = functools.partial(self._add_batch, capture, batch)
            if kinds & {Kind.BATCH, Kind.LABEL}:
                add_batch()
                add_batch = None
        self._carried = []
        capture.finish(add_batch)
        if end_step(self._recording.recorder) is not None:
            self._model.stop_training = True

    def abandon(self) -> None:
        """Forget a batch that began and never came, as at the end of data of unknown length."""
        self._patches.undo()
        capture, self._capture = self._capture, None
        if capture is not None and capture.step is self._recording.recorder.step:
            self._recording.recorder.discard_step()

    def _around(self, is_full: bool, function: Function, *args: Any) -> Any:
        self._patches.undo()
        result, self._batch, self._seen = self._run(is_full, function, *args)
        return result

    def _watch_eagerly(self, is_full: bool, function: Function, data: Any) -> tuple[Any, Any, Any]:
        watch, data = Watch(self._recording.recorder), list(data)
        with watch.everything(sees_layers=is_full):
            result = function(data)
        return result, data[0], [x for x in watch.take() if is_full or x.role in NUMBERS]

    def _add_batch(self, capture: StepCapture, batch: Any) -> None:
        sides = keras.utils.unpack_x_y_sample_weight(batch)[:2]
        inputs, labels = ([array_of(x) for x in tensors_in(side)] for side in sides)
        capture.batch(self._model, inputs, labels, self.batches)
