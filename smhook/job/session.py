"""A hook's life: the attempts that it begins and ends, and how it closes."""

import contextlib
import functools
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from smhook.alerts.trackers import Trackers
from smhook.capture.backend import NUMPY, Backend
from smhook.capture.catalog import NETWORK_COLLECTIONS, Catalog
from smhook.capture.mismatches import Mismatches
from smhook.capture.moves import Moves
from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.capture.selection import Selection
from smhook.cluster.launchers import resolve_worker
from smhook.cluster.worker import Worker
from smhook.config.settings import Settings
from smhook.config.sources import naming_the_file
from smhook.exceptions import ConfigError
from smhook.job import lifecycle
from smhook.job.attempt import Attempt
from smhook.job.config_watch import ConfigWatch
from smhook.job.cost import CostMeter
from smhook.job.ending import FINISHED, cause_of, ending_of, is_on_its_way_up
from smhook.job.history import Evidence, Resume
from smhook.job.step_limit import StepLimit
from smhook.job.stopping import Channel, Stopping
from smhook.job.training import Training
from smhook.job.vitals import Vitals
from smhook.profiler.listener import Profiler
from smhook.reader.journal import VOID, Ending
from smhook.rules.live import LiveRules
from smhook.values.info import Kind
from smhook.values.position import Position

H = TypeVar("H", bound="Session")

_READER_WAITS_SECS = 30.0


class Session:
    """The part of BaseHook that knows no tensor."""

    #: The framework's name, and the oldest version of it that works.
    framework: ClassVar[str] = "none"
    oldest_version: ClassVar[str] = "0"
    built_in_collections: ClassVar[Mapping[str, frozenset[Kind]]] = NETWORK_COLLECTIONS
    always_saved: ClassVar[str] = "losses"
    default_interval: ClassVar[int] = 500
    #: Whether processes that know of no group may be training copies of one model.
    has_replicas: ClassVar[bool] = True
    #: What `close` suggests when no step ever ran.
    how_to_attach: ClassVar[str] = "wrap each step in `with hook.step():`"

    #: The arguments that the hook was made with.
    _arguments: dict[str, Any]

    def _build(self, settings: Settings) -> None:
        catalog = Catalog(self.built_in_collections)
        with naming_the_file(settings):
            selection = Selection(catalog, settings, self.always_saved, self.default_interval)
        self.recorder = Recorder(settings, selection, self._backend(), self._start)
        self._attempt: Attempt | None = None
        self._training = Training(self.recorder)
        #: For the adapter: its `agree`, and the marks of phases. Both do nothing while off.
        self._stopping = Stopping(self.recorder, self._framework_channel)
        self._profiler = Profiler(self.recorder, self.framework)
        #: The hook that holds the training before this one, until that is known to be over.
        self._earlier: Any = None
        #: The ids of what it was given to follow, all of which it keeps alive.
        self._given: set[int] = set()

    def _begin_life(self) -> None:
        self._resume: Resume | None = None
        self._has_started = self._is_known_new = False
        #: Whether all that earlier attempts finished is in the store.
        self._is_whole = True
        self._thread = threading.current_thread()
        #: Where the job was when a reader in this process last looked.
        self._shown: object = None
        self._once_held: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def _add_listeners(self) -> None:
        recorder = self.recorder
        with naming_the_file(recorder.settings):
            self._profiler.switch_on_if_asked()
            watchers = (
                Mismatches(recorder),
                CostMeter(recorder),
                ConfigWatch(recorder, self._arguments),
            )
            if limit := recorder.settings.step_limit:
                recorder.listeners.add([StepLimit(recorder, limit)])
            recorder.listeners.add([self._training, *watchers, self._profiler])
            rules = LiveRules(recorder, self.framework)
            recorder.listeners.add([Moves(recorder), rules, self._stopping])
            recorder.listeners.add([Trackers(recorder)] if recorder.settings.log_to else [])

    @property
    def out_dir(self) -> str:
        return self.recorder.settings.out_dir

    # What a framework's hook overrides

    def _backend(self) -> Backend:
        return NUMPY

    def _framework_version(self) -> str:
        return "0"

    def _framework_worker(self) -> Worker | None:
        """Rank and world size, if the framework has a group running. No collective may be used."""
        return None

    def _framework_channel(self) -> Channel | None:
        """The group's key-value service, if it has one. Else ranks agree to stop in `out_dir`."""
        return None

    def _framework_vitals(self) -> Vitals:
        """What tells more of a hang or a leak than Python's stacks and the host's memory."""
        return Vitals()

    def _setup(self) -> None:
        """Make the adapter's own state. Called last in `__init__`, on an inert hook too."""

    def _show_model(self, step: OpenStep) -> None:
        """Capture the weights as training left them, and the step's gradients if they are kept."""

    def _detach(self) -> None:
        """Undo everything that was attached to the framework."""

    def _locate_failure(self, error: BaseException) -> Mapping[str, Any]:
        """The `phase` and the `layer` in which the error that ends the job was raised, if known."""
        return {}

    # Lifecycle

    def state_dict(self) -> dict[str, Any]:
        """The step counts, as plain data to keep in a checkpoint."""
        recorder = self.recorder
        resume = self._resume if self._resume and not recorder.started else None
        position = resume.start if resume else recorder.position
        training = resume.training if resume else self._training.name
        return {"steps": position.to_json()} | ({} if training is None else {"training": training})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from a checkpoint's step. The steps recorded after it are superseded."""
        try:
            position, training = Position.from_json(state["steps"]), state.get("training")
        except (KeyError, TypeError, ValueError, AttributeError):
            raise ConfigError(
                f"load_state_dict takes what hook.state_dict() returned, not {state!r}."
            ) from None
        self._resume_from(Resume(None if training is None else str(training), position))

    def _resume_from(self, resume: Resume) -> None:
        self._end_attempt(FINISHED)
        self._resume = resume

    def flush(self, timeout: float | None = None) -> bool:
        """Commit the finished steps, and return whether they are all in the store.

        With no `timeout`, it waits as long as the store makes progress.
        """
        if self._earlier is not None and not self._earlier.flush(timeout):
            return False
        if self._attempt is None or not self.recorder.active:
            return self._is_whole
        if timeout is None:
            self.recorder.guard("flush", self.recorder.commit_finished)()
            stored = self._attempt.flush(None)
        else:
            deadline = time.monotonic() + timeout
            # On a thread, because a commit waits for room in the queue.
            commit = threading.Thread(target=self.recorder.commit_finished, daemon=True)
            commit.start()
            commit.join(timeout)
            left = max(deadline - time.monotonic(), 0.0)
            stored = not commit.is_alive() and self._attempt.flush(left)
        self.recorder.raise_stored_failure()
        return stored and self._is_whole

    def _show_to_reader(self, url: str) -> None:
        """A reader in the training thread, as in a notebook, sees every step that has finished."""
        recorder, thread = self.recorder, self._thread
        if self._attempt is None or self._attempt.url != url:
            return
        is_between_calls = thread is threading.current_thread() and not recorder.own_since
        state = recorder.position, recorder.own_seconds
        if state != self._shown and (is_between_calls or not thread.is_alive()):
            self._shown = state
            self.flush(_READER_WAITS_SECS)

    def close(self) -> None:
        """Commit the open step, write everything and detach. Later calls do nothing."""
        error = sys.exc_info()[1]  # set inside `except` and `finally`
        if error is None or not self.recorder.active:
            self._close(None)
        elif ending_of(error).outcome != "exception" or is_on_its_way_up(error):
            self._close(error)
        else:
            handled = replace(ending_of(error), place=self._place_of(error))
            self._close(None)
            lifecycle.exit_watchers.append(functools.partial(self._if_exit_is_due_to, handled))

    def __enter__(self: H) -> H:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def _start(self) -> None:
        recorder = self.recorder
        with naming_the_file(recorder.settings):
            recorder.selection.validate()
        worker = resolve_worker(recorder.settings, self._framework_worker())
        self._close_earlier_hooks()
        framework = {"name": self.framework, "version": self._framework_version()}
        evidence, is_repeat = self._evidence(), self._has_started
        self._resume, self._has_started, self._thread = None, True, threading.current_thread()
        vitals = recorder.guard("finding the job's limits", self._framework_vitals)() or Vitals()
        self._attempt = Attempt(
            recorder, worker, framework, self._training, self.has_replicas, vitals
        )
        self._attempt.begin(evidence, is_repeat)

    def _close_earlier_hooks(self) -> None:
        """Those made before this one on its folder, as when a notebook cell runs twice."""
        mine = self.recorder.settings
        for other in itertools.takewhile(lambda x: x is not self, lifecycle.open_hooks(Session)):
            theirs, thread = other.recorder.settings, other._thread
            is_rival = (mine.out_dir, mine.rank) == (theirs.out_dir, theirs.rank)
            is_busy = thread is not threading.current_thread() and thread.is_alive()
            is_over = other.recorder.started and not is_busy and other is not self._earlier
            if is_rival and is_over and not mine.dry_run:
                other._close(None)

    def _evidence(self) -> Evidence:
        training, resume = self._training, self._resume
        said = None if self._has_started else self.recorder.settings.resume
        if said is False:
            return Evidence()
        if training.name is not None and (resume is None or resume.is_evidence):
            resume = resume or Resume()
            resume = resume if resume.training else replace(resume, training=training.name)
        if said:
            resume = replace(resume or Resume(), is_evidence=True)
        if self._is_known_new and resume is None:
            return Evidence()
        return Evidence(resume, None, training.values, training.updates)

    def _end_attempt(self, ending: Ending) -> None:
        """Write everything. The next step, if there is one, starts a new attempt."""
        recorder = self.recorder
        try:
            recorder.guard("ending the run", recorder.commit_attempt)()
        finally:
            if (attempt := self._attempt) is not None:
                if recorder.stop_reason is not None and ending.outcome in ("finished", "stopped"):
                    ending = Ending("stopped", recorder.stop_reason)
                attempt.end(ending)  # if Ctrl-C interrupts it, the attempt is kept for `close`
                self._attempt, self._is_whole = None, self._is_whole and attempt.flush(0.0)
            recorder.leave_attempt()
        recorder.raise_stored_failure()

    def _place_of(self, error: BaseException) -> dict[str, Any]:
        recorder, ending = self.recorder, ending_of(error)
        place = {**recorder.place, **ending.place}
        if ending.outcome == "exception":
            place |= recorder.guard("placing an error", self._locate_failure)(cause_of(error)) or {}
        return place

    def _close(self, error: BaseException | None, at_exit: bool = False) -> None:
        if self.recorder.active:
            place = {} if error is None else self._place_of(error)
            self._close_with(replace(ending_of(error), place=place), at_exit)

    def _close_with(self, ending: Ending, at_exit: bool = False) -> None:
        recorder, has_failed = self.recorder, ending.outcome in ("exception", "signal")
        try:
            self._leave_earlier_training()
            if recorder.started and ending.outcome not in ("exception", VOID):
                recorder.guard("reading the weights", self._training.conclude)()
            if recorder.started and not has_failed and ending.outcome != VOID:
                recorder.guard("looking at the last step", self._look_back)()
            recorder.guard("detaching", self._detach)()
            # At exit, an unused hook may be a loader worker's that only imported the script.
            is_due = has_failed or not (self._has_started or at_exit)
            if is_due and ending.outcome != VOID and (lifecycle.is_main_process() or not at_exit):
                with contextlib.suppress(Exception if has_failed else ConfigError):
                    recorder.guard("opening the run", recorder.ensure_started)()
            is_unused = not (recorder.has_steps or has_failed or ending.outcome == VOID)
            if is_unused and lifecycle.is_main_process():
                advice = f": {self.how_to_attach}" * recorder.script_has_hook
                recorder.notice("unused", f"No step was recorded{advice}.")
            self._end_attempt(ending)
        finally:
            if self._attempt is None or not isinstance(sys.exc_info()[1], KeyboardInterrupt):
                recorder.active = False
                recorder.listeners.clear()  # they may hold the model
                lifecycle.unregister(self)

    def _look_back(self) -> None:
        """Not at a model that has been given other weights since."""
        if not (self._training.trail.samples and self._training.was_reset()):
            self.recorder.look_back(self._show_model)

    def _if_exit_is_due_to(self, handled: Ending, error: BaseException) -> None:
        """The block that closed the hook gave up on its error after all."""
        ending = ending_of(error)
        if ending.outcome == "exception" and str(ending.detail).startswith(str(handled.detail)):
            self.recorder.active = True
            self._close_with(replace(handled, detail=ending.detail))

    def _leave_earlier_training(self) -> None:
        earlier, self._earlier = self._earlier, None
        if earlier is not None:
            earlier._training.on_update = self._training.on_established = None
            earlier._close(None, at_exit=True)
            self._is_whole &= earlier._is_whole
