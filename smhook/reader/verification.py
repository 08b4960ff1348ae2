"""Checking every record of a run, and rebuilding its indexes from them."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from smhook.exceptions import DamagedData, RunNotFound
from smhook.format import frames, paths, records, run_file
from smhook.format.index import Index
from smhook.reader import smdebug
from smhook.reader.native import NativeJournal
from smhook.reader.native_source import WriterFiles, list_writers
from smhook.reader.stored import Fault, StoredTensor, decode_stored
from smhook.storage import Store

_BATCH_BYTES = 32 << 20
_BATCH_ROWS = 65536

Progress = Callable[[list[str]], Iterable[str]]


@dataclass
class Verdict:
    damage: list[Fault] = field(default_factory=list)
    #: What `repair` has mended, and so is not in `damage`.
    repaired: list[Fault] = field(default_factory=list)
    #: What is no damage but worth knowing, such as the torn last record of a killed job.
    remarks: list[str] = field(default_factory=list)
    step_records: int = 0
    tensors: int = 0
    bytes_read: int = 0
    indexes_written: int = 0


def verify(
    store: Store,
    repair: bool = False,
    progress: Progress = iter,
    attempts: set[int] | None = None,
    tensors: bool = True,
) -> Verdict:
    """Raises RunNotFound and UnsupportedFormat. `repair` never changes an event file.

    Without `tensors`, only step records and indexes are checked.
    """
    verdict, writers = Verdict(), list_writers(store)
    has_smdebug = smdebug.is_present(store)
    _check_run_file(store, verdict, bool(writers), has_smdebug, repair)
    if has_smdebug and tensors:
        verdict.damage += [Fault(None, None, line) for line in smdebug.verify(store)]
        verdict.remarks.append("smdebug's records have no checksum, so only their form is checked.")
    writers = {k: x for k, x in writers.items() if attempts is None or x.attempt.number in attempts}
    checks = {name: _WriterCheck(store, name, files, verdict) for name, files in writers.items()}
    for name in progress(list(checks)):
        checks[name].check_steps(repair)
    is_capped = any(check.journal.is_capped for check in checks.values())
    for name in progress(list(checks) if tensors else []):
        checks.pop(name).check_tensors(is_capped)
    return verdict


def _check_run_file(
    store: Store, verdict: Verdict, has_writers: bool, has_smdebug: bool, repair: bool
) -> None:
    url = store.url_of(paths.RUN_FILE)
    try:
        run_file.check(store.read(paths.RUN_FILE, 0, 1 << 20), url)
        return
    except FileNotFoundError:
        if not (has_writers or has_smdebug):
            raise RunNotFound(f"There is no run at {store.url}: it has no run.json.") from None
        if not has_writers:
            return
        fault = Fault(url, 0, f"{url} is missing.")
    except DamagedData as error:
        if not has_writers:
            raise
        fault = Fault(url, 0, str(error))
    if repair:
        store.put(paths.RUN_FILE, run_file.encode())
    (verdict.repaired if repair else verdict.damage).append(fault)


class _WriterCheck:
    def __init__(self, store: Store, name: str, files: WriterFiles, verdict: Verdict) -> None:
        self._store = store
        self._name = name
        self._indexes = files.indexes
        self._verdict = verdict
        self.journal = NativeJournal(store, name, files.attempt.number, files.worker)
        self.journal.on_fault = verdict.damage.append
        self._stream = self.journal.stream
        self._stream.set_segments(files.segments)

    def check_steps(self, repair: bool) -> None:
        stored, faults = self._stored_indexes()
        scanned, unindexed = self._scan(stored, faults)
        end = scanned[-1].end if scanned else 0
        self.journal.take(scanned)
        rows = range(len(self.journal.rows))
        for first in rows[::_BATCH_ROWS]:
            self.journal.damaged(rows[first:][:_BATCH_ROWS])  # each goes to `on_fault`
        self._verdict.step_records += len(self.journal.rows)
        self._verdict.bytes_read += self._stream.end
        # Only a writer that was killed, or is at work, leaves a last record that no index covers.
        promised = max((index.end for index in stored.values()), default=0)
        if promised > end:
            self._verdict.damage.append(self.journal.fault_at(end, "it is cut short or missing"))
        elif end < self._stream.end:
            where = "in {} at offset {}".format(*self._stream.place(end))
            self._verdict.remarks.append(f"The last record, {where}, is unfinished.")
        if repair:
            self._store.delete(paths.index(self._name, start) for start in faults)
            for index in unindexed:
                self._store.put(paths.index(self._name, index.start), index.encode())
            self._verdict.indexes_written += len(unindexed)
        elif unindexed and self.journal.ending and not faults and promised <= end:
            self._verdict.remarks.append(f"{self._name} lacks an index, so it opens more slowly.")
        (self._verdict.repaired if repair else self._verdict.damage).extend(faults.values())

    def check_tensors(self, is_capped: bool) -> None:
        listed = self._store.sizes(f"{paths.TENSORS}/{self._name}")
        sizes = {path: size for path, size in listed.items() if paths.parse_segment(path)}
        oldest, evicted = min(sizes, default="~"), 0
        for path, group in itertools.groupby(self.journal.stored_tensors(), lambda x: x.path):
            tensors = list(group)
            try:
                if path not in sizes:
                    raise FileNotFoundError(path)
                self._check_segment(path, sizes.pop(path), tensors)
            except FileNotFoundError:
                # A job at work may evict it while it is being read.
                if is_capped and (path <= oldest or path in listed):
                    evicted += len(tensors)
                    continue
                url = self._store.url_of(path)
                steps = f"steps {tensors[0].step} to {tensors[-1].step}"
                self._verdict.damage.append(Fault(url, 0, f"{url}, with {steps}, is missing."))
        for path, size in sizes.items():
            with contextlib.suppress(FileNotFoundError):
                self._check_segment(path, size, [])
        if evicted:
            self._verdict.remarks.append(f"max_bytes removed {evicted} tensors of {self._name}.")

    def _index_fault(self, start: int, cause: object) -> Fault:
        url = self._store.url_of(paths.index(self._name, start))
        return Fault(url, 0, f"The index {url} is damaged: {cause}. --repair rebuilds it.")

    def _stored_indexes(self) -> tuple[dict[int, Index], dict[int, Fault]]:
        stored, faults = {}, {}
        found = self._store.read_present(list(self._indexes.values()))
        for start, data in zip(self._indexes, found, strict=True):
            try:
                index = Index.decode(data or b"")
                if index.start != start:
                    raise ValueError("it is another file's")
                stored[start] = index
            except records.MALFORMED as error:
                faults[start] = self._index_fault(start, error)
        return stored, faults

    def _scan(
        self, stored: dict[int, Index], faults: dict[int, Fault]
    ) -> tuple[list[Index], list[Index]]:
        """The whole stream in stretches, and those of them that no good index covers."""
        scanned, unindexed, offset = [], [], 0
        while offset < self._stream.end:
            index, claimed = Index(offset), stored.get(offset)
            following = min((at for at in stored if at > offset), default=self._stream.end)
            while self._stream.scan(index, claimed.end if claimed else following):
                if claimed is None and index.end - index.start >= _BATCH_BYTES:
                    break
            if index.end == offset:
                break
            is_covered = claimed is not None and self._stream.is_unbroken(offset, claimed.end)
            # Where records are damaged, their index is the better copy, and is kept.
            if claimed and is_covered and not index.damage and index.encode() != claimed.encode():
                faults[offset] = self._index_fault(offset, "it disagrees with the records")
            if not is_covered or offset in faults:
                unindexed.append(index)
            scanned.append(index)
            offset = index.end
        return scanned, unindexed

    def _check_segment(self, path: str, size: int, tensors: list[StoredTensor]) -> None:
        self._verdict.bytes_read += size
        self._verdict.tensors += len(tensors)
        checked_to = 0
        for batch in _batches(tensors):
            first = max(batch[0].start, 0)
            data = memoryview(self._store.read(path, first, batch[-1].end))
            for tensor in batch:
                self._check_unclaimed(path, checked_to, min(tensor.start, size))
                checked_to = max(checked_to, tensor.end)
                try:
                    decode_stored(tensor, data[max(tensor.start - first, 0) : tensor.end - first])
                except records.MALFORMED as error:
                    self._verdict.damage.append(tensor.fault(self._store, error))
        self._check_unclaimed(path, checked_to, size)

    def _check_unclaimed(self, path: str, start: int, end: int) -> None:
        """Records that no step points at, since theirs was never committed or is damaged."""
        url, size = self._store.url_of(path), _BATCH_BYTES
        while start < end:
            data, reached = self._store.read(path, start, min(end, start + size)), 0
            for offset, reached, payload in frames.scan(data):  # noqa: B007
                if payload is None:
                    fault = Fault.of_record(url, start + offset, "its checksum does not match")
                    self._verdict.damage.append(fault)
            if len(data) < size:
                return
            start, size = start + reached, _BATCH_BYTES if reached else 4 * size


def _batches(tensors: list[StoredTensor]) -> Iterator[list[StoredTensor]]:
    batch: list[StoredTensor] = []
    for tensor in tensors:
        if batch and (tensor.start != batch[-1].end or tensor.end - batch[0].start > _BATCH_BYTES):
            yield batch
            batch = []
        batch.append(tensor)
    if batch:
        yield batch
