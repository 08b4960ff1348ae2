"""smdebug's event records: one tensor each. Functions raise ValueError on bytes that are not."""

import re
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from smhook.format import dtypes, events, frames
from smhook.format.event_pb2 import Shape, Value
from smhook.format.frames import Buffer
from smhook.model.mode import Mode
from smhook.storage import Store
from smhook.values import statistics
from smhook.values.info import Spec
from smhook.values.statistics import Array

#: What smdebug wrote in place of every payload's checksum.
CONSTANT_CHECKSUM = 0x062DC0B3
#: The frame's head and the event's first field, which is its time.
TIME_BYTES = frames.HEAD + 9

_REDUCTION = re.compile(r"smdebug/reductions/(?P<column>[^/]+)/(?P<name>.+)", re.DOTALL)
#: Reading across a gap this small costs less than another request.
_GAP_BYTES = 32 << 10
_LONGEST_READ = 16 << 20
_VARINT, _FIXED64, _DELIMITED = 0, 1, 2


class Place(NamedTuple):
    path: str
    start: int
    end: int

    def describe(self, store: Store) -> str:
        return f"{store.url_of(self.path)} at offset {self.start}"


def split_reduction(tag: str) -> tuple[str, str] | None:
    """The tensor and the statistic that a record holds, if it holds one."""
    match = _REDUCTION.fullmatch(tag)
    return (match["name"], match["column"]) if match and match["column"] in statistics.ALL else None


def parse(record: Buffer, tag: str) -> Array:
    (payload,) = frames.payloads(record, CONSTANT_CHECKSUM)
    _, value = events.parse(payload)
    if value.tag != tag:
        raise ValueError("another tensor is in its place")
    return events.decode_tensor([value.tensor])


def mode_of(value: Value) -> tuple[Mode, int]:
    fields = {each.plugin_name: each.content for each in value.metadata.plugin_data}
    return Mode(int(fields.get("mode", b""))), int(fields.get("mode_step", b""))


def wall_time(start_of_record: Buffer) -> float:
    if len(start_of_record) < TIME_BYTES or start_of_record[frames.HEAD] != 0x09:
        return 0.0
    return float(struct.unpack_from("<d", start_of_record, frames.HEAD + 1)[0])


def head_bytes(tag: str) -> int:
    """Enough for all that precedes a tensor's content: each dimension repeats the tag."""
    return 12 * (len(tag.encode(errors="replace")) + 32)


def spec_of(head: Buffer) -> Spec:
    """Dtype and shape from the start of a record, so that a large tensor need not be read."""
    message = memoryview(head)[frames.HEAD :]
    for number in (5, 1, 8):  # Event.summary, Summary.value, Value.tensor
        message = next((x for field, _, x in _fields(message) if field == number), message[:0])
    code = 0
    for field, number, content in _fields(message):
        if field == 1:
            code = number
        elif field == 2 and len(content) == number:
            shape = tuple(dim.size for dim in Shape.FromString(bytes(content)).dim)
            # The dtype of strings was left unset.
            return Spec(dtypes.NAMES[code] if code else dtypes.STRING, shape)
    raise ValueError("it has no shape")


def _fields(message: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """Number, value or length, and content of each field. protobuf refuses a cut-off message."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 not in (_VARINT, _FIXED64, _DELIMITED):
            raise ValueError("it is not an event")
        number, at = (8, at) if key & 7 == _FIXED64 else _varint(message, at)
        end = at if key & 7 == _VARINT else at + number
        yield key >> 3, number, message[at:end]
        at = end


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, start + count + 1
    raise ValueError("it is cut short")


def read_places(store: Store, places: Iterable[Place]) -> dict[Place, memoryview]:
    """The bytes at each place, fetching neighbours together."""
    spans: list[Place] = []
    span_of: dict[Place, int] = {}
    for place in sorted(set(places)):
        last = spans[-1] if spans else None
        if (
            last is not None
            and last.path == place.path
            and place.start - last.end <= _GAP_BYTES
            and place.end - last.start <= _LONGEST_READ
        ):
            spans[-1] = last._replace(end=max(last.end, place.end))
        else:
            spans.append(place)
        span_of[place] = len(spans) - 1
    data = [memoryview(each) for each in (store.read_many(spans) if spans else ())]
    return {
        place: data[n][place.start - spans[n].start : place.end - spans[n].start]
        for place, n in span_of.items()
    }
