"""smhook for Keras 3 and TensorFlow: `model.fit(..., callbacks=[KerasHook(out_dir)])`."""

from typing import TYPE_CHECKING

from smhook.adapter import require, smdebug_names
from smhook.adapter.smdebug_names import *

require("tensorflow", "TensorFlow")

from smhook_tf.hook import KerasHook as KerasHook
from smhook_tf.hook import get_hook as get_hook
from smhook_tf.v1.session import EstimatorHook as EstimatorHook
from smhook_tf.v1.session import SessionHook as SessionHook

if not TYPE_CHECKING:
    __all__ = ["EstimatorHook", "KerasHook", "SessionHook", "get_hook", *smdebug_names.__all__]
