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
from smhook.adapter import install_hint

try:
    import tensorflow  # noqa: F401
except ModuleNotFoundError as error:
    if (error.name or "tensorflow").partition(".")[0] not in ("tensorflow", "keras"):
        raise
    raise ModuleNotFoundError(install_hint("TensorFlow", "tensorflow"), name=error.name) from error

from smhook_tf.hook import KerasHook
from smhook_tf.lookup import get_hook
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
