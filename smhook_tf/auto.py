"""Attaching a hook to an unchanged Keras script, for `smhook run`."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from smhook.adapter import Adapter, Function, HookFactory, Mode
from smhook_tf.fit.runner import VERBS
from smhook_tf.framework import ON_TENSORFLOW, tf
from smhook_tf.hook import KerasHook
from smhook_tf.watching.autograph import new_patches


class _Finder:
    """Training makes the hook. Evaluation and prediction are recorded once it exists."""

    def __init__(self, make_hook: HookFactory) -> None:
        self._make_hook = make_hook
        self._hook: KerasHook | None = None
        self._has_optimizer = self._has_new_optimizer = False
        #: Once Keras has run the training, a tape is taken to serve something else, as Grad-CAM.
        self._keras_trains = False
        self._has_loop = False
        self._inner_optimizers: set[int] = set()

    def attach(self) -> Callable[[], None]:
        patches = new_patches()
        patches.wrap(keras.optimizers.Optimizer, "__init__", self._make_optimizer)
        if ON_TENSORFLOW:
            patches.wrap(tf.GradientTape, "__init__", self._make_tape)
        for name in ("fit", "evaluate", "predict"):
            patches.wrap(keras.Model, name, self._with_callback)
        for mode, verb in VERBS.items():
            patches.wrap(keras.Model, f"{verb}_on_batch", functools.partial(self._on_batch, mode))
        for kind in (keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer):
            for name in ("apply", "scale_loss"):
                patches.wrap(kind, name, functools.partial(self._use_optimizer, name))
        return patches.undo

    def _begin_training(self) -> KerasHook | None:
        """None if the script has a hook of its own."""
        with tf.init_scope() if ON_TENSORFLOW else contextlib.nullcontext():
            hook: KerasHook | None = self._make_hook(KerasHook)
        self._hook = hook
        return hook

    def _with_callback(self, method: Function, /, *args: Any, **kwargs: Any) -> Any:
        try:
            call = inspect.signature(method).bind(*args, **kwargs)
        except TypeError:
            return method(*args, **kwargs)
        self._keras_trains |= method.__name__ == "fit"
        given: Any = call.arguments.get("callbacks")
        is_container = isinstance(given, keras.callbacks.CallbackList)
        callbacks = given.callbacks if is_container else keras.tree.flatten(given or [])
        if any(isinstance(each, KerasHook) for each in callbacks):
            return method(*args, **kwargs)
        hook = self._begin_training() if method.__name__ == "fit" else self._hook
        if hook is not None and is_container:
            hook.set_model(args[0])
            given.callbacks.append(hook)
        elif hook is not None:
            call.arguments["callbacks"] = [*callbacks, hook]
        return method(*call.args, **call.kwargs)

    def _on_batch(
        self, mode: Mode, method: Function, model: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._keras_trains |= mode is Mode.TRAIN
        hook = self._begin_training() if mode is Mode.TRAIN else self._hook
        if hook is None:
            return method(model, *args, **kwargs)
        if mode is Mode.TRAIN and not hook._has(model):
            hook.recorder.guard("placing a model", hook._before_batch_of)(model)
        # The hook that has the model may be that of the training before.
        return (hook._has(model) or hook)._on_batch.run(model, mode, method, model, *args, **kwargs)

    # A loop of the script's own

    def _make_optimizer(self, make: Function, /, *args: Any, **kwargs: Any) -> None:
        make(*args, **kwargs)
        self._has_optimizer = True
        hook = self._hook if self._has_loop else None
        if hook is not None and hook._training.steps and tf.executing_eagerly():
            self._has_new_optimizer = True

    def _make_tape(self, make: Function, tape: Any, /, *args: Any, **kwargs: Any) -> None:
        make(tape, *args, **kwargs)
        may_train = self._has_loop or (self._has_optimizer and not self._keras_trains)
        if may_train and (hook := self._begin_training()) is not None:
            if self._has_new_optimizer and tf.executing_eagerly():
                self._has_new_optimizer = False
                hook.recorder.guard("beginning a loop", hook._begin_loop)()
            self._has_loop = True
            hook._recording.expect_optimizer()
            hook.wrap_tape(tape)

    def _use_optimizer(
        self, name: str, method: Function, optimizer: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        hook = self._hook if self._has_loop else None
        is_known = name in vars(optimizer) or id(optimizer) in self._inner_optimizers
        if hook is None or is_known or not hook.recorder.active:
            return method(optimizer, *args, **kwargs)
        self._inner_optimizers.add(id(getattr(optimizer, "inner_optimizer", None)))
        return getattr(hook.wrap_optimizer(optimizer), name)(*args, **kwargs)


adapter = Adapter(KerasHook, lambda make_hook: _Finder(make_hook).attach())
