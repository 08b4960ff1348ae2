"""A run's journals, kept up to date with its files."""

import copy

from smhook._messages import nearest
from smhook.exceptions import RunNotFound
from smhook.format import paths, run_file
from smhook.reader import smdebug
from smhook.reader.native_source import NativeSource
from smhook.reader.timeline import Timeline, Window
from smhook.reader.trainings import newest_launch, sort_into_trainings
from smhook.storage import Store


class Run:
    """All of a run's trainings, and the timeline of one. It stays with that one as more come."""

    def __init__(
        self,
        store: Store,
        attempt: int | None = None,
        window: Window | None = None,
        training: int | None = None,
    ) -> None:
        self.store = store
        #: Whether one training or attempt was asked for, in place of the newest launch.
        self.is_narrowed = attempt is not None or training is not None
        self._attempt = attempt
        self._window = window
        self._sources = _open_sources(store)
        for source in self._sources:
            source.refresh()
        self._sort()
        self.name = self._choose(training)
        self._make_timeline()

    def refresh(self) -> bool:
        # Once smhook has written beside smdebug's steps, those no longer change.
        is_continued = bool(self._sources and self._sources[-1].journals)
        changes = [source.refresh() for source in self._sources[-1 if is_continued else 0 :]]
        if any(changes):
            self._sort()
            if self.name not in self.trainings:
                self.name = self._newest()
            self._make_timeline()
        return any(changes)

    def still_of(self, name: str) -> "Run":
        """One training as it is now. It never looks at the store, so a sweep's cost one listing."""
        still = copy.copy(self)
        still._sources, still.is_narrowed = [], True
        if name != self.name:
            still.name, still._attempt = name, None
            still._make_timeline()
        return still

    @property
    def covered(self) -> list[str]:
        """The trainings that a verdict is about."""
        return [self.name] if self.is_narrowed else newest_launch(self.trainings) or [self.name]

    def _sort(self) -> None:
        journals = (journal for source in self._sources for journal in source.journals)
        self.trainings = sort_into_trainings(journals)
        self.numbers = {name: number for number, name in enumerate(self.trainings)}

    def _choose(self, training: int | None) -> str:
        names, url = list(self.trainings), self.store.url
        if training is not None:
            if training >= len(names):
                hint = nearest("", map(str, range(len(names))))
                raise RunNotFound(f"{url} has no training {training}. {hint}")
            names, url = [names[training]], f"Training {training} of {url}"
        if self._attempt is None:
            return self._newest() if training is None else names[0]
        attempts = {x.attempt: name for name in names for x in self.trainings[name]}
        if self._attempt not in attempts:
            hint = nearest("", map(str, attempts))
            raise RunNotFound(f"{url} has no attempt {self._attempt}. {hint}")
        return attempts[self._attempt]

    def _newest(self) -> str:
        names = newest_launch(self.trainings)
        with_steps = [x for x in names if any(len(each.rows) for each in self.trainings[x])]
        return (with_steps or names or [""])[-1]

    def _make_timeline(self) -> None:
        self.timeline = Timeline(self.trainings.get(self.name, ()), self._attempt, self._window)


def _open_sources(store: Store) -> list[smdebug.SmdebugSource | NativeSource]:
    """What smdebug wrote in the folder, if anything, is attempt 0. smhook's own come after."""
    earlier = [smdebug.SmdebugSource(store)] if smdebug.is_present(store) else []
    try:
        run_file.check(store.read(paths.RUN_FILE, 0, 1 << 20), store.url_of(paths.RUN_FILE))
    except FileNotFoundError:
        # Another worker can be ahead of the chief, which writes run.json.
        if not earlier and not any(map(paths.parse_segment, store.sizes(paths.STEPS))):
            raise RunNotFound(f"There is no run at {store.url}: it has no run.json.") from None
    return [*earlier, NativeSource(store)]
