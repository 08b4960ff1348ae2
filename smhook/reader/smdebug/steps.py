"""What one worker saved at one step: from its index, or else from its event file."""

import json
import sys
from dataclasses import dataclass, field

from smhook.format import events, frames
from smhook.format.records import Detail
from smhook.model.mode import Mode
from smhook.reader.smdebug import records
from smhook.reader.smdebug.layout import File
from smhook.reader.smdebug.records import Place
from smhook.values.info import Spec


@dataclass(slots=True)
class SavedStep:
    mode: Mode
    mode_step: int
    event_file: File | None
    wall_time: float = 0.0
    #: Every tensor, in the order in which they were written.
    names: dict[str, None] = field(default_factory=dict)
    whole: dict[str, Place] = field(default_factory=dict)
    #: By tensor, then by statistic.
    reductions: dict[str, dict[str, Place]] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: Losses and the like, which a journal holds in memory. They are no longer in `whole`.
    numbers: dict[str, tuple[float, Spec]] = field(default_factory=dict)
    damage: list[tuple[Place, str]] = field(default_factory=list)
    #: Kept once read: each statistic is a record of its own, and so slow to fetch.
    detail: Detail | None = None

    def add(self, tag: str, place: Place) -> None:
        """A tag that comes twice keeps its later record, as in smdebug's reader."""
        name, column = records.split_reduction(tag) or (tag, None)
        name = sys.intern(name)
        self.names[name] = None
        if column is None:
            self.whole[name] = place
        else:
            self.reductions.setdefault(name, {})[sys.intern(column)] = place


def from_index(data: bytes, event_file: File | None) -> SavedStep | None:
    """None if the event file has not arrived. Raises one of MALFORMED.

    The file that the index names is never opened, so an index cannot lead out of the run.
    """
    index = json.loads(data)
    meta = index["meta"]
    step = SavedStep(Mode[meta["mode"]], _count(meta["mode_step"]), event_file)
    for entry in index.get("tensor_payload") or ():
        if event_file is None:
            return None
        start = _count(entry["start_idx"])
        place = Place(event_file.path, start, start + _count(entry["length"]))
        if place.end <= event_file.size:
            step.add(entry["tensorname"], place)
        elif not step.damage:
            step.damage.append((place, "it is cut short"))
    for entry in index.get("shape_payload") or ():
        name = sys.intern(entry["tensorname"])
        step.names[name] = None
        step.shapes[name] = tuple(map(_count, entry["shape"]))
    return step


def from_events(data: bytes, event_file: File) -> SavedStep:
    step, end = SavedStep(Mode.GLOBAL, 0, event_file), 0
    for start, end, payload in frames.scan(data, records.CONSTANT_CHECKSUM):
        place = Place(event_file.path, start, end)
        try:
            if payload is None:
                raise ValueError("its checksum does not match")
            _, value = events.parse(payload)
            if not step.names:
                step.mode, mode_step = records.mode_of(value)
                step.mode_step = _count(mode_step)
            step.add(value.tag, place)
        except ValueError as error:
            step.damage.append((place, str(error)))
    if end < len(data):
        step.damage.append((Place(event_file.path, end, len(data)), "it is cut short"))
    return step


def _count(value: object) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**62:
        raise ValueError(f"{value!r} is not a count")
    return value
