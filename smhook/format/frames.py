"""TFRecord framing: length, its checksum, payload, its checksum."""

import functools
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastcrc import crc32

HEAD, TAIL = 12, 4
_HEAD = struct.Struct("<QI")
_U32 = struct.Struct("<I")
_U64 = struct.Struct("<Q")

# The upper half of a length, its checksum, and the byte that every Event starts with.
_MAYBE_A_HEAD = re.compile(rb"(?=\x00{4}.{4}\x09)", re.DOTALL)

#: Any flat buffer of bytes.
Buffer = Any


def _masked(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def checksum(data: Buffer) -> int:
    return _masked(crc32.iscsi(data))


@functools.lru_cache(maxsize=1024)
def head(length: int) -> bytes:
    return _HEAD.pack(length, checksum(_U64.pack(length)))


def tail(start: bytes, rest: Buffer) -> bytes:
    """The checksum of a payload that is in two pieces."""
    return _U32.pack(_masked(crc32.iscsi(rest, crc32.iscsi(start))))


def frame(payload: bytes) -> bytes:
    return b"".join((head(len(payload)), payload, _U32.pack(checksum(payload))))


class Frame(NamedTuple):
    start: int
    end: int
    #: None if the bytes from `start` to `end` are damaged.
    payload: memoryview | None


def scan(data: Buffer, also_accept: int | None = None) -> Iterator[Frame]:
    """Every complete frame and damaged stretch, in order. An unfinished last frame is left out.

    `also_accept` is a payload checksum to take as valid: smdebug wrote a constant.
    """
    view = memoryview(data)
    start, size = 0, len(view)
    while start + HEAD <= size:
        length = _length_at(view, start)
        if length is None:
            end = _next_head(view, start + 1)
            yield Frame(start, end, None)
        else:
            end = start + HEAD + length + TAIL
            if end > size:
                return
            payload = view[start + HEAD : end - TAIL]
            (stored,) = _U32.unpack_from(view, end - TAIL)
            matches = stored == also_accept or stored == checksum(payload)
            if not matches and end + HEAD <= size and _length_at(view, end) is None:
                end = _next_head(view, start + 1)  # no record follows, so the length may be wrong
            yield Frame(start, end, payload if matches else None)
        start = end


def payloads(data: Buffer, also_accept: int | None = None) -> list[memoryview]:
    """The payloads of bytes that must be whole, sound frames. Raises ValueError."""
    found, end = [], 0
    for _, end, payload in scan(data, also_accept):  # noqa: B007
        if payload is None:
            raise ValueError("its checksum does not match")
        found.append(payload)
    if end != len(data) or not found:
        raise ValueError("it is cut short")
    return found


def is_sound(frame: memoryview) -> bool:
    """Whether the payload of what is known to be one frame matches its checksum."""
    return len(frame) > HEAD + TAIL and frame[-TAIL:] == _U32.pack(checksum(frame[HEAD:-TAIL]))


def next_sound(data: Buffer) -> int | None:
    """Where the first whole, sound frame after the start of `data` begins."""
    view, start = memoryview(data), 0
    while (start := _next_head(view, start + 1)) < len(view):
        end = start + HEAD + (_length_at(view, start) or 0) + TAIL
        if end <= len(view) and is_sound(view[start:end]):
            return start
    return None


def _length_at(view: memoryview, start: int) -> int | None:
    length, stored = _HEAD.unpack_from(view, start)
    return length if stored == checksum(view[start : start + 8]) else None


def _next_head(view: memoryview, start: int) -> int:
    for match in _MAYBE_A_HEAD.finditer(view, start + 4):
        if _length_at(view, match.start() - 4) is not None:
            return match.start() - 4
    return len(view)
