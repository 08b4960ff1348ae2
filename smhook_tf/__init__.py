"""smhook for Keras 3 and TensorFlow: `model.fit(..., callbacks=[KerasHook(out_dir)])`."""

import importlib.util
from typing import TYPE_CHECKING, Any

from smhook.adapter import require, smdebug_names
from smhook.adapter.smdebug_names import *

try:
    require("keras", "Keras")
except ImportError:  # TensorFlow is its default backend
    require("tensorflow", "TensorFlow")
    raise

from smhook_tf.hook import KerasHook as KerasHook
from smhook_tf.hook import get_hook as get_hook

_OF_SESSIONS = ("EstimatorHook", "SessionHook")


def __getattr__(name: str) -> Any:
    """Only these need TensorFlow whatever Keras runs on."""
    if name not in _OF_SESSIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("tensorflow", "TensorFlow")
    return getattr(importlib.import_module("smhook_tf.v1.session"), name)


if not TYPE_CHECKING:
    __all__ = ["KerasHook", "get_hook", *smdebug_names.__all__]
    __all__ += _OF_SESSIONS if importlib.util.find_spec("tensorflow") else ()
