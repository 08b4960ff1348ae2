"""The one path by which the hook tells the user, and the run, of a gap or a failure."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, ParamSpec, TypeVar

from smhook._messages import log
from smhook._redaction import error_text, redacted
from smhook.capture.catalog import HEALTH, Entry
from smhook.capture.plan import Scope
from smhook.capture.selection import Selection
from smhook.capture.sink import Sink
from smhook.cluster.worker import Worker
from smhook.config.settings import Settings
from smhook.exceptions import ConfigError, MissingFeature, StopTraining
from smhook.values.info import Kind
from smhook.values.step import Note

P = ParamSpec("P")
R = TypeVar("R")

_MOST_SKIPS_LOGGED = 20


class Reporter:
    #: False while `smhook run` makes this process's hooks.
    script_has_hook: ClassVar[bool] = True

    def __init__(self, settings: Settings, selection: Selection) -> None:
        self.settings = settings
        self.selection, self.catalog = selection, selection.catalog
        #: False once the hook is closed or turned off. Guarded callbacks then do nothing.
        self.active = True
        #: These four are the attempt's. There is no sink between attempts.
        self.sink: Sink | None = None
        self.worker, self.scope, self.attempt = Worker(), Scope.ALL, 0
        self.worker_name = self.worker.name
        #: What the attempt that this one resumes noted of its optimizers.
        self.earlier_optimizers: Sequence[Mapping[str, Any]] = ()
        #: Time spent in guarded callbacks that have returned.
        self.own_seconds = 0.0
        #: The `perf_counter` at which the guarded callback now running began, or 0.
        self.own_since = 0.0
        self._noticed: set[str] = set()
        self._skips = 0
        self._to_raise: BaseException | None = None
        self._latest_step: int | None = None
        self._early_notes: list[Note] = []

    @property
    def started(self) -> bool:
        return self.sink is not None

    def _connect(self, sink: Sink, worker: Worker, scope: Scope, attempt: int) -> None:
        self.sink, self.worker, self.scope, self.attempt = sink, worker, scope, attempt
        self.worker_name = worker.name
        early, self._early_notes, self._latest_step = self._early_notes, [], None
        for note in early if scope is Scope.ALL else ():
            sink.note(replace(note, worker=worker.name, attempt=attempt))

    def make_note(self, kind: str, data: dict[str, Any], global_step: int | None) -> Note:
        return Note(kind, data, global_step, time.time(), self.worker.name, self.attempt)

    def store_note(self, kind: str, /, **data: Any) -> None:
        """Record JSON data in the run, from any thread. Any worker's note is stored."""
        note = self.make_note(kind, data, self._latest_step)
        (self._early_notes.append if self.sink is None else self.sink.note)(note)

    def attach(self, name: str, data: bytes) -> None:
        """Store a file in the run, from any thread. `Trial.read_attachment` gives it back."""
        if self.sink is not None:
            self.sink.attach(name, data)

    def notice(
        self,
        key: str,
        message: str,
        *,
        quiet: bool = False,
        unseen: Iterable[Kind] = (),
        with_hook: str = "",
    ) -> None:
        """Record it in the run, once for each `key`, and tell the user unless it is `quiet`.

        One about kinds of tensor that are `unseen` is quiet unless the user selected any of them.
        `with_hook` is advice that only a script with a hook of its own can follow.
        """
        if key in self._noticed:
            return
        self._noticed.add(key)
        if self.scope is Scope.ALL or key.startswith("failed:"):
            if with_hook and self.script_has_hook:
                message = f"{message} {with_hook}"
            if kinds := frozenset(unseen):
                quiet |= not any(kinds & self.catalog.possible_kinds(x) for x in self._chosen())
            (log.debug if quiet else log.warning)("smhook: %s", message)
            self.store_note("notice", key=key, message=message)

    def skipped(self, entry: Entry, reason: BaseException | str) -> None:
        """Say once that a selected tensor could not be stored."""
        if self.settings.strict and isinstance(reason, BaseException):
            raise reason
        key = f"skipped:{entry.name}"
        if key in self._noticed:
            return
        # A limit that only `health` meets is for `inspect` to show.
        is_limit = isinstance(reason, str) and HEALTH in entry.info.collections
        quiet = is_limit and self._chosen().isdisjoint(entry.info.collections)
        self._skips += not quiet
        message = f"{entry.name} is not stored: {redacted(reason)}"
        self.notice(key, message, quiet=quiet or self._skips > _MOST_SKIPS_LOGGED)

    def _chosen(self) -> set[str]:
        """The collections that the user asked for. To make a hook is to ask for the losses."""
        defaults = {HEALTH} if self.script_has_hook else {HEALTH, self.selection.always}
        return set(self.selection.names()) - defaults | set(self.settings.include_collections)

    def failed(self, what: str, error: BaseException) -> None:
        """Report a failure once and carry on; with `strict`, raise it."""
        self.failed_in_background(what, error)
        self.raise_stored_failure()

    def callback_failed(self, what: str, error: Exception) -> None:
        """As `failed`, but ConfigError and StopTraining are meant for the script, and reach it."""
        if isinstance(error, ConfigError | StopTraining):
            raise error
        self.failed(what, error)

    def failed_in_background(self, what: str, error: BaseException) -> None:
        """As `failed`, for another thread: `strict` raises at the next step, flush or close."""
        if isinstance(error, MissingFeature):  # it has had its notice
            return
        log.debug("smhook: %s failed", what, exc_info=error)
        outcome = "" if self.settings.strict else " Training goes on."
        self.notice(f"failed:{what}", f"{what} failed: {error_text(error)}.{outcome}")
        if self.settings.strict and self._to_raise is None:
            self._to_raise = error

    def raise_stored_failure(self) -> None:
        error, self._to_raise = self._to_raise, None
        if error is not None:
            raise error

    def guard(self, what: str, callback: Callable[P, R]) -> Callable[P, R | None]:
        """Wrap a callback that the framework will call: it is timed, and cannot break training.

        A failure gives None. ConfigError and StopTraining pass through.
        """

        @functools.wraps(callback)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> R | None:
            if not self.active:
                return None
            began = None
            if not self.own_since:
                began = self.own_since = time.perf_counter()
            try:
                return callback(*args, **kwargs)
            except Exception as error:
                self.callback_failed(what, error)
                return None
            finally:
                if began is not None:
                    self.own_seconds += time.perf_counter() - began
                    self.own_since = 0.0

        return guarded

    def clocks(self) -> tuple[float, float]:
        """`perf_counter`, and the hook's own seconds up to that moment, even inside a callback."""
        now, since = time.perf_counter(), self.own_since
        return now, self.own_seconds + (now - since if since else 0.0)
