"""What the Keras and session hooks share."""

from collections.abc import Mapping
from typing import ClassVar

import keras

from smhook.adapter import NETWORK_COLLECTIONS, BaseHook, Kind
from smhook_tf import _private
from smhook_tf.framework import ON_TENSORFLOW, tf


class TensorFlowHook(BaseHook):
    framework = "tensorflow" if ON_TENSORFLOW else "keras"
    oldest_version = "2.16" if ON_TENSORFLOW else "3.1"
    #: As in smdebug: `inputs` and `outputs` are the whole model's, and `layers` has the rest.
    built_in_collections: ClassVar[Mapping[str, frozenset[Kind]]] = {
        **NETWORK_COLLECTIONS,
        "weights": frozenset({Kind.WEIGHT, Kind.BUFFER}),
        "inputs": frozenset({Kind.BATCH}),
        "outputs": frozenset({Kind.PREDICTION, Kind.LABEL}),
    }

    def _framework_version(self) -> str:
        return str((tf if ON_TENSORFLOW else keras).__version__)

    def _setup(self) -> None:
        _private.NAMES.report_to(self.recorder)
        if ON_TENSORFLOW:
            self._profiler.detailed = tf.profiler.experimental  # it has `start` and `stop`
