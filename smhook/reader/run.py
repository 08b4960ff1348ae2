"""A run's journals, kept up to date with its files."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from smhook.exceptions import RunNotFound
from smhook.format import paths, run_file
from smhook.reader.journal import Journal
from smhook.reader.native import NativeJournal
from smhook.reader.timeline import Timeline, Window
from smhook.storage import Store


class Source(Protocol):
    """The journals of a run in one format."""

    @property
    def journals(self) -> Sequence[Journal]: ...

    def refresh(self) -> bool:
        """Look at the store again, and return whether anything is new."""


class NativeSource:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._journals: dict[str, NativeJournal] = {}
        self._fetched: set[str] = set()

    @property
    def journals(self) -> Sequence[Journal]:
        return list(self._journals.values())

    def refresh(self) -> bool:
        segments: dict[str, dict[int, int]] = defaultdict(dict)
        wanted = []
        for path, size in sorted(self._store.sizes(paths.STEPS).items()):
            name = paths.parse_segment(path)
            if name is None:
                continue
            if name.writer not in self._journals:
                journal = NativeJournal(self._store, name.writer, name.attempt, name.worker)
                self._journals[name.writer] = journal
            if not name.is_index:
                segments[name.writer][name.start] = size
            elif path not in self._fetched and self._journals[name.writer].wants_index(name.start):
                wanted.append((name, (path, 0, size)))
        indexes: dict[str, dict[int, bytes]] = defaultdict(dict)
        fetched = self._store.read_many([span for _, span in wanted])
        for (name, (path, _, _)), data in zip(wanted, fetched, strict=True):
            indexes[name.writer][name.start] = data
            self._fetched.add(path)
        del fetched
        removed = self._journals.keys() - segments.keys()
        for writer in removed:
            del self._journals[writer]
        changed = [
            journal.refresh(segments[writer], indexes.pop(writer, {}))
            for writer, journal in self._journals.items()
        ]
        return bool(removed) or any(changed)


class Run:
    def __init__(
        self, store: Store, attempt: int | None = None, window: Window | None = None
    ) -> None:
        self.store = store
        self._attempt = attempt
        self._window = window
        self._source = _open_source(store)
        self._source.refresh()
        self.timeline = Timeline(self._source.journals, attempt, window)

    def refresh(self) -> bool:
        changed = self._source.refresh()
        if changed:
            self.timeline = Timeline(self._source.journals, self._attempt, self._window)
        return changed


def _open_source(store: Store) -> Source:
    try:
        run_file.check(store.read(paths.RUN_FILE, 0, 1 << 20), store.url_of(paths.RUN_FILE))
    except FileNotFoundError:
        # Another worker can be ahead of the chief, which writes run.json.
        if not any(map(paths.parse_segment, store.sizes(paths.STEPS))):
            raise RunNotFound(f"There is no run at {store.url}: it has no run.json.") from None
    return NativeSource(store)
