"""One worker's two streams: steps and notes in one, whole tensors in the other."""

import contextlib
import functools
import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import is_not
from typing import Any

from smhook.format import events, paths, records
from smhook.format.frames import Buffer
from smhook.format.index import Index
from smhook.format.records import Layout
from smhook.values.info import TensorInfo
from smhook.values.step import Note, Step, join_parts
from smhook.writer.destination import Destination

_STEP_SEGMENT_BYTES = 64 << 20
_TENSOR_SEGMENT_BYTES = 256 << 20
_INDEX_BYTES = 2 << 20
#: A reader of a live run scans what no index covers yet.
_UNINDEXED_BYTES = 32 << 20
_INDEX_SECS = 3600
_MOST_LAYOUTS_KEPT = 1024
_MOST_NOTES_WAITING = 1000


class Encoder:
    """Records gather in memory until `write`. Not thread-safe."""

    def __init__(self, destination: Destination, writer: str, header: Mapping[str, Any]) -> None:
        self._destination = destination
        self._writer = writer
        self._steps, self._tensors = (
            destination.stream(functools.partial(paths.segment, stream, writer), size)
            for stream, size in (
                (paths.STEPS, _STEP_SEGMENT_BYTES),
                (paths.TENSORS, _TENSOR_SEGMENT_BYTES),
            )
        )
        self._layouts: dict[Layout, int] = {}
        self._layout_count = 0
        self._infos: dict[str, TensorInfo] = {}
        #: Tag, global step, wall time and content of each record that is not yet written.
        self._waiting: list[tuple[str, int, float, bytes]] = []
        self._parts: list[Step] = []
        self._locations: dict[str, bytes] = {}
        self._index = Index(0)
        self._indexed_at = time.monotonic()
        self._define(records.BEGIN, header)

    def write_tensors(self, part: Step) -> None:
        """Write a part's whole tensors. Nothing points at them until its step is committed."""
        self._turn_to(part)
        stamp = events.stamp(part.wall_time, part.global_step)
        buffers: list[Buffer] = []
        lengths = {}
        for name, array in part.tensors.items():
            encoded = events.encode_tensor(stamp, name, array)
            lengths[name] = sum(map(len, encoded))
            buffers += encoded
        offset = self._destination.append(self._tensors, buffers)
        segment = self._tensors.segment_start
        for name, length in lengths.items():
            self._locations[name] = records.LOCATION.pack(segment, offset, length)
            offset += length

    def forget_tensors(self) -> None:
        self._locations = {}

    def add(self, part: Step, commit: bool) -> None:
        """Take a part's numbers. With `commit`, add the record that makes its step visible."""
        self._turn_to(part)
        if not commit:
            self._parts.append(replace(part, tensors={}))
            return
        step = join_parts([*self._parts, part])
        locations = self._locations
        self.abandon_step()
        for note in step.notes:
            self.add_note(note)
        if step.scalars or step.blocks or locations or step.notes:
            layout, number = self._describe(step, locations)
            content = records.encode_step(step, layout, number, locations.values())
            self._waiting.append((records.STEP, step.global_step, step.wall_time, content))

    def add_plain(self, steps: list[Step]) -> None:
        described, number = None, 0
        for step in steps:
            if (form := (tuple(step.scalars), step.specs, step.asked)) != described:
                described, number = form, self._describe(step, ())[1]
            numbers = step.scalars.values()
            content = records.encode_numbers(step.mode, step.mode_step, number, numbers)
            self._waiting.append((records.STEP, step.global_step, step.wall_time, content))

    def abandon_step(self) -> None:
        self._parts, self._locations = [], {}

    def add_note(self, note: Note) -> None:
        fields = {"kind": note.kind, "global_step": note.global_step, "wall_time": note.wall_time}
        self.add_json(records.NOTE, fields | {"data": note.data})

    def add_json(self, tag: str, data: Any) -> None:
        self._waiting.append((tag, 0, time.time(), records.encode_json(data)))

    def attach(self, name: str, data: bytes) -> None:
        self._destination.put(paths.attachment(self._writer, name), data)

    def write(self, last: bool = False) -> None:
        """Append the waiting records. If that fails, they go on waiting."""
        if self._waiting:
            encoded = [
                events.encode_bytes(events.stamp(wall_time, step), tag, content)
                for tag, step, wall_time, content in self._waiting
            ]
            self._destination.append(self._steps, encoded)
            written, self._waiting = self._waiting, []
            for (tag, step, wall_time, content), record in zip(written, encoded, strict=True):
                if tag == records.STEP:
                    self._index.add_step(step, wall_time, len(record), content)
                else:
                    self._index.add_other(tag, json.loads(content), len(record))
        index = self._index
        is_old = time.monotonic() - self._indexed_at >= _INDEX_SECS
        is_large = index.size >= _INDEX_BYTES or index.end - index.start >= _UNINDEXED_BYTES
        if index.end > index.start and (last or is_old or is_large):
            self._index, self._indexed_at = Index(index.end), time.monotonic()
            with contextlib.suppress(OSError):  # without it, a reader scans the records
                self._destination.put(paths.index(self._writer, index.start), index.encode())

    def drop_waiting_steps(self) -> list[int]:
        """Give up the unwritten steps, but not the records that later ones will need."""
        dropped = [step for tag, step, _, _ in self._waiting if tag == records.STEP]
        given_up = (records.STEP, records.PROGRESS)
        notes = [record for record in self._waiting if record[0] == records.NOTE]
        late = set(map(id, notes[_MOST_NOTES_WAITING:]))
        self._waiting = [x for x in self._waiting if x[0] not in given_up and id(x) not in late]
        return dropped

    def _turn_to(self, part: Step) -> None:
        if self._parts and self._parts[0].global_step != part.global_step:
            self.abandon_step()

    def _describe(self, step: Step, whole: Iterable[str]) -> tuple[Layout, int]:
        """The step's layout and its number, after any records that must come before the step."""
        known, infos = self._infos, step.infos
        if any(map(is_not, map(infos.get, step.specs), map(known.get, step.specs))):
            changed = {x: infos[x] for x in step.specs if infos[x] is not known.get(x)}
            known.update(changed)
            self._define(records.TENSORS, [records.info_to_json(x) for x in changed.values()])
        layout = records.layout_of(step, whole)
        number = self._layouts.get(layout)
        if number is None:
            if len(self._layouts) >= _MOST_LAYOUTS_KEPT:
                self._layouts.clear()
            number = self._layouts[layout] = self._layout_count
            self._layout_count += 1
            self._define(records.LAYOUT, {"number": number, **layout._asdict()})
        return layout, number

    def _define(self, tag: str, data: Any) -> None:
        """Written twice: later steps depend on it, and one damaged record must cost only itself."""
        self.add_json(tag, data)
        self._waiting.append(self._waiting[-1])
