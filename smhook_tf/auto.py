"""Attaching a hook to an unchanged Keras script, for `smhook run`."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import keras

from smhook.adapter import Adapter, HookFactory
from smhook_tf.hook import KerasHook
from smhook_tf.patching import wrap_method


def auto_attach(make_hook: HookFactory) -> Callable[[], None]:
    """Add the hook to the callbacks of `fit`, and of `evaluate` and `predict` once it exists."""
    hooks: list[KerasHook] = []

    def with_hook(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            call = inspect.signature(method).bind(*args, **kwargs)
        except TypeError:
            return method(*args, **kwargs)
        given: Any = call.arguments.get("callbacks")
        is_container = isinstance(given, keras.callbacks.CallbackList)
        callbacks = given.callbacks if is_container else keras.tree.flatten(given or [])
        if any(isinstance(each, KerasHook) for each in callbacks):
            return method(*args, **kwargs)
        if method.__name__ == "fit":
            hooks[:] = filter(None, [make_hook(KerasHook)])
        if hooks and is_container:
            hooks[0].set_model(args[0])
            given.callbacks.append(hooks[0])
        elif hooks:
            call.arguments["callbacks"] = [*callbacks, *hooks]
        return method(*call.args, **call.kwargs)

    undo = contextlib.ExitStack()
    for name in ("fit", "evaluate", "predict"):
        undo.callback(wrap_method(keras.Model, name, with_hook))
    return undo.close


adapter = Adapter(KerasHook, auto_attach)
