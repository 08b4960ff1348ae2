"""Every private name of TensorFlow's and of Keras's that the adapter uses."""

import sys
from typing import Any

from smhook.adapter import PrivateNames

_FUNCTIONS = "tensorflow.python.eager.polymorphic_function"

# Attributes that only some objects, or some releases, have.
ALL_REDUCE = "_all_reduce_sum_gradients"
STRATEGY = "_distribution_strategy"
LOSS_TRACKER = "_loss_tracker"
LOSS_OPTIONS = "_fn_kwargs"
INNER_VARIABLE = "_value"
BATCHES_SEEN = "_iterations"
SCHEDULE = "_learning_rate"
OPERATION_SEEDS = "_rng"
#: Where the optimizers of `tf.compat.v1` keep their rate.
V1_RATES = ("_learning_rate", "_lr")


class _Absent:
    """Stands in for a class."""


NAMES = PrivateNames(
    globals(),
    "TensorFlow or Keras",
    {
        "Reading some variables": {
            # In early Keras 3, `keras.Variable` is a subclass that layers do not use.
            "KerasVariable": ("keras.src.backend:Variable", _Absent),
            "ResourceVariable": (
                "tensorflow.python.ops.resource_variable_ops:ResourceVariable",
                _Absent,
            ),
            "uncast": ("._value", None),
            "borrow": ("._numpy()", None),
            "trainable_variables": ("._trainable_variables", ()),
            "other_variables": ("._non_trainable_variables", ()),
            "flatten_layers": ("._flatten_layers", lambda **options: []),
        },
        "Watching inside a step": {
            "concat": ("keras.src.backend.tensorflow.trainer:concat", None),
            "reduce_per_replica": ("keras.src.backend.tensorflow.trainer:reduce_per_replica", None),
            "model_strategy": ("._distribute_strategy", True),
            "eager_context": ("tensorflow.python.eager.context:context", object),
            "is_recording": ("._recording", False),
            "replica_id": ("._replica_id", 0),
            "xla_context": ("tensorflow:__internal__.get_enclosing_xla_context", object),
            "add_control_inputs": ("._add_control_inputs", lambda ops: None),
        },
        "Watching a step on JAX": {
            "uses_nnx": ("keras.src.backend.config:is_nnx_enabled", lambda: False),
            "state_shardings": "._get_state_sharding_spec()",
        },
        "Opening a tf.function": {
            "autograph_context": "tensorflow.python.autograph.core.ag_ctx",
            "with_autograph": f"{_FUNCTIONS}.autograph_util:py_func_from_autograph",
            "uses_autograph": "._autograph",
            "autograph_options": "._experimental_autograph_options",
            "uses_xla": "._jit_compile",
        },
        "Following gradient accumulation": {
            "accumulators": "._accumulated_gradients",
            "index_of_variable": "._get_variable_index",
        },
    },
)


def __getattr__(name: str) -> Any:
    return NAMES.find(name)


def keras_mask(tensor: Any) -> Any:
    """The mask that a loss will find on it. Early Keras 3 keeps that only as an attribute."""
    read = getattr(sys.modules.get("keras.src.losses.loss"), "get_keras_mask", None)
    return read(tensor) if read else getattr(tensor, "_keras_mask", None)
