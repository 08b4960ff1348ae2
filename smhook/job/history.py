"""What earlier attempts left in a run, and which training a new start belongs to.

Every rank asks at once, so an answer costs a few requests however many ranks wrote.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from smhook.format import paths
from smhook.format.paths import AttemptId
from smhook.job import trail
from smhook.job.trail import Trail
from smhook.model.mode import Mode
from smhook.reader import smdebug
from smhook.reader.journal import Header, Journal
from smhook.reader.native_source import NativeSource, list_writers
from smhook.reader.timeline import Timeline
from smhook.storage import Store
from smhook.values.position import Position
from smhook.values.statistics import Floats

#: How far back a start is looked for, since other jobs may have used the run in between.
_MOST_ATTEMPTS_SEARCHED = 4
#: In a larger job, the chief's last step stands for all ranks'.
_MOST_RANKS_READ = 16


@dataclass(frozen=True)
class Resume:
    """Word that a start continues a training, with as much as is known of which and where."""

    training: str | None = None
    position: Position | None = None
    train_step: int | None = None
    #: False where only the step is known, as for a booster that starts at round 0.
    is_evidence: bool = True

    @property
    def start(self) -> Position:
        """The first step, where the run has nothing to add."""
        return self.position or position_at(self.train_step or 0)


@dataclass(frozen=True)
class Evidence:
    """All that a start brings to show that it continues a training."""

    resume: Resume | None = None
    #: The launcher's name for a job that it is starting again.
    restarted_job: str | None = None
    #: The model's weights, given a trail's names, and the optimizer's count of its updates.
    weights: Callable[[Sequence[str]], Floats] | None = None
    updates: Callable[[], int | None] = lambda: None


class Continued(NamedTuple):
    training: str
    #: None for after the last step that was committed.
    start: Position | None
    #: The training's last attempt, if the run has it.
    after: "Earlier | None"


@dataclass
class Earlier:
    """An attempt, by its chief's journal."""

    attempt: AttemptId
    journal: Journal
    _load_all: Callable[[], Sequence[Journal]] = field(repr=False)

    @property
    def header(self) -> Header:
        return self.journal.settings

    @cached_property
    def trail(self) -> Trail:
        return Trail.from_notes(x.data for x in self.journal.notes if x.kind == trail.NOTE)

    @cached_property
    def timeline(self) -> Timeline:
        if 1 < self.header.world_size <= _MOST_RANKS_READ:
            return Timeline(self._load_all(), None)
        return Timeline([self.journal], None, chief_alone=True)


class History:
    """Read as it is asked for, and then kept."""

    def __init__(self, store: Store, chief: str) -> None:
        self._store = store
        self._chief = chief
        self._loaded: dict[AttemptId, Earlier | None] = {}
        self._is_offline = False

    @cached_property
    def attempts(self) -> list[AttemptId]:
        """Oldest first. One whose file is lost counts too."""
        store = self._store
        known = sorted(filter(None, map(paths.parse_attempt_file, store.sizes(paths.ATTEMPTS))))
        if not known:
            return sorted({files.attempt for files in list_writers(store).values()})
        while list_writers(store, f"{(following := known[-1].following)}-"):
            known.append(following)
        return known

    @cached_property
    def has_smdebug(self) -> bool:
        """Its steps count as attempt 0."""
        return smdebug.is_present(self._store)

    def keep_for_an_outage(self) -> None:
        """Read now what a resume is most likely to need, and never ask the store again."""
        _ = self.has_smdebug, [each.timeline for each in itertools.islice(self._earlier(), 1)]
        self._is_offline = True

    def continued_by(self, evidence: Evidence) -> Continued | None:
        """None for a new training."""
        resume = evidence.resume
        if resume and resume.training is not None:
            return Continued(resume.training, resume.position, self.last_of(resume.training))
        earlier, train_step = self._trained_by_weights(evidence)
        if earlier is None and evidence.restarted_job is not None:
            jobs = (evidence.restarted_job, "")
            earlier = next((x for x in self._recent() if x.header.job in jobs), None)
        if earlier is None and resume and resume.is_evidence:
            earlier = next(self._earlier(), None)
        if earlier is None:
            return None
        if resume and resume.train_step is not None:
            train_step = resume.train_step
        training, start = earlier.header.training, resume.position if resume else None
        if start is None and train_step is not None:
            start = self._position_before(train_step, training)
        return Continued(training, start, earlier)

    def has_job(self, job: str) -> bool:
        return any(each.header.job == job for each in self._recent())

    def has_sibling(self, earlier: Earlier) -> bool:
        """Whether its process made another attempt."""
        others = (each for each in self._recent() if each is not earlier)
        return any(each.header.process == earlier.header.process for each in others)

    def last_of(self, training: str) -> Earlier | None:
        return next((x for x in self._recent() if x.header.training == training), None)

    def _trained_by_weights(self, evidence: Evidence) -> tuple[Earlier | None, int | None]:
        """The attempt that made the model's state, and the TRAIN step if the optimizer tells it."""
        if evidence.weights is None:
            return None, None
        for place, earlier in enumerate(self._recent()):
            known = earlier.trail
            if not known.samples:  # sharded weights leave no trail, and the optimizer must do
                if place == 0 and (updates := evidence.updates()):
                    reached = earlier.timeline.position.trained
                    return earlier, updates if updates <= reached else None
                continue
            values = evidence.weights(known.names)
            if (sample := known.nearest(values, is_expected=True)) is None:
                continue
            if (updates := evidence.updates()) and sample.updates is not None:
                return earlier, max(sample.train_step + updates - sample.updates, 0)
            if updates or known.nearest(values):
                return earlier, None
        return None, None

    def _position_before(self, train_step: int, training: str) -> Position:
        """Where the training stood when this TRAIN step was next."""
        counts, after_last_kept = position_at(train_step).mode_steps, 0
        for earlier in self._earlier():
            start = earlier.header.start
            if earlier.header.training == training and start.trained <= train_step:
                rows = earlier.journal.rows
                repeated = (rows["mode"] == Mode.TRAIN.value) & (rows["mode_step"] >= train_step)
                kept = rows[: repeated.argmax()] if repeated.any() else rows
                last = {x: kept["mode_step"][kept["mode"] == x.value].max(initial=-1) for x in Mode}
                counts = {x: max(counts[x], start.mode_steps[x], int(last[x]) + 1) for x in Mode}
                after_last_kept = int(kept["global_step"].max(initial=-1)) + 1
                break
        return Position(max(after_last_kept, sum(counts.values())), counts)

    def _recent(self) -> Iterator[Earlier]:
        return itertools.islice(self._earlier(), _MOST_ATTEMPTS_SEARCHED)

    def _earlier(self) -> Iterator[Earlier]:
        """Newest first."""
        attempts = [x for x in self.attempts if x.generation == self.attempts[-1].generation]
        for attempt in reversed(attempts):
            if attempt not in self._loaded and not self._is_offline:
                self._loaded[attempt] = self._load(attempt)
            if earlier := self._loaded.get(attempt):
                yield earlier
        if self.has_smdebug and not self._is_offline:
            source = smdebug.SmdebugSource(self._store)
            source.refresh()
            for journal in source.journals[:1]:
                yield Earlier(AttemptId(0, 0), journal, lambda: source.journals)

    def _load(self, attempt: AttemptId) -> Earlier | None:
        def journals(worker: str = "", most: int | None = None) -> Sequence[Journal]:
            source = NativeSource(self._store)
            writers = list_writers(self._store, f"{attempt}-{worker}")
            source.load(dict(itertools.islice(writers.items(), most)))
            return source.journals

        for journal in journals(f"{self._chief}-", 1) or journals(most=1):
            if not journal.is_void and (journal.header or len(journal.rows)):
                return Earlier(attempt, journal, journals)
        return None


def position_at(train_step: int, mode: Mode = Mode.TRAIN) -> Position:
    return Position(train_step, dict.fromkeys(Mode, 0) | {mode: train_step})
