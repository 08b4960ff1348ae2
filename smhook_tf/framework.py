"""TensorFlow, where Keras runs on it. On another backend it is not imported, nor needed.

`tf` then has only what the shared code asks for, and answers as for eager code on one device.
"""

import importlib
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

BACKEND: str = keras.backend.backend()
ON_TENSORFLOW = BACKEND == "tensorflow"


class _Absent:
    """No value is of this class."""


_CLASSES = ("Tensor", "Variable", "SparseTensor", "RaggedTensor", "IndexedSlices", "GradientTape")
_STAND_IN = SimpleNamespace(
    **dict.fromkeys(_CLASSES, _Absent),
    types=SimpleNamespace(experimental=SimpleNamespace(PolymorphicFunction=_Absent)),
    autograph=SimpleNamespace(experimental=SimpleNamespace(do_not_convert=lambda code: code)),
    distribute=SimpleNamespace(has_strategy=lambda: False, get_strategy=lambda: None),
    executing_eagerly=lambda: True,
    constant=np.array,
    convert_to_tensor=keras.ops.convert_to_numpy,
    raw_ops=None,
)

tf: Any = importlib.import_module("tensorflow") if ON_TENSORFLOW else _STAND_IN
