"""A run's journals, kept up to date with its files."""

from collections.abc import Sequence
from typing import Protocol

from smhook.exceptions import RunNotFound
from smhook.format import paths, run_file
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
