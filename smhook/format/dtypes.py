"""The one table of dtypes."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from smhook.values.info import Spec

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

#: The item sizes of the dtypes that come from ml_dtypes, which is slow to import.
_FROM_ML_DTYPES = {"bfloat16": 2} | {name: 1 for name in CODES if name.startswith("float8")}
_BUILT_IN = {name: np.dtype(name) for name in CODES.keys() - {STRING, *_FROM_ML_DTYPES}}
_BY_NUMPY = {dtype: name for name, dtype in _BUILT_IN.items()}
_ITEM_BYTES = _FROM_ML_DTYPES | {name: dtype.itemsize for name, dtype in _BUILT_IN.items()}


class _NumericDtypes(Mapping[str, np.dtype[Any]]):
    def __getitem__(self, name: str) -> np.dtype[Any]:
        return _BUILT_IN[name] if name in _BUILT_IN else _from_ml_dtypes(name)

    def __contains__(self, name: object) -> bool:
        return name in _ITEM_BYTES

    def __iter__(self) -> Iterator[str]:
        return (name for name in CODES if name != STRING)

    def __len__(self) -> int:
        return len(_ITEM_BYTES)


#: The numeric dtypes by name. One that the installed ml_dtypes is too old for raises KeyError.
NUMPY = _NumericDtypes()


@functools.cache
def _from_ml_dtypes(name: str) -> np.dtype[Any]:
    if name not in _FROM_ML_DTYPES:
        raise KeyError(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(vars(ml_dtypes)[name])
    return dtype


@functools.lru_cache(maxsize=256)
def name_of(dtype: np.dtype[Any]) -> str | None:
    """The stored name of a NumPy dtype, or None if it has no stored form."""
    if dtype.kind in "US":
        return STRING
    name = _BY_NUMPY.get(dtype if dtype.isnative else dtype.newbyteorder())
    return dtype.name if name is None and dtype.name in _FROM_ML_DTYPES else name


def size_in_bytes(spec: Spec) -> int:
    """Exact for numbers; for strings, an estimate."""
    return math.prod(spec.shape) * _ITEM_BYTES.get(spec.dtype, 32)
