"""A journal in smhook's own format."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from smhook._messages import log
from smhook.exceptions import DamagedData, TensorUnavailableForStep
from smhook.format import events, frames, paths, records
from smhook.format.index import ROW, Index
from smhook.format.records import Detail, Layout
from smhook.model.info import Kind, TensorInfo
from smhook.model.mode import Mode, Position
from smhook.model.statistics import Array
from smhook.model.step import Note
from smhook.reader.journal import Ending, Header, Integers, Journal
from smhook.reader.stream import Segment, StepStream
from smhook.storage import Store
from smhook.storage.store import Span

_SCAN_BYTES = 16 << 20
_NO_DETAIL = Detail([], ())


class NativeJournal(Journal):
    def __init__(self, store: Store, name: str, attempt: int, worker: str) -> None:
        super().__init__(name, attempt, worker)
        #: Whether it was written under `max_bytes`, and its oldest tensor segment that is left.
        self.is_capped = False
        self.evicted_before = 0
        self._store = store
        self._stream = StepStream(store, name)
        self._read_to = 0
        self._seen_end = 0
        self._unread_indexes: dict[int, Span] = {}
        self._locations: Integers = np.empty((0, 3), np.int64)
        self._location_starts: Integers = np.empty(0, np.int64)

    def plan(self, segments: list[Segment], indexes: dict[int, int]) -> list[Span] | None:
        """What `catch_up` will need, or None if nothing is new. `indexes` has sizes by start."""
        self._stream.set_segments(segments)
        if self._stream.end > self._seen_end and not self._stream.is_unbroken(0, self._stream.end):
            self._stream.list_again()  # a listing can miss both a merged segment and its pieces
        if self._stream.end == self._seen_end or self._stream.end <= self._read_to:
            return None
        self._unread_indexes = {
            start: (paths.index(self.name, start), 0, size)
            for start, size in indexes.items()
            if start >= self._read_to
        }
        if self._unread_indexes:
            return list(self._unread_indexes.values())
        return list(self._stream.pieces(self._read_to, self._read_to + _SCAN_BYTES))

    def catch_up(self, fetched: dict[Span, bytes | None]) -> bool:
        """Take in what is new, and return whether there was any."""
        indexes = {start: fetched.pop(span) or b"" for start, span in self._unread_indexes.items()}
        self._stream.read_ahead = fetched
        self._seen_end = self._stream.end
        loaded: list[Index] = []
        while self._read_to < self._stream.end:
            index = self._load_index(indexes) or self._scan(indexes)
            if index.end == self._read_to:
                break
            loaded.append(index)
            self._read_to = index.end
        self._stream.read_ahead = {}
        self._take(loaded)
        return bool(loaded)

    def details(self, rows: Sequence[int]) -> Iterator[Detail]:
        layouts = [self.layouts[number] for number in self.rows["layout"][rows].tolist()]
        stored = self.rows[
            [row for row, x in zip(rows, layouts, strict=True) if x.blocks or x.whole]
        ]
        spans = zip(stored["offset"].tolist(), stored["length"].tolist(), strict=True)
        data = self._stream.read_records([(offset, offset + length) for offset, length in spans])
        for row, layout in zip(rows, layouts, strict=True):
            if not (layout.blocks or layout.whole):
                yield _NO_DETAIL
                continue
            record = next(data)
            try:
                event, value = events.parse(frames.payloads(record)[0])
                if (value.tag, event.step) != (records.STEP, self.rows["global_step"][row]):
                    raise ValueError("another record is in its place")
                detail = records.decode_detail(value.tensor.tensor_content, layout)
            except records.MALFORMED as error:
                place = self._stream.place(int(self.rows["offset"][row]))
                raise DamagedData(f"The record in {place} is damaged: {error}.") from None
            yield detail

    def is_evicted(self, row: int) -> bool:
        if not (self.evicted_before and self.rows["whole"][row]):
            return False
        return bool(self._locations[self._location_starts[row], 0] < self.evicted_before)

    def tensor(self, row: int, name: str) -> Array:
        place = self._location_starts[row] + self.layout(row).whole.index(name)
        segment, offset, length = self._locations[place].tolist()
        path, start = paths.segment(paths.TENSORS, self.name, segment), offset - segment
        step = int(self.rows["global_step"][row])
        try:
            if min(segment, start, length) < 0:
                raise ValueError("its place is impossible")
            data = self._store.read(path, start, start + length)
            parsed = [events.parse(payload) for payload in frames.payloads(data)]
            if any(value.tag != name or event.step != step for event, value in parsed):
                raise ValueError("another tensor is in its place")
            return events.decode_tensor([value.tensor for _, value in parsed])
        except FileNotFoundError:
            raise TensorUnavailableForStep(
                f"{name} at step {step} is gone: {self._store.url_of(path)} was removed, "
                "by max_bytes or by hand."
            ) from None
        except records.MALFORMED as error:
            raise DamagedData(
                f"{name} at step {step}, in {self._store.url_of(path)} at offset {start}, "
                f"is damaged: {error}."
            ) from None

    def attachment(self, name: str) -> bytes:
        return self._store.read(paths.attachment(self.name, name))

    def _load_index(self, indexes: dict[int, bytes]) -> Index | None:
        with contextlib.suppress(*records.MALFORMED):
            index = Index.decode(indexes.pop(self._read_to))
            # An index that outruns the records describes steps that were cut off.
            if index.start == self._read_to and self._stream.is_unbroken(index.start, index.end):
                return index
        return None

    def _scan(self, indexes: dict[int, bytes]) -> Index:
        start = self._read_to
        limit = min((other for other in indexes if other > start), default=self._stream.end)
        index, size = Index(start), _SCAN_BYTES
        while True:
            data = self._stream.read(start, min(limit, start + size))
            index.scan(data)
            if index.end > start or len(data) < size:
                break
            size *= 4
        resume_at = self._stream.next_start(start)
        if index.end == start and resume_at is not None:
            index.damage.append((start, "it is cut short"))
            index.end = resume_at
        return index

    def _take(self, indexes: Sequence[Index]) -> None:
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

    def _sound(self, rows: Array) -> Array:
        """Which rows agree with their layout and keep the steps in order."""
        numbers, which = np.unique(rows["layout"], return_inverse=True)
        layouts = [self.layouts.get(number) for number in numbers.tolist()]
        counts = np.array([(len(x.scalars), len(x.whole)) if x else (-1, -1) for x in layouts])
        sound = (rows["scalars"] == counts[which, 0]) & (rows["whole"] == counts[which, 1])
        sound &= np.isin(rows["mode"], [mode.value for mode in Mode]) & (rows["mode_step"] >= 0)
        floor = self.rows["global_step"][-1] if len(self.rows) else 0
        steps = np.where(sound, rows["global_step"], floor)
        sound &= steps >= np.maximum.accumulate(np.maximum(steps, floor))
        for offset in rows["offset"][~sound][:10].tolist():
            self._report(offset, "it does not fit the records before it")
        return np.asarray(sound)

    def _take_record(self, tag: str, data: Any) -> None:
        if tag == records.TENSORS:
            self.infos |= {info.name: info for info in map(records.info_from_json, data)}
            return
        wall_time = float(data.get("wall_time", 0))
        self.last_written = max(self.last_written, wall_time)
        if tag == records.LAYOUT:
            layout = self.layouts[int(data["number"])] = Layout.from_json(data)
            for name in {*layout.scalars, *layout.shaped} - self.infos.keys():
                self.infos[name] = TensorInfo(name, Kind.CUSTOM)
        elif tag == records.NOTE:
            step = None if data["global_step"] is None else int(data["global_step"])
            fields = str(data["kind"]), dict(data["data"]), step, wall_time
            self.notes.append(Note(*fields, self.worker, self.attempt))
        elif tag == records.PROGRESS:
            self.progress = Position.from_json(data["position"])
        elif tag == records.END:
            self.ending = Ending(str(data["outcome"]), data["detail"], wall_time)
        elif tag == records.BEGIN:
            self.is_capped = data.get("max_bytes") is not None
            self.header = Header(
                *(int(data["world_size"]), str(data["chief"]), bool(data["all_workers"])),
                Position.from_json(data["start"]),
                *(dict(data["framework"]), dict(data["process"]), wall_time),
            )

    def _report(self, offset: int, cause: str) -> None:
        self.damage.append(f"The record in {self._stream.place(offset)} is damaged: {cause}.")
        log.warning("smhook: %s", self.damage[-1])


def _starts(counts: Array) -> Integers:
    return np.cumsum(counts, dtype=np.int64) - counts


def _extended(old: Array, new: Array) -> Array:
    return np.concatenate([old, new]) if len(old) else new
