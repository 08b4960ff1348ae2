"""A folder that smdebug wrote, or is writing."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from smhook._messages import log
from smhook.exceptions import DamagedData
from smhook.format import dtypes
from smhook.format.records import MALFORMED
from smhook.reader.journal import Ending, Header, Journal
from smhook.reader.smdebug import layout, naming, records, steps
from smhook.reader.smdebug.collections import StoredCollections
from smhook.reader.smdebug.journal import SmdebugJournal
from smhook.reader.smdebug.layout import COLLECTIONS, EVENTS, INDEX, File, StepKey, files_in
from smhook.reader.smdebug.records import Place
from smhook.reader.smdebug.steps import SavedStep
from smhook.storage import Store
from smhook.values.info import NUMBER_KINDS, Spec, TensorInfo
from smhook.values.step import Note

_STEPS_AT_ONCE = 256
_LARGEST_JSON = 256 << 20
#: Listing two files for each step is slow, and a run with no end marker is listed at every query.
#: Beyond this many steps, a listing is trusted for ten times as long as it took.
_MANY_STEPS = 500


def is_present(store: Store) -> bool:
    """Whether smdebug wrote here. A job that was killed early has not every folder."""
    return any(files_in(store, folder) for folder in (COLLECTIONS, INDEX, EVENTS))


def verify(store: Store) -> list[str]:
    """Read every record, and give a line for each fault. smdebug has no checksum of values."""
    source = SmdebugSource(store)
    source.refresh()
    faults = [line for journal in source.journals for line in journal.damage]
    for journal in source.journals:
        for row in range(len(journal.rows)):
            faults += _faults_in(journal, row)
    return list(dict.fromkeys(faults))


def _faults_in(journal: Journal, row: int) -> list[str]:
    faults = []
    for name in journal.layout(row).whole:
        try:
            journal.tensor(row, name)
        except DamagedData as error:
            faults.append(str(error))
    try:
        next(journal.details([row]))
    except DamagedData as error:
        return faults or [str(error)]
    return faults


class SmdebugSource:
    def __init__(self, store: Store) -> None:
        self.journals: Sequence[Journal] = ()
        self._store = store
        self._collections = StoredCollections()
        self._collection_files: dict[StepKey, File] = {}
        self._steps: dict[StepKey, SavedStep] = {}
        #: The index and the event file from which each step was read.
        self._read_from: dict[StepKey, tuple[File | None, File | None]] = {}
        self._names: dict[str, None] = {}
        self._infos: dict[str, TensorInfo] = {}
        #: What is wrong with a file as a whole, by its path.
        self._damage: dict[str, str] = {}
        self._reported: set[str] = set()
        self._ended = False
        self._fresh_until = 0.0

    def refresh(self) -> bool:
        began = time.monotonic()
        if began < self._fresh_until:
            return False
        # Asked first, so that the listing has all that a job which has ended wrote.
        was_ended, self._ended = self._ended, self._store.exists(layout.END_MARKER)
        has_new_collections = self._read_collections()
        indexes, event_files = files_in(self._store, INDEX), files_in(self._store, EVENTS)
        found = {key: (indexes.get(key), event_files.get(key)) for key in indexes | event_files}
        listing_secs = time.monotonic() - began
        changed = found != self._read_from or has_new_collections or self._ended != was_ended
        if changed:
            self._take(found)
        if len(found) > _MANY_STEPS:
            self._fresh_until = time.monotonic() + 10 * listing_secs
        return changed

    def _take(self, found: dict[StepKey, tuple[File | None, File | None]]) -> None:
        new = sorted(key for key, files in found.items() if self._read_from.get(key) != files)
        for key in (*new, *(self._steps.keys() - found.keys())):
            self._steps.pop(key, None)
        self._read_from = found
        batches = [new[at : at + _STEPS_AT_ONCE] for at in range(0, len(new), _STEPS_AT_ONCE)]
        for batch in batches:
            self._read_steps(batch)
        collections = self._collections
        self._infos = naming.infer(list(self._names), collections.framework, collections.holding)
        for batch in batches:
            self._read_numbers([self._steps[key] for key in batch if key in self._steps])
        self.journals = self._make_journals()

    def _read_collections(self) -> bool:
        listed = files_in(self._store, COLLECTIONS)
        new = [file for key, file in listed.items() if self._collection_files.get(key) != file]
        self._collection_files = listed
        for file, data in zip(new, self._read_json_files(new), strict=True):
            with self._reading(file):
                self._collections.add(data)
        return bool(new)

    def _read_steps(self, keys: Sequence[StepKey]) -> None:
        indexes = [index for key in keys if (index := self._read_from[key][0])]
        data = dict(zip(indexes, self._read_json_files(indexes), strict=True))
        for key in keys:
            (index, event_file), step = self._read_from[key], None
            if index is not None:
                with self._reading(index):
                    step = steps.from_index(data[index], event_file)
            if step is None and event_file is not None:
                step = steps.from_events(self._store.read(event_file.path), event_file)
            if step is not None:
                self._steps[key] = step
                self._names |= step.names

    def _read_json_files(self, files: Sequence[File]) -> list[bytes]:
        spans = [(file.path, 0, min(file.size, _LARGEST_JSON)) for file in files if file.size]
        data = iter(self._store.read_many(spans))
        return [next(data) if file.size else b"" for file in files]

    @contextlib.contextmanager
    def _reading(self, file: File) -> Iterator[None]:
        self._damage.pop(file.path, None)
        try:
            yield
        except MALFORMED as error:
            self._damage[file.path] = f"{self._store.url_of(file.path)} is damaged: {error!r}."

    def _read_numbers(self, saved: Sequence[SavedStep]) -> None:
        """Fetch each step's time, and its losses and other single numbers."""
        starts = {
            id(step): Place(step.event_file.path, 0, records.TIME_BYTES)
            for step in saved
            if step.event_file and step.event_file.size
        }
        small = [
            (step, name, place)
            for step in saved
            for name, place in step.whole.items()
            if self._infos[name].kind in NUMBER_KINDS
            and place.end - place.start <= 3 * len(name) + 160
        ]
        data = records.read_places(self._store, [*starts.values(), *(x for _, _, x in small)])
        for step in saved:
            if id(step) in starts:
                step.wall_time = records.wall_time(data[starts[id(step)]])
        for step, name, place in small:
            try:
                value = records.parse(data[place], name)
            except MALFORMED as error:
                step.damage.append((place, str(error)))
                del step.whole[name]
                continue
            # A float64 must hold the number exactly.
            is_exact = value.dtype.kind in "fb" or (
                value.dtype.kind in "iu" and (abs(value) < 2**53).all()
            )
            if value.size == 1 and is_exact:
                spec = Spec(dtypes.name_of(value.dtype) or "", value.shape)
                step.numbers[name] = float(value.item()), spec
                del step.whole[name]

    def _make_journals(self) -> list[Journal]:
        by_worker: dict[str, dict[int, SavedStep]] = {
            key.worker: {} for key in (*self._collection_files, *self._read_from)
        }
        for key, step in self._steps.items():
            if step.names:
                by_worker[key.worker][key.global_step] = step
        workers = sorted(by_worker, key=lambda name: (not by_worker[name], len(name), name))
        times = [step.wall_time for step in self._steps.values() if step.wall_time]
        # Once the job has ended, nothing is gained by waiting for a worker that never wrote.
        expected = max(len(workers), 0 if self._ended else self._collections.worker_count)
        framework = {"name": self._collections.framework}
        journals: list[Journal] = []
        for worker in workers:
            journal = SmdebugJournal(self._store, worker, by_worker[worker])
            journal.infos = self._infos
            journal.header = Header(
                expected, workers[0], True, framework=framework, wall_time=min(times, default=0)
            )
            if self._ended:
                journal.ending = Ending("finished", wall_time=journal.last_written)
            journals.append(journal)
        for chief in journals[:1]:
            chief.damage = self._list_damage()
            chief.notes = [
                Note("smdebug", {}, worker=chief.worker),
                Note(
                    "collections", {"collections": self._collections.described}, worker=chief.worker
                ),
            ]
        return journals

    def _list_damage(self) -> list[str]:
        store, lines = self._store, list(self._damage.values())
        for step in self._steps.values():
            lines += [f"The record in {x.describe(store)} is damaged: {y}." for x, y in step.damage]
        for key, (index, _) in self._read_from.items():
            if self._ended and index and key not in self._steps and index.path not in self._damage:
                lines.append(f"The event file of {store.url_of(index.path)} is missing.")
        for line in lines:
            if line not in self._reported:
                log.warning("smhook: %s", line)
        self._reported.update(lines)
        return lines
