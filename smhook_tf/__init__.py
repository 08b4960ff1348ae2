"""smhook for Keras 3 and TensorFlow: `model.fit(..., callbacks=[KerasHook(out_dir)])`."""

from smhook import (
    Collection,
    CollectionKeys,
    ReductionConfig,
    SaveConfig,
    SaveConfigMode,
    create_trial,
    modes,
)
from smhook.adapter import require

require("tensorflow", "TensorFlow")

from smhook_tf.hook import KerasHook, get_hook
from smhook_tf.v1.session import EstimatorHook, SessionHook

__all__ = [
    "Collection",
    "CollectionKeys",
    "EstimatorHook",
    "KerasHook",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "SessionHook",
    "create_trial",
    "get_hook",
    "modes",
]
