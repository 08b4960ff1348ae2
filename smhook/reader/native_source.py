"""The journals of a run in smhook's own format, kept up to date with its files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from smhook.format import paths
from smhook.format.paths import AttemptId
from smhook.reader.journal import Journal
from smhook.reader.native import NativeJournal
from smhook.reader.stream import Segment
from smhook.storage import Store
from smhook.storage.store import Span

_BATCH_BYTES = 64 << 20


@dataclass
class WriterFiles:
    """The files of one step stream: segments, and each index by its start."""

    attempt: AttemptId
    worker: str
    segments: list[Segment] = field(default_factory=list)
    indexes: dict[int, Span] = field(default_factory=dict)


def list_writers(store: Store, prefix: str = "") -> dict[str, WriterFiles]:
    """The writers whose names start so. What an `overwrite` has not yet removed is left out."""
    writers: dict[str, WriterFiles] = {}
    for path, size in store.sizes(paths.STEPS, prefix).items():
        if name := paths.parse_segment(path):
            files = writers.setdefault(name.writer, WriterFiles(name.attempt, name.worker))
            if name.is_index:
                files.indexes[name.start] = paths.index(name.writer, name.start), 0, size
            else:
                files.segments.append(Segment(name.start, name.start + size, path))
    newest = max((files.attempt.generation for files in writers.values()), default=0)
    return {name: x for name, x in sorted(writers.items()) if x.attempt.generation == newest}


class NativeSource:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._journals: dict[str, NativeJournal] = {}

    @property
    def journals(self) -> Sequence[Journal]:
        return list(self._journals.values())

    def refresh(self) -> bool:
        """Look at the store again, and return whether anything is new."""
        changed = self.load(list_writers(self._store))
        if changed and any(journal.is_capped for journal in self._journals.values()):
            self._find_evicted()
        return changed

    def load(self, writers: Mapping[str, WriterFiles]) -> bool:
        """Hold the journals of these writers, and return whether anything is new."""
        changed = not self._journals.keys() <= writers.keys()
        self._journals = {
            name: self._journals.get(name)
            or NativeJournal(self._store, name, files.attempt.number, files.worker)
            for name, files in writers.items()
        }
        for batch in self._batches(writers):
            # The requests of many workers go out together.
            spans = [span for _, wanted in batch for span in wanted]
            fetched = dict(zip(spans, self._store.read_present(spans), strict=True))
            for journal, wanted in batch:
                changed |= journal.catch_up({span: fetched.pop(span) for span in wanted})
        return changed

    def _find_evicted(self) -> None:
        """Listed after the steps, so that every segment that they point at was there before."""
        oldest: dict[str, int] = {}
        for name in filter(None, map(paths.parse_segment, self._store.sizes(paths.TENSORS))):
            oldest[name.writer] = min(name.start, oldest.get(name.writer, name.start))
        for writer, journal in self._journals.items():
            journal.evicted_before = oldest.get(writer, 2**62)

    def _batches(
        self, writers: Mapping[str, WriterFiles]
    ) -> Iterator[list[tuple[NativeJournal, list[Span]]]]:
        batch, size = [], 0
        for name, files in writers.items():
            journal = self._journals[name]
            if (wanted := journal.plan(files.segments, files.indexes)) is not None:
                batch.append((journal, wanted))
                size += sum(end - start for _, start, end in wanted)
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        yield batch
