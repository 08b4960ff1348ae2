"""A journal in smhook's own format."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from smhook._messages import log
from smhook._redaction import redacted
from smhook.exceptions import DamagedData, TensorUnavailableForStep
from smhook.format import events, frames, paths, records
from smhook.format.frames import Buffer
from smhook.format.index import ROW, Index, step_heads
from smhook.format.records import Detail, Layout
from smhook.model.mode import Mode
from smhook.reader.journal import Ending, Header, Integers, Journal
from smhook.reader.stored import Fault, StoredTensor, decode_stored
from smhook.reader.stream import SCAN_BYTES, Segment, StepStream
from smhook.storage import Store
from smhook.storage.store import Span
from smhook.values.info import Kind, TensorInfo
from smhook.values.position import Position
from smhook.values.statistics import Array, Floats
from smhook.values.step import Note

_NO_DETAIL = Detail([], ())
_MOST_FAULTS_LOGGED = 10
_BEYOND_ANY_STEP = 2**62
#: A step record's own head lies within this many bytes of its frame's start.
_EVENT_OPENING = 128
_ROW_COST = 512  # about what the Python objects for one row take


class NativeJournal(Journal):
    def __init__(self, store: Store, name: str, attempt: int, worker: str) -> None:
        super().__init__(name, attempt, worker)
        #: Whether it was written under `max_bytes`, and its oldest tensor segment that is left.
        self.is_capped = False
        self.evicted_before = 0
        self.on_fault: Callable[[Fault], None] = self._warn
        self.stream = StepStream(store, name)
        self._store = store
        self._read_to = 0
        self._seen_end = 0
        self._unread_indexes: dict[int, Span] = {}
        self._faulty: set[int] = set()
        self._locations: Integers = np.empty((0, 3), np.int64)
        self._location_starts: Integers = np.empty(0, np.int64)

    def plan(self, segments: list[Segment], indexes: dict[int, Span]) -> list[Span] | None:
        """What `catch_up` will need, or None if nothing is new. `indexes` are by their starts."""
        stream = self.stream
        stream.set_segments(segments)
        if stream.end > self._seen_end and not stream.is_unbroken(0, stream.end):
            stream.list_again()  # a listing can miss both a merged segment and its pieces
        if stream.end == self._seen_end or stream.end <= self._read_to:
            return None
        self._unread_indexes = {at: span for at, span in indexes.items() if at >= self._read_to}
        if self._unread_indexes:
            return list(self._unread_indexes.values())
        return list(stream.pieces(self._read_to, self._read_to + SCAN_BYTES))

    def catch_up(self, fetched: dict[Span, bytes | None]) -> bool:
        """Take in what is new, and return whether there was any."""
        indexes = {start: fetched.pop(span) or b"" for start, span in self._unread_indexes.items()}
        self.stream.read_ahead = fetched
        loaded: list[Index] = []
        offset, end = self._read_to, self.stream.end
        while offset < end:
            index = self._load_index(offset, indexes)
            if index is None:
                index = Index(offset)
                if not self.stream.scan(
                    index, min((x for x in indexes if x > offset), default=end)
                ):
                    break
            loaded.append(index)
            offset = index.end
        # Only now, so that a store that fails halfway costs nothing.
        self._read_to, self._seen_end, self.stream.read_ahead = offset, end, {}
        self.take(loaded)
        return bool(loaded)

    def details(self, rows: Sequence[int]) -> Iterator[Detail]:
        for detail in self._details(rows):
            if isinstance(detail, Fault):
                raise DamagedData(detail.message)
            yield detail

    def damaged(self, rows: Sequence[int]) -> list[int]:
        found = zip(rows, self._details(rows), strict=True)
        return [row for row, detail in found if isinstance(detail, Fault)]

    def statistics(self, rows: Integers) -> Iterator[tuple[Integers, Floats]]:
        """Cut straight from the records: parsing each would take ten times as long."""
        spans = {x: self.layouts[x].statistics_span for x in np.unique(self.rows["layout"][rows])}
        ends = np.cumsum(self.rows["length"][rows].clip(0, SCAN_BYTES) + _ROW_COST) // SCAN_BYTES
        for batch in np.split(rows, np.flatnonzero(np.diff(ends)) + 1):
            groups: dict[int, tuple[list[int], list[memoryview]]] = {}
            table = self.rows[batch]
            heads = step_heads(table)
            for row, number, head, record in zip(
                batch.tolist(), table["layout"].tolist(), heads, self._records(table), strict=True
            ):
                (first, last), content = spans[number], bytes(record[:_EVENT_OPENING]).find(head)
                fits = 0 <= content <= len(record) - last - frames.TAIL
                if fits and frames.is_sound(record):
                    kept, parts = groups.setdefault(number, ([], []))
                    kept.append(row)
                    parts.append(record[content + first : content + last])
                else:
                    self._report(int(self.rows["offset"][row]), "its checksum does not match")
            for kept, parts in groups.values():
                values = np.frombuffer(b"".join(parts), "<f8")
                yield np.array(kept), values.reshape(len(kept), len(values) // len(kept))

    def evicted(self) -> Array:
        evicted = super().evicted()
        if self.evicted_before:
            rows = np.flatnonzero(self.rows["whole"])
            evicted[rows] = self._locations[self._location_starts[rows], 0] < self.evicted_before
        return evicted

    def is_evicted(self, row: int) -> bool:
        if not (self.evicted_before and self.rows["whole"][row]):
            return False
        return bool(self._locations[self._location_starts[row], 0] < self.evicted_before)

    def tensor(self, row: int, name: str) -> Array:
        stored = self._stored_tensor(row, self.layout(row).whole.index(name), name)
        try:
            return decode_stored(
                stored, self._store.read(stored.path, max(stored.start, 0), stored.end)
            )
        except FileNotFoundError:
            raise TensorUnavailableForStep(
                f"{name} at step {stored.step} is gone: {self._store.url_of(stored.path)} was "
                "removed, by max_bytes, by overwrite or by hand."
            ) from None
        except records.MALFORMED as error:
            raise DamagedData(stored.fault(self._store, error).message) from None

    def stored_tensors(self) -> Iterator[StoredTensor]:
        for row in np.flatnonzero(self.rows["whole"]).tolist():
            for place, name in enumerate(self.layout(row).whole):
                yield self._stored_tensor(row, place, name)

    def attachment(self, name: str) -> bytes:
        return self._store.read(paths.attachment(self.name, name))

    def fault_at(self, offset: int, cause: object) -> Fault:
        return Fault.of_record(*self.stream.place(offset), cause)

    def take(self, indexes: Sequence[Index]) -> None:
        """Add the next stretches of the stream."""
        for index in indexes:
            for offset, cause in index.damage:
                self._report(offset, cause)
            for tag, data in index.others:
                try:
                    self._take_record(tag, data)
                except records.MALFORMED as error:
                    self._report(index.start, f"a later {tag} record is not valid ({error})")
        rows = np.frombuffer(b"".join(index.rows for index in indexes), ROW)
        if not len(rows):
            return
        scalars = np.frombuffer(b"".join(index.scalars for index in indexes), "<f8")
        locations = np.frombuffer(b"".join(index.locations for index in indexes), "<i8")
        sound = self._sound(rows)
        scalar_starts = _starts(rows["scalars"])[sound] + len(self.scalars)
        location_starts = _starts(rows["whole"])[sound] + len(self._locations)
        self.rows = _extended(self.rows, rows if sound.all() else rows[sound])
        self.scalars = _extended(self.scalars, scalars)
        self.scalar_starts = _extended(self.scalar_starts, scalar_starts)
        self._locations = _extended(self._locations, locations.reshape(-1, 3))
        self._location_starts = _extended(self._location_starts, location_starts)
        self.last_written = max(self.last_written, float(rows["wall_time"][-1]))

    def _records(self, table: Array) -> Iterator[memoryview]:
        places = zip(table["offset"].tolist(), table["length"].tolist(), strict=True)
        return self.stream.read_records([(start, start + length) for start, length in places])

    def _details(self, rows: Sequence[int]) -> Iterator[Detail | Fault]:
        table = self.rows[list(rows)]
        layouts = [self.layouts[number] for number in table["layout"].tolist()]
        has_detail = [bool(layout.blocks or layout.whole) for layout in layouts]
        stored = table[np.array(has_detail, bool)]
        columns = stored["offset"].tolist(), stored["global_step"].tolist()
        found = zip(self._records(stored), *columns, strict=True)
        for layout, is_stored in zip(layouts, has_detail, strict=True):
            yield self._detail(*next(found), layout) if is_stored else _NO_DETAIL

    def _detail(self, record: Buffer, offset: int, step: int, layout: Layout) -> Detail | Fault:
        try:
            event, value = events.parse(frames.payloads(record)[0])
            if (value.tag, event.step) != (records.STEP, step):
                raise ValueError("another record is in its place")
            return records.decode_detail(value.tensor.tensor_content, layout)
        except records.MALFORMED as error:
            return self._report(offset, error)

    def _stored_tensor(self, row: int, place: int, name: str) -> StoredTensor:
        segment, offset, length = self._locations[self._location_starts[row] + place].tolist()
        path, start = paths.segment(paths.TENSORS, self.name, segment), offset - segment
        return StoredTensor(name, int(self.rows["global_step"][row]), path, start, start + length)

    def _load_index(self, start: int, indexes: dict[int, bytes]) -> Index | None:
        with contextlib.suppress(*records.MALFORMED):
            index = Index.decode(indexes.pop(start))
            # An index that outruns the records describes steps that were cut off.
            if index.start == start and self.stream.is_unbroken(start, index.end):
                return index
        return None

    def _sound(self, rows: Array) -> Array:
        """Which rows agree with their layout and keep the steps in order."""
        numbers, which = np.unique(rows["layout"], return_inverse=True)
        layouts = [self.layouts.get(number) for number in numbers.tolist()]
        counts = np.array([(len(x.scalars), len(x.whole)) if x else (-1, -1) for x in layouts])
        sound = (rows["scalars"] == counts[which, 0]) & (rows["whole"] == counts[which, 1])
        sound &= np.isin(rows["mode"], [mode.value for mode in Mode])
        for column in ("global_step", "mode_step"):
            sound &= (rows[column] >= 0) & (rows[column] < _BEYOND_ANY_STEP)
        floor = self.rows["global_step"][-1] if len(self.rows) else 0
        steps = np.where(sound, rows["global_step"], floor)
        sound &= steps >= np.maximum.accumulate(np.maximum(steps, floor))
        for offset in rows["offset"][~sound][:_MOST_FAULTS_LOGGED].tolist():
            self._report(offset, "it does not fit the records before it")
        return np.asarray(sound)

    def _take_record(self, tag: str, data: Any) -> None:
        if tag == records.TENSORS:
            self.infos |= {info.name: info for info in map(records.info_from_json, data)}
            return
        wall_time = float(data.get("wall_time", 0))
        self.last_written = max(self.last_written, wall_time)
        if tag == records.LAYOUT:
            layout, number = Layout.from_json(data), int(data["number"])
            if self.layouts.setdefault(number, layout) != layout:
                raise ValueError(f"layout {number} is already another")
            for name in set(layout.names).difference(self.infos):
                self.infos[name] = TensorInfo(name, Kind.CUSTOM)
        elif tag == records.NOTE:
            step = None if data["global_step"] is None else int(data["global_step"])
            fields = str(data["kind"]), dict(data["data"]), step, wall_time
            self.notes.append(Note(*fields, self.worker, self.attempt))
        elif tag == records.PROGRESS:
            self.progress = Position.from_json(data["position"])
        elif tag == records.END:
            detail, place = data["detail"] and redacted(data["detail"]), data.get("place", {})
            self.ending = Ending(str(data["outcome"]), detail, wall_time, dict(place))
        elif tag == records.BEGIN:
            self.is_capped = data.get("max_bytes") is not None
            self.header = Header(
                *(int(data["world_size"]), str(data["chief"]), bool(data["all_workers"])),
                Position.from_json(data["start"]),
                *(dict(data["framework"]), dict(data["process"]), wall_time),
                training=str(data.get("training", "")),
                launch=str(data.get("launch", "")),
                job=str(data.get("job", "")),
                carries_on=bool(data.get("carries_on")),
            )

    def _report(self, offset: int, cause: object) -> Fault:
        fault = self.fault_at(offset, cause)
        if offset not in self._faulty:
            self._faulty.add(offset)
            self.damage.append(fault.message)
            self.on_fault(fault)
        return fault

    def _warn(self, fault: Fault) -> None:
        if len(self.damage) <= _MOST_FAULTS_LOGGED:
            log.warning("smhook: %s", fault.message)


def _starts(counts: Array) -> Integers:
    return np.cumsum(counts, dtype=np.int64) - counts


def _extended(old: Array, new: Array) -> Array:
    return np.concatenate([old, new]) if len(old) else new
