"""The hook for Keras: a callback for `fit`, and wrappers for loops of one's own."""

import contextlib
import functools
import itertools
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from traceback import walk_stack
from types import FrameType
from typing import Any, TypeVar

import keras

from smhook.adapter import (
    Backend,
    Kind,
    Mode,
    OpenStep,
    Worker,
    as_mode,
    choice,
    current_hook,
    live_instances,
    running_in,
    users_line,
)
from smhook.exceptions import ConfigError
from smhook_tf import _private
from smhook_tf.base import TensorFlowHook
from smhook_tf.fit.callback import Calls
from smhook_tf.fit.on_batch import OnBatch
from smhook_tf.framework import tf
from smhook_tf.loops.loop import Loop
from smhook_tf.loops.step_function import StepFunction
from smhook_tf.loops.taps import Taps
from smhook_tf.optimizers import batches_per_update
from smhook_tf.steps.names import path_of
from smhook_tf.steps.recording import Recording
from smhook_tf.tensors.backend import KerasVariable, keras_backend
from smhook_tf.trainee import KerasTrainee
from smhook_tf.watching.autograph import as_written
from smhook_tf.watching.cluster import worker_of

T = TypeVar("T")
Logs = Mapping[str, Any] | None

_LAYER_IN_A_MESSAGE = re.compile(r"""[Ll]ayer ["'](\S+?)["']|at node (?!gradient)\S*?/(\w+)/\w+ """)


class KerasHook(TensorFlowHook, keras.callbacks.Callback):
    """Give it to `fit`, `evaluate` or `predict` as a callback. docs/keras.md has the rest."""

    how_to_attach = "pass the hook in `callbacks=[hook]`, or use wrap_tape or wrap_step in a loop"

    def _setup(self) -> None:
        super()._setup()
        keras.callbacks.Callback.__init__(self)
        recorder = self.recorder
        self._recording = Recording(recorder, self._profiler)
        self._calls, self._loop = Calls(self._recording), Loop(self._recording)
        self._on_batch = OnBatch(self._recording, self._calls)
        self._taps = Taps(self._recording, self._loop)
        self._strategy = tf.distribute.get_strategy()
        self._trainee = KerasTrainee(self._loop.models, self._recording.wrapped_optimizers)
        self._training.trainee = self._trainee
        #: The frame of the `fit` that is under way: an exception leaves it without a word.
        self._fit_frame: FrameType | None = None
        self._mode_set_aside: Mode | None = None
        self._before_batch = recorder.guard("beginning a batch", self._calls.before_batch)
        self._after_batch = recorder.guard("ending a batch", self._calls.after_batch)

    def _backend(self) -> Backend:
        return keras_backend()

    def _framework_worker(self) -> Worker | None:
        owners = [self._model, *self._loop.models, *self._recording.wrapped_optimizers]
        strategies = [getattr(x, "distribute_strategy", None) for x in owners]
        strategies += [getattr(x, _private.STRATEGY, None) for x in owners]
        strategies += [tf.distribute.get_strategy(), self._strategy]
        return next(filter(None, map(worker_of, filter(None, strategies))), None)

    def _show_model(self, step: OpenStep) -> None:
        names = self._recording.names
        weights = {
            names.variable(x): x
            for model in self._trainee.models
            for x in model.weights
            if names.knows(x)
        }
        step.capture(weights, weights.values())

    def _detach(self) -> None:
        self._on_batch.detach()
        self._calls.detach()
        self._taps.detach()
        self._loop.detach()
        self._trainee.fitted = self._fit_frame = None

    def _locate_failure(self, error: BaseException) -> Mapping[str, Any]:
        """Keras takes its own frames out of a traceback, and names the layer in the message."""
        owners = running_in(error)
        names = [x.name for x in owners if isinstance(x, keras.Layer) and not hasattr(x, "layers")]
        if named := _LAYER_IN_A_MESSAGE.search(str(error)):
            names.append(named[1] or named[2])
        is_forward = names or ".call()" in str(error)
        return {"phase": "forward", "layer": names[-1] if names else None} if is_forward else {}

    @property
    def _is_fitting(self) -> bool:
        return any(frame is self._fit_frame for frame, _ in walk_stack(sys._getframe()))

    def _begin_fit(self, model: Any) -> None:
        """Another model, or other weights in the same one, begin the next training."""
        self._take_over(model)
        fitted, was_registered = self._trainee.fitted, model in self._on_batch.followed
        if self._training.steps and fitted is not None:
            is_reset = fitted is model and self._training.was_reset()
            if is_reset or fitted is not model:
                params = self.params
                self._begin_next_training()
                self._is_known_new = is_reset or self._once_held.get(id(model)) is not model
                self.set_model(model)
                self.set_params(params)
                if was_registered:
                    self.register_model(model)
        self._trainee.fitted = self._once_held[id(model)] = model

    def _begin_loop(self) -> None:
        """A new optimizer is about to train. With a new model, that may be the next training."""
        known = {id(x) for model in self._loop.models for x in model.weights}
        unseen = [x for x in live_instances(keras.Model) if known.isdisjoint(map(id, x.weights))]
        if any(self._once_held.get(id(x)) is not x for x in unseen) or self._training.was_reset():
            self._once_held.update({id(x): x for x in (*unseen, *self._loop.models)})
            self._begin_next_training(rejoin=lambda: None)

    def _before_batch_of(self, model: Any) -> None:
        """For `train_on_batch`, whose loop may train several models in turn."""
        if self._training.steps > 1 and model is not self._trainee.fitted:
            self._begin_next_training(functools.partial(self._follow_batches, model))
        self._follow_batches(model)

    def _follow_batches(self, model: Any) -> None:
        self._hold(model)
        if self._trainee.fitted is None:
            self._trainee.fitted = model

    def __deepcopy__(self, memo: object) -> "KerasHook":
        """Tuners copy their callbacks for each trial; there is still one run."""
        return self

    # Loops of one's own

    def register_model(self, model: T) -> T:
        """Record its `train_on_batch` and the like, and its weights even if no call is seen."""
        if not isinstance(model, keras.Layer):
            raise ConfigError(f"register_model takes a Keras model, not {type(model).__name__}.")
        if self.recorder.active and id(model) not in self._given:
            self._take_over(model)
            is_new = model not in self._loop.models and model is not self._trainee.fitted
            if is_new and self._training.steps and model.trainable and not self.recorder.manual:
                self._begin_next_training(functools.partial(self._add_model, model))
        return self._add_model(model)

    def _add_model(self, model: T) -> T:
        self._hold(model)
        self._loop.register(model)
        if isinstance(model, keras.Model) and self.recorder.active:
            self._on_batch.follow(model)
        return model

    def wrap_optimizer(self, optimizer: T) -> T:
        """Follow this optimizer's updates, and return it. Wrap each one that the loop uses."""
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            raise ConfigError(
                f"wrap_optimizer takes a Keras 3 optimizer, not {type(optimizer).__name__}."
            )
        if self.recorder.active:
            self._take_over(optimizer)
            self._given.add(id(optimizer))
            self._taps.wrap_optimizer(optimizer)
        return optimizer

    @as_written
    def wrap_tape(self, tape: T) -> T:
        """Record the pass that this `tf.GradientTape` will see, and return the tape."""
        if not isinstance(tape, tf.GradientTape):
            raise ConfigError(f"wrap_tape takes a tf.GradientTape, not {type(tape).__name__}.")
        if self.recorder.active:
            self._taps.wrap_tape(tape)
        return tape

    def wrap_step(
        self, function: Callable[..., T], mode: Mode | str | None = None
    ) -> Callable[..., T]:
        """Record the calls of a `tf.function` that runs one step. It needs no other wrapping.

        Without `mode`, one that takes gradients is a TRAIN step, and any other an EVAL step.
        """
        if not isinstance(function, tf.types.experimental.PolymorphicFunction):
            raise ConfigError(
                f"wrap_step takes a tf.function, not {type(function).__name__}: put it above "
                "@tf.function. In an eager loop, use wrap_tape or `with hook.step():`."
            )
        make = self.recorder.guard("wrapping a step", StepFunction)
        wrapped = make(self._recording, self._loop, function, as_mode(mode) if mode else None)
        return wrapped or function

    @contextlib.contextmanager
    def step(self, mode: Mode | str = Mode.TRAIN) -> Iterator[None]:
        """Make the block one step. Eager code in it is recorded with no other wrapping."""
        is_outermost = not self.recorder.manual
        try:
            with super().step(mode):
                yield
        finally:
            if is_outermost:
                self._taps.leave_block()

    def _begin_manual_step(self, mode: Mode) -> None:
        self._taps.begin_block(mode)

    def _end_manual_step(self) -> None:
        self._taps.end_block()
        self.recorder.end_step()

    # Values from the user

    def add_to_collection(self, collection_name: str, variable: Any) -> None:
        """Save a variable, or a layer's outputs, with this collection."""
        collection = self.get_collection(collection_name)
        if isinstance(variable, keras.Layer):
            collection.add_keras_layer(variable)
        elif isinstance(variable, KerasVariable | tf.Variable):
            self._recording.extra_variables.append(variable)
            collection.add_tensor_name(path_of(variable))
        else:
            raise ConfigError(
                f"add_to_collection takes a variable or a layer, not {type(variable).__name__}. "
                "For a value, use save_tensor."
            )

    @as_written
    def record_loss(self, loss: Any) -> None:
        self._taps.give("loss", super().record_loss, loss)

    @as_written
    def _save(self, name: str, kind: Kind, value: Any, collections: Iterable[str]) -> None:
        save = super()._save
        self._taps.give(name, lambda given: save(name, kind, given, collections), value)

    # Keras's events. Overriding the batch events also keeps Keras from sending them on a thread.

    def on_train_begin(self, logs: Logs = None) -> None:
        self.recorder.guard("beginning a fit", self._begin_fit)(self.model)
        frames = (frame for frame, _ in walk_stack(sys._getframe(1)))
        self._fit_frame = next(x for x in frames if not x.f_code.co_name.startswith("on_train_"))
        self.recorder.stop_reason = None
        epoch = (self.params or {}).get("steps")
        self._recording.health.new_fit = {"line": users_line(), "epoch": epoch}

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        params = self.params or {}
        if epoch + 1 == params.get("epochs") and params.get("steps"):
            self.recorder.guard("planning the last look", self._look_at_last_of)(params["steps"])

    def _look_at_last_of(self, batches: int) -> None:
        if updates := batches // batches_per_update(self.model.optimizer):
            self.recorder.ensure_started()
            self.recorder.look_closely(1, after=updates - 1)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._before_batch(self.model, Mode.TRAIN, (self.params or {}).get("steps"))

    def on_test_begin(self, logs: Logs = None) -> None:
        """smdebug scripts call `set_mode(TRAIN)` before `fit`; its validation is still EVAL."""
        frames = (frame for frame, _ in walk_stack(sys._getframe()))
        inside = itertools.takewhile(lambda frame: frame is not self._fit_frame, frames)
        is_a_callbacks = any(re.match("on_(epoch|train)_", x.f_code.co_name) for x in inside)
        self._recording.health.is_validating = self._is_fitting and not is_a_callbacks
        if self._is_fitting and self.recorder.fixed_mode is Mode.TRAIN:
            self._mode_set_aside, self.recorder.fixed_mode = Mode.TRAIN, None

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._before_batch(self.model, Mode.EVAL, None)

    def on_predict_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._before_batch(self.model, Mode.PREDICT, None)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._calls.awaits_logs:
            self._after_batch(logs or {})

    on_test_batch_end = on_predict_batch_end = on_train_batch_end

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._calls.restore()
        # Found during validation.
        if self.recorder.stop_reason is not None:
            self.model.stop_training = True

    def on_train_end(self, logs: Logs = None) -> None:
        self._fit_frame = None
        self.on_test_end()

    def on_test_end(self, logs: Logs = None) -> None:
        """When Keras returns to the user, what it ran can be read."""
        self._calls.restore()
        self._recording.health.is_validating = False
        if self._mode_set_aside is not None:
            self.recorder.fixed_mode, self._mode_set_aside = self._mode_set_aside, None
        if not self._is_fitting:
            self.recorder.guard("ending a step", self.recorder.end_step)()
            self.flush()

    on_predict_end = on_test_end


def get_hook(
    hook_type: str | None = None,
    json_config_path: str | os.PathLike[str] | None = None,
    create_if_not_exists: bool = True,
) -> Any:
    """smdebug's: this process's hook; else one made from the configuration; else None."""
    kind = choice("hook_type", hook_type or "keras", ("keras", "session", "estimator"))
    chosen = KerasHook if kind == "keras" else pkgutil.resolve_name("smhook_tf:SessionHook")
    return current_hook(chosen, json_config_path, create_if_not_exists)
