"""Event messages that hold one tensor each."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from smhook.format import dtypes, frames
from smhook.format.event_pb2 import Dim, Event, Shape, Tensor, Value
from smhook.format.frames import Buffer
from smhook.values.statistics import Array

#: A protobuf message ends at 2 GiB. Larger tensors are cut into records of PART_BYTES.
LARGEST_CONTENT = 2**31 - 2**20
PART_BYTES = 2**30
_LARGEST_STRINGS = 2**32
_QUICKER_TO_COPY = 32 << 10

_WALL_TIME = struct.Struct("<Bd")


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def stamp(wall_time: float, step: int) -> bytes:
    """An Event's first two fields."""
    return _WALL_TIME.pack(0x09, wall_time) + b"\x10" + _varint(step)


def _tensor_head(dtype: str, shape: Sequence[int]) -> Tensor:
    dims = [Dim(size=size) for size in shape]
    return Tensor(dtype=dtypes.CODES[dtype], tensor_shape=Shape(dim=dims))


@functools.lru_cache(maxsize=16384)
def _before_content(name: str, dtype: str, shape: tuple[int, ...], size: int) -> bytes:
    """The summary field up to the tensor's bytes, which come last and so need no copy."""
    encoded = b""
    # From the inside out: tensor_content, tensor, value, summary.
    for earlier_fields, key in (
        (_tensor_head(dtype, shape).SerializeToString(), b"\x22"),
        (Value(tag=name).SerializeToString(), b"\x42"),
        (b"", b"\x0a"),
        (b"", b"\x2a"),
    ):
        encoded = earlier_fields + key + _varint(len(encoded) + size) + encoded
    return encoded


def encode_bytes(stamped: bytes, tag: str, content: bytes) -> bytes:
    """A framed record whose tensor is these bytes."""
    size = len(content)
    return frames.frame(stamped + _before_content(tag, "uint8", (size,), size) + content)


def encode_tensor(stamped: bytes, name: str, array: Array) -> list[Buffer]:
    """The buffers that make up a tensor's framed records. Large ones share the array's memory."""
    dtype = dtypes.name_of(array.dtype)
    assert dtype is not None
    if dtype == dtypes.STRING:
        return [frames.frame(stamped + _strings(name, array))]
    if (size := array.nbytes) <= _QUICKER_TO_COPY:
        opening = stamped + _before_content(name, dtype, array.shape, size)
        return [frames.frame(opening + array.tobytes())]
    content = array.reshape(-1).view(np.uint8).data
    step = PART_BYTES if size > LARGEST_CONTENT else size
    buffers: list[Buffer] = []
    for start in range(0, size, step):
        part = content[start : start + step]
        opening = stamped + _before_content(name, dtype, array.shape, len(part))
        head = frames.head(len(opening) + len(part))
        buffers += (head + opening, part, frames.tail(opening, part))
    return buffers


def _strings(name: str, array: Array) -> bytes:
    tensor = _tensor_head(dtypes.STRING, array.shape)
    tensor.string_val.extend(
        item if isinstance(item, bytes) else item.encode(errors="replace") for item in array.flat
    )
    event = Event()
    event.summary.value.add(tag=name, tensor=tensor)
    return event.SerializeToString()


def parse(payload: Buffer) -> tuple[Event, Value]:
    """An event and its one value. Raises ValueError."""
    try:
        event = Event.FromString(bytes(payload))
    except DecodeError:
        raise ValueError("it is not an event") from None
    values = event.summary.value
    if len(values) != 1:
        raise ValueError(f"it holds {len(values)} values")
    return event, values[0]


def decode_tensor(parts: Sequence[Tensor]) -> Array:
    """The array in one record, or in the several of a split tensor. Raises ValueError."""
    first = parts[0]
    shape = tuple(dim.size for dim in first.tensor_shape.dim)
    if any(size < 0 for size in shape):
        raise ValueError(f"its shape is {shape}")
    # smdebug left the dtype of strings unset.
    name = dtypes.NAMES.get(first.dtype or dtypes.CODES[dtypes.STRING])
    if name == dtypes.STRING:
        items = [item.decode(errors="replace") for item in first.string_val]
        # NumPy gives each string the room of the longest.
        if 4 * len(items) * max(map(len, items), default=0) > _LARGEST_STRINGS:
            raise ValueError(f"its {len(items)} strings would not fit in memory")
        return np.array(items, dtype=str).reshape(shape)
    dtype: np.dtype[Any] | None = dtypes.NUMPY.get(name or "")
    if dtype is None:
        raise ValueError(f"its dtype, {name or first.dtype}, is not known to this ml_dtypes")
    content = bytearray()
    for part in parts:
        content += part.tensor_content
    if len(content) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"its {len(content)} bytes do not fill {name} of shape {shape}")
    return np.frombuffer(content, dtype).reshape(shape)
