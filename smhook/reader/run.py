"""A run's journals, kept up to date with its files."""

from collections.abc import Sequence
from typing import Protocol

from smhook.exceptions import RunNotFound
from smhook.format import paths, run_file
from smhook.reader import smdebug
from smhook.reader.journal import Journal
from smhook.reader.native_source import NativeSource
from smhook.reader.timeline import Timeline, Window
from smhook.storage import Store


class Source(Protocol):
    """The journals of a run in one format."""

    @property
    def journals(self) -> Sequence[Journal]: ...

    def refresh(self) -> bool:
        """Look at the store again, and return whether anything is new."""


class Run:
    def __init__(
        self, store: Store, attempt: int | None = None, window: Window | None = None
    ) -> None:
        self.store = store
        self._attempt = attempt
        self._window = window
        self._sources = _open_sources(store)
        for source in self._sources:
            source.refresh()
        self.timeline = self._make_timeline()

    def refresh(self) -> bool:
        # Once smhook has carried on from smdebug's steps, those no longer change.
        is_continued = bool(self._sources[-1].journals)
        changes = [source.refresh() for source in self._sources[-1 if is_continued else 0 :]]
        if any(changes):
            self.timeline = self._make_timeline()
        return any(changes)

    def _make_timeline(self) -> Timeline:
        journals = [journal for source in self._sources for journal in source.journals]
        return Timeline(journals, self._attempt, self._window)


def _open_sources(store: Store) -> list[Source]:
    """What smdebug wrote in the folder, if anything, is attempt 0. smhook's own come after."""
    earlier = [smdebug.SmdebugSource(store)] if smdebug.is_present(store) else []
    try:
        run_file.check(store.read(paths.RUN_FILE, 0, 1 << 20), store.url_of(paths.RUN_FILE))
    except FileNotFoundError:
        # Another worker can be ahead of the chief, which writes run.json.
        if not earlier and not any(map(paths.parse_segment, store.sizes(paths.STEPS))):
            raise RunNotFound(f"There is no run at {store.url}: it has no run.json.") from None
    return [*earlier, NativeSource(store)]
