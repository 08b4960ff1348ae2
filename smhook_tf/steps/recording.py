"""What the steps of one hook have in common."""

from typing import Any, Final

import keras

from smhook.adapter import Profiler, Recorder, Scope, Signals
from smhook.adapter.audit import Audit
from smhook.probes import Probes
from smhook_tf.optimizers import LearningRates
from smhook_tf.steps.first_nan import Search
from smhook_tf.steps.health import Health
from smhook_tf.steps.names import Names
from smhook_tf.tensors.backend import keras_backend
from smhook_tf.watching.watch import Watch


class Recording:
    """Each part changes only its own state."""

    def __init__(self, recorder: Recorder, profiler: Profiler) -> None:
        self.recorder: Final = recorder
        self.profiler: Final = profiler
        self.backend: Final = keras_backend()
        self.names: Final = Names(recorder)
        self.health: Final = Health(Probes(recorder), self.names)
        self.audit: Final = Audit(recorder)
        self.first_nan: Final = Search(recorder, self.names)
        self.dtype: Final = "float64" if keras.backend.floatx() == "float64" else "float32"
        self.signals: Final = Signals(recorder, self.dtype)
        self.learning_rates: Final = LearningRates()
        #: From `wrap_optimizer`, in order.
        self.wrapped_optimizers: Final[list[Any]] = []
        #: From `add_to_collection`: they may belong to no model.
        self.extra_variables: Final[list[Any]] = []
        self.expects_optimizer = False

    def expect_optimizer(self, wrapped: Any = None) -> None:
        """An optimizer takes the loop's gradients, though it may not be wrapped yet."""
        self.expects_optimizer = True
        self.wrapped_optimizers.extend(filter(None, [wrapped]))

    @property
    def writes(self) -> bool:
        return self.recorder.scope is Scope.ALL

    @property
    def traces_incidents(self) -> bool:
        """Whether every training step must be watched, to find the layer that makes a NaN."""
        return self.recorder.settings.incidents == "full" and self.writes

    def watch(self) -> Watch:
        return Watch(self.recorder, follows_gradients=self.traces_incidents)
