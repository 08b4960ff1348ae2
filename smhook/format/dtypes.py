"""The one table of dtypes."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from smhook.model.info import Spec

STRING = "string"

#: TensorFlow's DataType numbers; from 1001, types that it has no number for.
CODES = {
    "float32": 1,
    "float64": 2,
    "int32": 3,
    "uint8": 4,
    "int16": 5,
    "int8": 6,
    STRING: 7,
    "complex64": 8,
    "int64": 9,
    "bool": 10,
    "bfloat16": 14,
    "uint16": 17,
    "complex128": 18,
    "float16": 19,
    "uint32": 22,
    "uint64": 23,
    "float8_e5m2": 24,
    "float8_e4m3fn": 25,
    "float8_e4m3fnuz": 26,
    "float8_e4m3b11fnuz": 27,
    "float8_e5m2fnuz": 28,
    "float8_e8m0fnu": 1001,
}
NAMES = {code: name for name, code in CODES.items()}

#: The numeric dtypes that the installed NumPy and ml_dtypes have.
NUMPY: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in CODES
    if name != STRING and (hasattr(ml_dtypes, name) or not name.startswith("float8"))
}
_BY_NUMPY = {dtype: name for name, dtype in NUMPY.items()}


def name_of(dtype: np.dtype[Any]) -> str | None:
    """The stored name of a NumPy dtype, or None if it has no stored form."""
    if dtype.kind in "US":
        return STRING
    return _BY_NUMPY.get(dtype if dtype.isnative else dtype.newbyteorder())


def size_in_bytes(spec: Spec) -> int:
    """Exact for numbers; for strings, an estimate."""
    dtype = NUMPY.get(spec.dtype)
    return math.prod(spec.shape) * (32 if dtype is None else dtype.itemsize)
