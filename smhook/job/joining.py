"""How the ranks of a launch agree on an attempt and its first step, through the store alone.

The first rank to write creates the attempt's file; each later one adopts it and takes a seat.
A rank that finds the newest attempt made by another launch, or its own seat there taken, opens
the next. A rank that has nothing to write only looks.
"""

import contextlib
import hashlib
import json
import secrets
import socket
import time
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

import psutil

from smhook._messages import log
from smhook.cluster.worker import Worker
from smhook.config.settings import Settings
from smhook.exceptions import StorageError
from smhook.format import paths, records, run_file
from smhook.format.paths import AttemptId
from smhook.model.mode import Mode, Position
from smhook.reader import smdebug
from smhook.reader.native_source import NativeSource, list_writers
from smhook.reader.timeline import Timeline
from smhook.storage import Store

_CLOCK_SKEW_SECS = 60.0
#: How long the first step waits to learn that the store is out.
_ANSWER_SECS = 5.0
#: In a larger job only the chief forecasts: each reads the last attempt of every worker.
_MOST_RANKS_FORECASTING = 16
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
    host: str = field(default_factory=socket.gethostname)
    opened: float = field(default_factory=time.time)
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    def encode(self) -> bytes:
        fields = asdict(self) | {"start": self.start.to_json()}
        del fields["attempt"]
        return records.encode_json(fields) + b"\n"

    @classmethod
    def read(cls, store: Store, attempt: AttemptId) -> "Ticket | None":
        """None if the file is missing or damaged."""
        with contextlib.suppress(FileNotFoundError, *records.MALFORMED):
            data = json.loads(store.read(paths.attempt_file(attempt), 0, 1 << 16))
            return cls(
                *(attempt, Position.from_json(data["start"]), data["launch"], data["rank"]),
                *(data["follows_on"], data["host"], float(data["opened"]), data["token"]),
            )
        return None


class _Visit(NamedTuple):
    ticket: Ticket
    was_seated: bool
    end: Position


#: This process's last attempt, by run and rank.
_visits: dict[tuple[str, int], _Visit] = {}
#: By run, what `look` found when the newest hook was made.
_forecasts: dict[str, Ticket] = {}


def forecast(store: Store, settings: Settings, worker: Worker) -> None:
    """Look while the store is known to work, so that an outage at the first step costs nothing."""
    _forecasts.pop(store.url, None)
    is_small = worker.world_size <= _MOST_RANKS_FORECASTING
    if worker.rank is not None and (is_small or worker.name == settings.chief_worker):
        joining = Joining(store, settings, worker, None, is_repeat=False)
        joining._find()
        _forecasts[store.url] = joining.ticket


class Joining:
    """One rank's way into one attempt: `look`, then `sit` before it writes, then `leave`."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        worker: Worker,
        resume_at: Position | None,
        is_repeat: bool,
    ) -> None:
        assert worker.rank is not None
        self._store = store
        self._worker = worker
        self._rank = worker.rank
        self._resume_at = resume_at
        self._overwrite = settings.overwrite and not (is_repeat or worker.launch.is_restart)
        common = (worker.world_size, settings.chief_worker, settings.save_all_workers)
        self._launch = hashlib.sha256(repr((common, worker.launch.names)).encode()).hexdigest()[:16]
        self._visit = _visits.get((store.url, self._rank))
        self.ticket = Ticket(AttemptId(0, 0), resume_at or Position(), self._launch, self._rank)
        self._is_opening = True
        self._is_seated = self._is_guessed = False

    @property
    def start(self) -> Position:
        """This rank's first step. Ranks that evaluate more or less share only the TRAIN count."""
        agreed, visit = self.ticket.start, self._visit
        if self._resume_at is not None:
            return self._resume_at
        if visit and self._follows(self.ticket.attempt) and _trained(visit.end) == _trained(agreed):
            return _furthest(agreed, visit.end)
        return agreed

    def look(self) -> None:
        """Find the launch's attempt, or work out what it will be. Nothing is written."""
        try:
            self._check_answers()
            self._find()
        except StorageError:
            if not self._guess():
                raise

    def sit(self, is_committed: bool) -> dict[str, bytes]:
        """Enter the attempt, and return the files that an outage kept from the store.

        A rank that loses the race to open it looks again, unless it `is_committed` to its number.
        """
        self._is_seated = True
        if not self._is_guessed:
            with contextlib.suppress(StorageError):
                if is_committed:
                    self._check_answers()
                tries_left = 0 if is_committed else _MOST_RACES
                while self._is_opening and not self._open():
                    if tries_left := max(0, tries_left - 1):
                        self._find()
                    else:
                        self._is_opening = False
                if not self._is_opening:
                    self._store.put(paths.seat(self.ticket.attempt, self._rank), b"")
                return {}
        return {
            paths.RUN_FILE: run_file.encode(),
            paths.attempt_file(self.ticket.attempt): self.ticket.encode(),
            paths.seat(self.ticket.attempt, self._rank): b"",
        }

    def leave(self, end: Position) -> None:
        _visits[self._store.url, self._rank] = _Visit(self.ticket, self._is_seated, end)

    def _check_answers(self) -> None:
        self._store.limited(_ANSWER_SECS, tries=2).exists(paths.RUN_FILE)

    def _known(self) -> list[AttemptId]:
        return sorted(
            filter(None, map(paths.parse_attempt_file, self._store.sizes(paths.ATTEMPTS)))
        )

    def _find(self) -> None:
        known = self._known()
        waiting = self._attempt_to_join(known)
        self._is_opening = waiting is None
        self.ticket = waiting or self._next_attempt(known)

    def _guess(self) -> bool:
        """Do without the store: go by the forecast, or by this process's last attempt since."""
        visit, expected = self._visit, _forecasts.get(self._store.url)
        if expected is None:
            return False
        attempt, start = expected.attempt, expected.start
        if visit and visit.ticket.attempt >= attempt:
            attempt, start = self._after(visit.ticket.attempt), Position()
        if visit and self._follows(attempt):
            start = _furthest(start, visit.end)
        self.ticket = replace(self.ticket, attempt=attempt, start=self._resume_at or start)
        self._is_guessed = True
        return True

    def _attempt_to_join(self, known: list[AttemptId]) -> Ticket | None:
        """The first of the newest launch's attempts that this rank has yet to take part in."""
        found = None
        for attempt in reversed(known if self._worker.world_size > 1 else []):
            ticket = Ticket.read(self._store, attempt)
            if ticket is None or not self._is_of_this_launch(ticket) or self._was_in(ticket):
                break
            found = ticket
            if not ticket.follows_on:
                break
        return found

    def _is_of_this_launch(self, ticket: Ticket) -> bool:
        if ticket.launch != self._launch or not self._worker.launch.has_met:
            return ticket.launch == self._launch
        skew = 0.0 if ticket.host == socket.gethostname() else _CLOCK_SKEW_SECS
        return bool(psutil.Process().create_time() <= ticket.opened + skew)

    def _was_in(self, ticket: Ticket) -> bool:
        visit = self._visit
        only_looked = visit and not visit.was_seated and visit.ticket.attempt == ticket.attempt
        if only_looked or ticket.rank == self._rank:
            return True
        return self._store.exists(paths.seat(ticket.attempt, self._rank))

    def _next_attempt(self, known: list[AttemptId]) -> Ticket:
        writers = list_writers(self._store)
        written = {files.attempt for files in writers.values()}
        newest = max([*known, *written], default=None)
        # A rank of this launch may have opened the attempt since `known` was listed.
        if newest and newest not in known and (waiting := self._attempt_to_join(self._known())):
            self._is_opening = False
            return waiting
        attempt = AttemptId(0, 0) if newest is None else self._after(newest)
        last = max((x for x in written if x.generation == attempt.generation), default=None)
        start, follows_on = Position(), self._follows(attempt)
        if last is None and smdebug.is_present(self._store):  # its steps count as attempt 0
            attempt = attempt._replace(number=max(attempt.number, 1))
            start = smdebug.position(self._store)
        elif self._resume_at is None and last is not None:
            source = NativeSource(self._store)
            source.load({name: files for name, files in writers.items() if files.attempt == last})
            timeline = Timeline(source.journals, None)
            start = timeline.position
            # Slower ranks may still be writing the steps that this process has finished.
            if self._visit and follows_on and timeline.latest and not timeline.has_failed():
                start = _furthest(start, self._visit.end)
        return Ticket(attempt, self._resume_at or start, self._launch, self._rank, follows_on)

    def _after(self, attempt: AttemptId) -> AttemptId:
        if self._overwrite:
            return AttemptId(attempt.generation + 1, 0)
        return AttemptId(attempt.generation, attempt.number + 1)

    def _follows(self, attempt: AttemptId) -> bool:
        """Whether this process, in this launch, was in the attempt just before."""
        if self._visit is None or self._visit.ticket.launch != self._launch:
            return False
        return self._visit.ticket.attempt == (attempt.generation, attempt.number - 1)

    def _open(self) -> bool:
        """False if another process got there first."""
        store, ticket = self._store, self.ticket
        # Listed first: until the attempt's file exists, no rank of this launch has written.
        folders = paths.FOLDERS if self._overwrite else ()
        earlier = [path for folder in folders for path in store.sizes(folder) if paths.is_own(path)]
        if not store.exists(paths.RUN_FILE):
            store.put(paths.RUN_FILE, run_file.encode())
        if not store.put_new(paths.attempt_file(ticket.attempt), ticket.encode()):
            return False
        try:
            store.delete(earlier)
        except OSError as error:
            log.warning("smhook: overwrite has hidden the earlier attempts, but: %s", error)
        return True


def _trained(position: Position) -> int:
    return position.mode_steps[Mode.TRAIN]


def _furthest(one: Position, other: Position) -> Position:
    counts = {mode: max(one.mode_steps[mode], other.mode_steps[mode]) for mode in Mode}
    return Position(max(one.global_step, other.global_step), counts)
