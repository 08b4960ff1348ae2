"""A run, as its reader sees it."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np

from smhook import notebook
from smhook._messages import nearest
from smhook.config import checks
from smhook.config.collection import Collection
from smhook.exceptions import (
    ConfigError,
    NoMoreData,
    RunNotFound,
    StepNotYetAvailable,
    StepUnavailable,
    TensorUnavailable,
    WaitTimeout,
)
from smhook.model.info import Kind, TensorInfo
from smhook.model.mode import Mode, as_mode
from smhook.model.statistics import Array, Floats
from smhook.model.step import Note, Step
from smhook.reader import query, tabular
from smhook.reader.collections import stored_collections
from smhook.reader.journal import Integers
from smhook.reader.run import Run
from smhook.reader.tensor import Tensor
from smhook.reader.timeline import AttemptInfo, Timeline
from smhook.storage import LocalStore, open_store

if TYPE_CHECKING:
    import pandas

DEFAULT_WAIT_SECS = 600.0
_MOST_ROWS_SHOWN = 30


class StepState(Enum):
    UNAVAILABLE = 0
    AVAILABLE = 1
    NOT_YET_AVAILABLE = 2


def create_trial(
    path: str | os.PathLike[str],
    name: str | None = None,
    *,
    attempt: int | None = None,
    range_steps: tuple[int | None, int | None] | None = None,
    timeout: float = 0.0,
    **smdebug_options: Any,
) -> "Trial":
    """Open the run at a path or URL, finished or not.

    Where attempts repeat steps the newest is shown; `attempt` shows one alone, counting from 0.
    `range_steps` limits the global steps, end excluded. `timeout` is how long to wait for a run
    that does not exist yet.
    """
    for option in smdebug_options.keys() - _SMDEBUG_OPTIONS:
        valid = {"attempt", "name", "range_steps", "timeout"}
        raise ConfigError(f"create_trial has no argument {option!r}. {nearest(option, valid)}")
    store = open_store(path)
    for is_last_try in _polls(timeout):
        try:
            run = Run(store, attempt, range_steps)
            break
        except RunNotFound:
            if is_last_try:
                raise
    if attempt is not None and attempt not in run.timeline.attempts:
        hint = nearest("", map(str, run.timeline.attempts))
        raise RunNotFound(f"{store.url} has no attempt {attempt}. {hint}")
    return Trial(run, name or store.url.rpartition("/")[2])


#: They tuned smdebug's reader, and are accepted so that its scripts run.
_SMDEBUG_OPTIONS = {"profiler", "output_dir", "parallel", "check", "index_mode", "cache"}


def _polls(timeout: float) -> Iterator[bool]:
    """Yields at growing intervals; True for the last time, once `timeout` has passed."""
    deadline, pause = time.monotonic() + timeout, 0.02
    while (left := deadline - time.monotonic()) > 0:
        yield False
        time.sleep(min(pause, left))
        pause = min(2 * pause, 1.0)
    yield True


class Trial:
    """Steps are numbered within `mode`; GLOBAL counts all.

    While the job may still be running, listing steps or names, or asking for one that is not
    there, looks at the store again.
    """

    def __init__(self, run: Run, name: str) -> None:
        self.name = name
        self.path = run.store.url
        self._run = run
        self._ended = False
        self._looked_at = time.monotonic()
        is_cheap = isinstance(run.store, LocalStore) and len(run.timeline.views) <= 8
        self._rest_secs = 0.0 if is_cheap else 2.0

    def __repr__(self) -> str:
        timeline = self._timeline
        counts = f"{len(timeline.global_steps)} steps, {len(timeline.infos)} tensors"
        return f"Trial({self.path!r}, {counts})"

    def _repr_html_(self) -> str:
        infos = self.infos()
        counts = [f"{len(self.steps(mode))} {mode.name}" for mode in self.modes() or [Mode.GLOBAL]]
        caption = f"{self.path} ({self.status}): {', '.join(counts)} steps, {len(infos)} tensors"
        rows: list[Sequence[object]] = [
            (info.name, info.kind, info.layer, info.layer_type) for info in infos
        ]
        if len(rows) > _MOST_ROWS_SHOWN:
            rows[_MOST_ROWS_SHOWN:] = [(f"{len(rows) - _MOST_ROWS_SHOWN} more", "", None, None)]
        return notebook.table(caption, ("tensor", "kind", "layer", "layer type"), rows)

    @property
    def _timeline(self) -> Timeline:
        return self._run.timeline

    def _current(self) -> Timeline:
        # A run that has ended may still be continued or overwritten.
        if not self._ended or time.monotonic() - self._looked_at >= self._rest_secs:
            self.refresh()
        return self._timeline

    def refresh(self) -> bool:
        """Look at the store again, and return whether anything is new."""
        # Asked first: a process that is dead now has written all that the listing will show.
        had_ended = self._timeline.has_ended()
        changed = self._run.refresh()
        self._ended = had_ended and self._timeline.has_ended()
        self._looked_at = time.monotonic()
        return changed

    # The job

    @property
    def loaded_all_steps(self) -> bool:
        """Whether the job has ended, and all that it wrote has been seen."""
        if self._current().has_ended():
            self._current()
        return self._ended

    def attempts(self) -> list[AttemptInfo]:
        """Each launch that wrote to the run, with how it ended."""
        timeline = self._current()
        return [timeline.describe(number) for number in timeline.attempts]

    @property
    def status(self) -> str:
        """The status of the latest attempt shown: see AttemptInfo."""
        timeline = self._current()
        return (
            timeline.describe(timeline.latest[0].attempt).status if timeline.latest else "unknown"
        )

    def workers(self) -> list[str]:
        return query.workers(self._current())

    def notes(self, kind: str | None = None) -> list[Note]:
        """What the hook recorded beside tensors, such as "notice" and "gap", oldest first."""
        notes = [note for view in self._current().views for note in view.notes]
        return sorted((x for x in notes if kind in (None, x.kind)), key=lambda x: x.wall_time)

    def read_attachment(self, name: str, worker: str, attempt: int) -> bytes:
        """A file that a note of this worker and attempt names."""
        for journal in self._timeline.attempts.get(attempt, ()):
            if journal.worker == worker:
                return journal.attachment(name)
        raise FileNotFoundError(f"{self.path} has no {name} from {worker} in attempt {attempt}.")

    @property
    def damage(self) -> list[str]:
        """The damaged records met while opening. `smhook verify` checks all of them."""
        return [line for view in self._timeline.views for line in view.journal.damage]

    # Steps

    def steps(
        self, mode: Mode | None = Mode.GLOBAL, show_incomplete_steps: bool = False
    ) -> list[int]:
        """The saved steps. An incomplete one is one that some worker has not finished."""
        timeline, mode = self._current(), as_mode(mode or Mode.GLOBAL)
        return list(timeline.numbers(mode)[timeline.in_mode(mode, show_incomplete_steps)].tolist())

    def modes(self) -> list[Mode]:
        used = np.unique(self._current().modes).tolist()
        return [Mode(value) for value in used if value != Mode.GLOBAL.value]

    def mode_modestep(self, global_step: int) -> tuple[Mode, int]:
        global_step, timeline = self._locate(global_step, Mode.GLOBAL), self._timeline
        place = timeline.global_steps.searchsorted(global_step)
        return Mode(int(timeline.modes[place])), int(timeline.mode_steps[place])

    def mode(self, global_step: int) -> Mode:
        return self.mode_modestep(global_step)[0]

    def mode_step(self, global_step: int) -> int:
        return self.mode_modestep(global_step)[1]

    def global_step(self, mode: Mode, mode_step: int) -> int:
        return self._locate(mode_step, as_mode(mode))

    def has_passed_step(self, step: int, mode: Mode = Mode.GLOBAL) -> StepState:
        mode = as_mode(mode)
        if self._timeline.state_is_final(step, mode) or self._current().state_is_final(step, mode):
            is_saved = self._timeline.place_of(step, mode) is not None
            return StepState.AVAILABLE if is_saved else StepState.UNAVAILABLE
        if self.loaded_all_steps:
            is_final = self._timeline.state_is_final(step, mode)
            return self.has_passed_step(step, mode) if is_final else StepState.UNAVAILABLE
        return StepState.NOT_YET_AVAILABLE

    def wait_for_steps(
        self,
        required_steps: Iterable[int],
        mode: Mode = Mode.GLOBAL,
        timeout: float = DEFAULT_WAIT_SECS,
    ) -> None:
        """Return once all the steps can be read.

        Raises StepUnavailable for one that was passed unsaved, NoMoreData if the job ends
        first, and WaitTimeout after `timeout` seconds.
        """
        waiting, mode = list(required_steps), as_mode(mode)
        for _ in _polls(timeout):
            while waiting and (state := self.has_passed_step(waiting[0], mode)) != _NOT_YET:
                step = waiting.pop(0)
                if state is StepState.UNAVAILABLE:
                    raise self._missing(step, mode, NoMoreData)
            if not waiting:
                return
        raise WaitTimeout(f"{mode.name} step {waiting[0]} did not come within {timeout:g} s.")

    def iter_steps(
        self, mode: Mode = Mode.GLOBAL, worker: str | None = None, start: int = 0
    ) -> Iterator[Step]:
        """The complete steps saved so far, from global step `start`, as rules see them."""
        timeline = self._current()
        steps = timeline.global_steps[timeline.in_mode(as_mode(mode))]
        return query.steps(timeline, steps[steps >= start], worker)

    def follow(
        self, worker: str | None = None, timeout: float = DEFAULT_WAIT_SECS
    ) -> Iterator[Step]:
        """Every step, those to come included, until the job ends.

        Raises WaitTimeout if nothing new is written for `timeout` seconds. After a restart from
        a checkpoint, the repeated steps come again.
        """
        start, writers = 0, set[str]()
        while True:
            for _ in _polls(timeout):
                seen, ended, timeline = self._timeline, self.loaded_all_steps, self._timeline
                for number, journals in timeline.attempts.items():
                    names = {journal.name for journal in journals}
                    if writers.isdisjoint(names):
                        start = min(start, timeline.describe(number).first_step)
                    writers |= names
                steps = timeline.global_steps[timeline.in_mode(Mode.GLOBAL)]
                steps = steps[steps >= start]
                if len(steps) and (worker is None or ended or worker in query.workers(timeline)):
                    yield from query.steps(timeline, steps, worker)
                    start = int(steps[-1]) + 1
                if ended:
                    return
                if timeline is not seen or len(steps):
                    time.sleep(0.05)
                    break
            else:
                raise WaitTimeout(f"Nothing was written to {self.path} for {timeout:g} s.")

    def _locate(self, step: int, mode: Mode) -> int:
        """The global number of a saved step."""
        place = self._timeline.place_of(step, mode)
        if place is None:
            place = self._current().place_of(step, mode)
        if place is None:
            raise self._missing(step, mode, StepUnavailable)
        return int(self._timeline.global_steps[place])

    def _missing(self, step: int, mode: Mode, after_the_end: type[Exception]) -> Exception:
        if (
            self._timeline.state_is_final(step, mode)
            and self._timeline.place_of(step, mode) is None
        ):
            saved = self._timeline.numbers(mode)[self._timeline.in_mode(mode)]
            closest = (
                f" The nearest is {saved[np.abs(saved - step).argmin()]}." if len(saved) else ""
            )
            return StepUnavailable(f"{mode.name} step {step} was not saved.{closest}")
        if self.loaded_all_steps:
            return after_the_end(f"The job ended before {mode.name} step {step} was complete.")
        return StepNotYetAvailable(f"The job has not saved {mode.name} step {step} yet.")

    # Tensors

    def tensor_names(
        self,
        show_prefixed_tensors: bool = False,
        *,
        step: int | None = None,
        mode: Mode = Mode.GLOBAL,
        regex: str | Sequence[str] | None = None,
        collection: str | Collection | None = None,
    ) -> list[str]:
        """Sorted names, of all tensors or of those that pass each filter given."""
        timeline, mode = self._current(), as_mode(mode)
        names = set(timeline.infos)
        if step is not None:
            at = self._locate(step, mode)
            names = {x for v in self._timeline.views for x in query.names_in(v, v.rows_at(at))}
        elif mode is not Mode.GLOBAL:
            views = timeline.views
            names = {x for v in views for x in query.names_in(v, v.rows["mode"] == mode.value)}
        if regex is not None:
            patterns = checks.patterns("regex", regex)
            names = {name for name in names if any(re.search(x, name) for x in patterns)}
        if collection is not None:
            chosen = collection if isinstance(collection, str) else collection.name
            names &= self.collection(chosen).tensor_names
        return sorted(names)

    def infos(self, *kinds: Kind | str) -> list[TensorInfo]:
        """What is known of the tensors of these kinds, or of all, in execution order."""
        infos = [x for x in self._current().infos.values() if not kinds or x.kind in kinds]
        return sorted(infos, key=lambda info: (info.order is None, info.order or 0))

    def has_tensor(self, tname: str) -> bool:
        return tname in self._timeline.infos or tname in self._current().infos

    def tensor(self, tname: str) -> Tensor:
        if not self.has_tensor(tname):
            hint = nearest(tname, self._timeline.infos)
            raise TensorUnavailable(f"{self.path} has no tensor {tname!r}. {hint}")
        return Tensor(self, tname)

    def collections(self) -> dict[str, Collection]:
        return stored_collections(self.notes("collections"), self._timeline.infos.values())

    def collection(self, coll_name: str) -> Collection:
        collections = self.collections()
        if coll_name not in collections:
            hint = nearest(coll_name, collections)
            raise TensorUnavailable(f"{self.path} has no collection {coll_name!r}. {hint}")
        return collections[coll_name]

    def inputs(self, step: int, mode: Mode = Mode.GLOBAL) -> list[Array]:
        """The model's inputs at this step."""
        return self._values_of(Kind.BATCH, step, mode)

    def labels(self, step: int, mode: Mode = Mode.GLOBAL) -> list[Array]:
        return self._values_of(Kind.LABEL, step, mode)

    def predictions(self, step: int, mode: Mode = Mode.GLOBAL) -> list[Array]:
        return self._values_of(Kind.PREDICTION, step, mode)

    def _values_of(self, kind: Kind, step: int, mode: Mode) -> list[Array]:
        saved = set(self.tensor_names(step=step, mode=mode))
        names = [info.name for info in self.infos(kind) if info.name in saved]
        if not names:
            raise TensorUnavailable(f"Step {step} has no tensor of kind {kind}.")
        return [self.tensor(name).value(step, mode) for name in names]

    def table(
        self,
        names: Sequence[str],
        statistics: Sequence[str],
        mode: Mode = Mode.GLOBAL,
        worker: str | None = None,
    ) -> tuple[Integers, Floats]:
        """Many series in one pass: steps, and values by step, name and statistic.

        A step is listed if it has all the statistics for any of the names; the rest is NaN.
        """
        timeline, mode = self._current(), as_mode(mode)
        places, values, _ = query.table(timeline, names, statistics, timeline.in_mode(mode), worker)
        return timeline.numbers(mode)[places], values

    def to_pandas(
        self, mode: Mode = Mode.GLOBAL, regex: str | Sequence[str] | None = None
    ) -> "pandas.DataFrame":
        """Every scalar and stored statistic, one number a row: see `tabular.COLUMNS`."""
        return tabular.to_pandas(self, as_mode(mode), set(self.tensor_names(regex=regex)))


_NOT_YET = StepState.NOT_YET_AVAILABLE
