"""A stretch of a step stream in columns: all of it but the statistics and shapes."""

import json
import struct
from typing import Any

import numpy as np

from smhook.format import events, frames, records
from smhook.format.frames import Buffer
from smhook.format.records import LOCATION, STEP_HEAD

#: One per step record. From `mode_step` on, it is that record's head.
ROW = np.dtype(
    [
        *[("global_step", "<i8"), ("wall_time", "<f8"), ("offset", "<i8"), ("length", "<i8")],
        *[("mode_step", "<i8"), ("layout", "<u4"), ("scalars", "<u4"), ("whole", "<u4")],
        ("mode", "<u4"),
    ]
)
_ROW_START = struct.Struct("<qdqq")


def step_heads(rows: Any) -> list[bytes]:
    """The bytes that begin each of these rows' step records."""
    data = rows.tobytes()
    return [
        data[at : at + STEP_HEAD.size] for at in range(_ROW_START.size, len(data), ROW.itemsize)
    ]


class Index:
    """The writer fills one as it writes; a reader loads one, or fills one by scanning."""

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.rows = bytearray()
        self.scalars = bytearray()
        self.locations = bytearray()
        #: Every other record, as its tag and JSON data. Of progress, only the last.
        self.others: list[tuple[str, Any]] = []
        #: Offset and cause of each stretch that a scan could not read.
        self.damage: list[tuple[int, str]] = []

    @property
    def size(self) -> int:
        return len(self.rows) + len(self.scalars) + len(self.locations)

    def add_step(self, global_step: int, wall_time: float, length: int, content: bytes) -> None:
        """Add the record of `length` bytes that comes next in the stream."""
        _, _, scalars, whole, _ = STEP_HEAD.unpack_from(content)
        scalars_end = STEP_HEAD.size + 8 * scalars
        locations_end = scalars_end + LOCATION.size * whole
        if locations_end > len(content):
            raise ValueError("its counts exceed its length")
        self.rows += _ROW_START.pack(global_step, wall_time, self.end, length)
        self.rows += content[: STEP_HEAD.size]
        self.scalars += content[STEP_HEAD.size : scalars_end]
        self.locations += content[scalars_end:locations_end]
        self.end += length

    def add_other(self, tag: str, data: Any, length: int) -> None:
        if tag == records.PROGRESS:
            self.others = [other for other in self.others if other[0] != tag]
        if not self.others or self.others[-1] != (tag, data):  # definitions are written twice
            self.others.append((tag, data))
        self.end += length

    def scan(self, data: Buffer) -> None:
        """Add the records in `data`, the stream's bytes from `end` on, up to an unfinished one."""
        for start, end, payload in frames.scan(data):
            try:
                if payload is None:
                    raise ValueError("its checksum does not match")
                event, value = events.parse(payload)
                content = value.tensor.tensor_content
                if value.tag == records.STEP:
                    self.add_step(event.step, event.wall_time, end - start, content)
                else:
                    self.add_other(value.tag, json.loads(content), end - start)
            except records.MALFORMED as error:
                self.damage.append((self.end, str(error)))
                self.end += end - start

    def encode(self) -> bytes:
        fields = {"start": self.start, "end": self.end, "records": self.others}
        head = records.encode_json(fields | {"damage": self.damage})
        parts = (head, self.rows, self.scalars, self.locations)
        return b"".join(frames.frame(bytes(part)) for part in parts)

    @classmethod
    def decode(cls, data: Buffer) -> "Index":
        """Raises one of `records.MALFORMED`."""
        head, rows, scalars, locations = frames.payloads(data)
        fields = json.loads(bytes(head))
        index = cls(int(fields["start"]))
        index.end = int(fields["end"])
        index.others = [(str(tag), other) for tag, other in fields["records"]]
        index.damage = [(int(offset), str(cause)) for offset, cause in fields.get("damage", ())]
        index.rows, index.scalars, index.locations = map(bytearray, (rows, scalars, locations))
        table = np.frombuffer(rows, ROW)
        sizes = 8 * int(table["scalars"].sum()), LOCATION.size * int(table["whole"].sum())
        if sizes != (len(scalars), len(locations)) or index.end <= index.start:
            raise ValueError("its parts disagree")
        return index
