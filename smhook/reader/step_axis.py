"""A run's job and its steps: how far it has come, and waiting for more."""

import numbers
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum

import numpy as np

from smhook.exceptions import (
    ConfigError,
    NoMoreData,
    StepNotYetAvailable,
    StepUnavailable,
    WaitTimeout,
)
from smhook.model.mode import Mode, as_mode
from smhook.reader import query
from smhook.reader.journal import Integers
from smhook.reader.listing import HEALTH_HINT, Listing
from smhook.reader.run import Run
from smhook.reader.timeline import AttemptInfo, Timeline
from smhook.reader.trainings import HYPERPARAMETERS, TrainingInfo
from smhook.storage import LocalStore
from smhook.values.statistics import Floats
from smhook.values.step import Note, Step

DEFAULT_WAIT_SECS = 600.0

#: Each is given a run's URL before it is read, so that this process's hooks can store their steps.
own_writers: list[Callable[[str], None]] = []


def catch_up_with(url: str) -> None:
    for writer in own_writers:
        writer(url)


class StepState(Enum):
    UNAVAILABLE = 0
    AVAILABLE = 1
    NOT_YET_AVAILABLE = 2


def polls(timeout: float) -> Iterator[bool]:
    """Yields at growing intervals; True for the last time, once `timeout` has passed."""
    deadline, pause = time.monotonic() + timeout, 0.02
    while (left := deadline - time.monotonic()) > 0:
        yield False
        time.sleep(min(pause, left))
        pause = min(2 * pause, 1.0)
    yield True


class StepAxis:
    """The half of Trial that needs to know no tensor."""

    def __init__(self, run: Run) -> None:
        self.path = run.store.url
        self._run = run
        self._with_health = False
        self._listed: Listing | None = None
        self._ended = False
        self._looked_at = time.monotonic()
        is_cheap = isinstance(run.store, LocalStore) and len(run.timeline.views) <= 8
        self._rest_secs = 0.0 if is_cheap else 2.0

    @property
    def _timeline(self) -> Timeline:
        return self._run.timeline

    def _listing(self, timeline: Timeline) -> Listing:
        if self._listed is None or self._listed.timeline is not timeline:
            self._listed = Listing(timeline, self._with_health)
        return self._listed

    def _current(self) -> Timeline:
        # A run that has ended may still be continued or overwritten.
        if not self._ended or time.monotonic() - self._looked_at >= self._rest_secs:
            self.refresh()
        return self._timeline

    def refresh(self) -> bool:
        """Look at the store again, and return whether anything is new."""
        catch_up_with(self.path)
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

    @property
    def training(self) -> int:
        """The number of the training shown."""
        return self._run.numbers.get(self._run.name, 0)

    def trainings(self) -> list[TrainingInfo]:
        """All of the run's trainings, oldest first."""
        self._current()
        infos = []
        for name, number in self._run.numbers.items():
            timeline = self._run.still_of(name).timeline
            attempts, notes = list(timeline.attempts), timeline.notes(HYPERPARAMETERS)
            status = timeline.describe(attempts[-1]).status
            infos.append(TrainingInfo(number, attempts, status, notes[0].data if notes else {}))
        return infos

    def attempts(self) -> list[AttemptInfo]:
        """Each start that wrote to the run, or to the training asked for, with how it ended."""
        self._current()
        run, infos = self._run, []
        for name in [run.name] if run.is_narrowed else run.trainings:
            timeline, number = run.still_of(name).timeline, run.numbers.get(name, 0)
            infos += [replace(timeline.describe(x), training=number) for x in timeline.attempts]
        return sorted(infos, key=lambda info: info.number)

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
        return self._current().notes(kind)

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
        mask = timeline.in_mode(mode, show_incomplete_steps) & self._listing(timeline).steps
        return list(timeline.numbers(mode)[mask].tolist())

    def modes(self) -> list[Mode]:
        timeline = self._current()
        used = np.unique(timeline.modes[self._listing(timeline).steps]).tolist()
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
            is_saved = self._is_listed(step, mode)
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
        for _ in polls(timeout):
            while waiting:
                state = self.has_passed_step(waiting[0], mode)
                if state is StepState.NOT_YET_AVAILABLE:
                    break
                step = waiting.pop(0)
                if state is StepState.UNAVAILABLE:
                    raise self._missing(step, mode, NoMoreData)
            if not waiting:
                return
        raise WaitTimeout(f"{mode.name} step {waiting[0]} did not come within {timeout:g} s.")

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
            for _ in polls(timeout):
                seen, ended, timeline = self._timeline, self.loaded_all_steps, self._timeline
                for number, journals in timeline.attempts.items():
                    names = {journal.name for journal in journals}
                    if writers.isdisjoint(names):
                        start = min(start, timeline.describe(number).first_step)
                    writers |= names
                steps = timeline.global_steps[timeline.in_mode(Mode.GLOBAL)]
                steps = steps[steps >= start]
                is_ready = worker is None or ended or worker in query.workers(timeline)
                if len(steps) and is_ready:
                    yield from query.steps(timeline, steps, worker)
                    start = int(steps[-1]) + 1
                if ended:
                    return
                if timeline is not seen or (len(steps) and is_ready):
                    time.sleep(0.05)
                    break
            else:
                raise WaitTimeout(f"Nothing was written to {self.path} for {timeout:g} s.")

    def _locate(self, step: int, mode: Mode) -> int:
        """The global number of a saved step."""
        if not isinstance(step, numbers.Real):
            raise ConfigError(f"A step must be a whole number, not {step!r}.")
        place = self._timeline.place_of(step, mode)
        if place is None:
            place = self._current().place_of(step, mode)
        if place is None:
            raise self._missing(step, mode, StepUnavailable)
        return int(self._timeline.global_steps[place])

    def _locate_listed(self, step: int, mode: Mode) -> int:
        """As `_locate`, for a step that `steps` lists."""
        global_step = self._locate(step, mode)
        if not self._is_listed(step, mode):
            raise self._missing(step, mode, StepUnavailable)
        return global_step

    def _is_listed(self, step: int, mode: Mode) -> bool:
        place = self._timeline.place_of(step, mode)
        return place is not None and bool(self._listing(self._timeline).steps[place])

    def _missing(self, step: int, mode: Mode, after_the_end: type[Exception]) -> Exception:
        timeline = self._timeline
        if timeline.state_is_final(step, mode) and not self._is_listed(step, mode):
            saved = timeline.numbers(mode)[timeline.in_mode(mode) & self._listing(timeline).steps]
            hint = f" The nearest is {saved[np.abs(saved - step).argmin()]}." if len(saved) else ""
            if timeline.place_of(step, mode) is not None:
                hint += f" {HEALTH_HINT}"
            return StepUnavailable(f"{mode.name} step {step} was not saved.{hint}")
        if self.loaded_all_steps:
            return after_the_end(f"The job ended before {mode.name} step {step} was complete.")
        return StepNotYetAvailable(f"The job has not saved {mode.name} step {step} yet.")
