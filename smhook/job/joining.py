"""How the ranks of a launch agree on an attempt and its first step, through the store alone.

The first rank to write creates the attempt's file; each later one adopts it and takes a seat.
A rank that finds no attempt of its launch, or its own seat there taken, opens the next. A rank
that has nothing to write only looks.
"""

import contextlib
import hashlib
import json
import secrets
import socket
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import psutil

from smhook._messages import log
from smhook.cluster.process import this_launch
from smhook.cluster.worker import Worker
from smhook.config.settings import Settings
from smhook.exceptions import StorageError
from smhook.format import paths, records, run_file
from smhook.format.paths import AttemptId
from smhook.job.history import Continued, Earlier, Evidence, History, Resume
from smhook.job.trail import Trail
from smhook.model.mode import Mode
from smhook.storage import Store
from smhook.values import names
from smhook.values.position import Position

_CLOCK_SKEW_SECS = 60.0
#: How long the first step waits to learn that the store is out.
_ANSWER_SECS = 5.0
_MOST_RACES = 100


@dataclass(frozen=True)
class Ticket:
    """An attempt, as its file in `attempts/` has it."""

    attempt: AttemptId
    start: Position
    #: A digest of all that the ranks of one launch have in common.
    launch: str
    #: The rank that opened it, and whether that process took part in the attempt before.
    rank: int
    follows_on: bool = False
    training: str = ""
    #: Whether it continues that training, and whether from its end, knowing no other step.
    is_resumed: bool = False
    carries_on: bool = False
    #: The name of the program's start, as the rank that opened it has it.
    program: str = field(default_factory=this_launch)
    host: str = field(default_factory=socket.gethostname)
    opened: float = field(default_factory=time.time)
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    def is_of(self, launch: str, training: str) -> bool:
        return (self.launch, self.training) == (launch, training)

    def encode(self) -> bytes:
        fields = asdict(self) | {"start": self.start.to_json()}
        del fields["attempt"]
        return records.encode_json(fields) + b"\n"

    @classmethod
    def read(cls, store: Store, attempt: AttemptId) -> "Ticket | None":
        """None if the file is missing or damaged."""
        with contextlib.suppress(FileNotFoundError, *records.MALFORMED):
            data = json.loads(store.read(paths.attempt_file(attempt), 0, 1 << 16))
            read = {"start": Position.from_json(data["start"]), "opened": float(data["opened"])}
            return cls(attempt, **{"program": ""} | data | read)
        return None


class _Visit(NamedTuple):
    ticket: Ticket
    was_seated: bool
    end: Position
    restarts: int | None


#: This process's last attempt, by run and rank.
_visits: dict[tuple[str, int], _Visit] = {}
#: By run, its history when the newest hook was made.
_forecasts: dict[str, History] = {}


def forecast(store: Store, settings: Settings) -> None:
    """Look while the store is known to work, so that an outage at the first step costs nothing."""
    history = History(store, settings.chief_worker)
    history.keep_for_an_outage()
    _forecasts[store.url] = history


class Joining:
    """One rank's way into one attempt: `find_attempt`, `take_seat` before it writes, `leave`."""

    def __init__(
        self, store: Store, settings: Settings, worker: Worker, evidence: Evidence, is_repeat: bool
    ) -> None:
        assert worker.rank is not None
        self._store = store
        self._chief = settings.chief_worker
        self._worker = worker
        self._rank = worker.rank
        self._resume = evidence.resume or Resume()
        self._overwrite = settings.overwrite and not is_repeat
        common = (worker.world_size, settings.chief_worker, settings.save_all_workers)
        self._launch = hashlib.sha256(repr((common, worker.launch.names)).encode()).hexdigest()[:16]
        self._visit = self._left = _visits.get((store.url, self._rank))
        self._evidence, self._may_resume = evidence, settings.resume is not False
        self.is_restart = False
        if worker.launch.restarts:
            self._take_as_restart()
        self.ticket = Ticket(AttemptId(0, 0), Position(), self._launch, self._rank)
        #: The weights of the training that is continued, so far.
        self.trail = Trail()
        self.optimizers: list[Mapping[str, Any]] = []
        self._is_opening = True
        self._is_seated = self._is_guessed = False

    @property
    def start(self) -> Position:
        """This rank's first step. Ranks that evaluate more or less share only the TRAIN count."""
        agreed, visit = self.ticket.start, self._visit
        if self._resume.position is not None:
            return self._resume.position
        if visit and self._carries_on_from(visit) and visit.end.trained == agreed.trained:
            return _furthest(agreed, visit.end)
        return agreed

    def find_attempt(self) -> None:
        """Find the launch's attempt, or work out what it will be. Nothing is written."""
        try:
            self._check_answers()
            self._find()
        except StorageError:
            self._guess()
        self.leave(self.start)

    def take_seat(self, is_committed: bool) -> dict[str, bytes]:
        """Enter the attempt, and return the files that an outage kept from the store.

        A rank that loses the race to open it looks again, unless it `is_committed` to its number
        and the winner is of its own launch.
        """
        self._is_seated = True
        try:
            if not self._is_guessed:
                with contextlib.suppress(StorageError):
                    self._take_seat(is_committed)
                    return {}
        finally:
            self.leave(self.start)
        return {
            paths.RUN_FILE: run_file.encode(),
            paths.attempt_file(self.ticket.attempt): self.ticket.encode(),
            paths.seat(self.ticket.attempt, self._rank): b"",
        }

    def leave(self, end: Position) -> None:
        """Remember the attempt for this process's next, unless that has begun."""
        key = (self._store.url, self._rank)
        if _visits.get(key) is self._left:
            restarts = self._worker.launch.restarts
            self._left = _visits[key] = _Visit(self.ticket, self._is_seated, end, restarts)

    def follows_own_launch(self) -> bool:
        """Whether this start of the program opened the attempt before, in any of its processes."""
        attempt = self.ticket.attempt
        if attempt.number and not self._is_guessed:
            with contextlib.suppress(StorageError):
                before = Ticket.read(self._store, AttemptId(attempt.generation, attempt.number - 1))
                return before is not None and before.program == self.ticket.program
        return False

    def _take_as_restart(self) -> None:
        """A restart continues one training. Those that the process begins after it are new."""
        launch, self._overwrite = self._worker.launch, False
        self.is_restart = not (self._visit and self._visit.restarts == launch.restarts)
        if self.is_restart and self._may_resume:
            self._evidence = replace(self._evidence, restarted_job=launch.job)

    def _take_seat(self, is_committed: bool) -> None:
        if is_committed:
            self._check_answers()
        for _ in range(_MOST_RACES):
            if not self._is_opening or self._open():
                break
            winner = Ticket.read(self._store, self.ticket.attempt) if is_committed else None
            if is_committed and (winner is None or winner.launch == self._launch):
                self._is_opening = False
            else:
                self._find()
        if not self._is_opening:
            self._store.put(paths.seat(self.ticket.attempt, self._rank), b"")

    def _check_answers(self) -> None:
        self._store.limited(_ANSWER_SECS, tries=2).exists(paths.RUN_FILE)

    def _find(self) -> None:
        history, self.trail = History(self._store, self._chief), Trail()
        if self._worker.launch.restarts is None and history.has_job(self._worker.launch.job):
            self._take_as_restart()
        waiting = self._attempt_to_join(history.attempts)
        self._is_opening = waiting is None
        self.ticket = waiting or self._next_attempt(history, history.attempts)
        if waiting and waiting.is_resumed and self._worker.name == self._chief:
            self._inherit(history, history.last_of(waiting.training))

    def _inherit(self, history: History, earlier: Earlier | None) -> None:
        self.trail = earlier.trail.thinned() if earlier else Trail()
        # A process that starts many models from one another, as federated clients, resumes none.
        is_resume = earlier and not (self._visit and history.has_sibling(earlier))
        notes = earlier.journal.notes if earlier and is_resume else ()
        self.optimizers = [each.data for each in notes if each.kind == names.OPTIMIZER]

    def _guess(self) -> None:
        """Do without the store: go by the forecast, and by this process's last attempt since."""
        history = _forecasts.get(self._store.url)
        known = [*history.attempts] if history else []
        known += [self._visit.ticket.attempt] if self._visit else []
        if history is None and not known:
            # A number that no earlier attempt can have, and that ranks are likely to share.
            known, self._overwrite = [AttemptId(0, int(time.time()) // 3600)], False
        self.ticket = self._next_attempt(history, sorted(known))
        self._is_guessed = True

    def _attempt_to_join(self, known: list[AttemptId]) -> Ticket | None:
        """The first of this launch's attempts that this rank has yet to take part in."""
        found, born = None, psutil.Process().create_time()
        for attempt in reversed(known if self._worker.world_size > 1 else []):
            ticket = Ticket.read(self._store, attempt)
            if ticket is None:
                break
            skew = 0.0 if ticket.host == socket.gethostname() else _CLOCK_SKEW_SECS
            is_older = ticket.opened + skew < born
            if ticket.launch != self._launch and not is_older:
                continue  # another job's, beside this one
            is_ours = ticket.launch == self._launch
            if not is_ours or (is_older and self._worker.launch.has_met) or self._was_in(ticket):
                break
            found = ticket
            if not ticket.follows_on:
                break
        return found

    def _was_in(self, ticket: Ticket) -> bool:
        visit = self._visit
        only_looked = visit and not visit.was_seated and visit.ticket.attempt == ticket.attempt
        if only_looked or ticket.rank == self._rank:
            return True
        return self._store.exists(paths.seat(ticket.attempt, self._rank))

    def _next_attempt(self, history: History | None, known: list[AttemptId]) -> Ticket:
        attempt = known[-1].following if known else AttemptId(0, 0)
        if known and self._overwrite:
            attempt = AttemptId(attempt.generation + 1, 0)
        if attempt.number == 0 and history and history.has_smdebug:
            attempt = attempt.following
        ticket = Ticket(attempt, Position(), self._launch, self._rank, self._follows(attempt))
        continued = None
        if history and not self._overwrite:
            continued = history.continued_by(self._evidence)
        if history is None or continued is None:
            # The same for all ranks that open it at once, and for no other job.
            name = f"{attempt}-{self._launch if self._worker.world_size > 1 else ticket.token}"
            return replace(ticket, training=name, start=self._resume.start)
        self._inherit(history, continued.after)
        return replace(
            ticket,
            training=continued.training,
            start=continued.start or self._end_of(continued),
            is_resumed=True,
            carries_on=continued.start is None,
        )

    def _end_of(self, continued: Continued) -> Position:
        """Just after the training's last committed step."""
        after, visit = continued.after, self._visit
        end = after.timeline.position if after else Position()
        if visit is None or not visit.ticket.is_of(self._launch, continued.training):
            return end
        # Slower ranks, or the spool, may still be writing the steps that this process finished.
        if after is None or after.attempt < visit.ticket.attempt:
            return _furthest(end, visit.end)
        if after.attempt == visit.ticket.attempt and not after.timeline.has_failed():
            return _furthest(end, visit.end)
        return end

    def _carries_on_from(self, visit: _Visit) -> bool:
        return self.ticket.carries_on and visit.ticket.is_of(self._launch, self.ticket.training)

    def _follows(self, attempt: AttemptId) -> bool:
        """Whether this process, in this launch, was in an attempt before."""
        visit = self._visit
        return bool(visit and visit.ticket.launch == self._launch and attempt.number)

    def _open(self) -> bool:
        """False if another process got there first."""
        store, ticket = self._store, self.ticket
        # Listed first: until the attempt's file exists, no rank of this launch has written.
        folders = paths.FOLDERS if self._overwrite else ()
        earlier = [path for folder in folders for path in store.sizes(folder) if paths.is_own(path)]
        (stored,) = store.read_present([(paths.RUN_FILE, 0, 1 << 20)])
        if stored is None or run_file.check(stored, store.url) < run_file.FORMAT_VERSION:
            store.put(paths.RUN_FILE, run_file.encode())
        if not store.put_new(paths.attempt_file(ticket.attempt), ticket.encode()):
            return False
        try:
            store.delete(earlier)
        except OSError as error:
            log.warning("smhook: overwrite has hidden the earlier attempts, but: %s", error)
        return True


def _furthest(one: Position, other: Position) -> Position:
    counts = {mode: max(one.mode_steps[mode], other.mode_steps[mode]) for mode in Mode}
    return Position(max(one.global_step, other.global_step), counts)
