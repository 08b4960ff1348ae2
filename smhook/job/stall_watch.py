"""Noticing that this rank takes no steps, and storing where it is until it goes on."""

import contextlib
import math
import re
import statistics
import sys
import threading
import time
import traceback
from collections import deque
from pathlib import PurePath

import msgspec

from smhook._messages import log
from smhook._redaction import redacted
from smhook.capture.recorder import Recorder
from smhook.format import paths
from smhook.job.alerting import Alerting
from smhook.job.stacks import Effort, TrainingThread
from smhook.job.vitals import Vitals
from smhook.reader.stalls import Activity, Stack, Stall, read_stalls
from smhook.rules.builtin.stalls import StalledTrainingRule
from smhook.rules.hangs import Hang
from smhook.rules.registry import chosen
from smhook.storage import Store

#: No shorter pause is stored, unless collectives give up soon after it.
LEAST_SECS = 10.0
_ANSWER_SECS = 2.0
#: A longer gap between two ticks means that the whole process was stopped.
_LONGEST_TICK_SECS = 2.0
_LONGEST_REST_SECS = 30.0
#: Their pauses, such as for compiling, say nothing of later ones.
_FIRST_STEPS = 2
_DEBUGGERS = re.compile(r"(bdb|pdb|pydevd\w*)\.py")
_ASIDE = re.compile(r"save|checkpoint|ckpt|upload|export|(?<![a-z])(eval|valid|val(?![a-z]))", re.I)


class StallWatch:
    """Its heartbeat is the recorder's own place, so that a step does nothing for it.

    It is made on the training thread, and `tick` is called on another.
    """

    def __init__(
        self,
        recorder: Recorder,
        vitals: Vitals,
        store: Store,
        attempt: paths.AttemptId,
        alerting: Alerting | None,
    ) -> None:
        self._recorder, self._vitals, self._attempt = recorder, vitals, attempt
        self._alerting = alerting
        self._store = store.limited(_ANSWER_SECS, tries=2)
        self._path = paths.stall(attempt, recorder.worker.rank or 0)
        self._thread = TrainingThread()
        #: The functions around the loop, whatever they are called, are no checkpoint.
        self._around = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
        self._first_step = recorder.position.global_step
        self._beat: tuple[int, str] = (self._first_step, "")
        self._ticked_at = self._stepped_at = time.monotonic()
        self._paces: deque[float] = deque(maxlen=64)
        self._longest = self._idle = self._next_look = 0.0
        self._effort: Effort | None = None
        self._stack: Stack = ()
        self._since = 0.0
        #: What the store holds of this rank.
        self.stored: Stall | None = None
        self._has_told = self._is_over = False
        self._storing = threading.Lock()

    def tick(self) -> None:
        now, place = time.monotonic(), self._recorder.place
        passed, self._ticked_at = now - self._ticked_at, now
        beat = (place.get("global_step", self._first_step), place.get("phase", ""))
        if beat != self._beat:
            self._moved_on(now, beat)
            return
        self._idle += min(passed, _LONGEST_TICK_SECS)
        if self._idle < self._next_look:
            return
        if self._effort is None:
            self._effort, self._since = Effort(), time.time() - self._idle
            self._stack, self._next_look = self._thread.stacks()[0], self._patience
            return
        self._next_look = self._idle + min(self._idle / 4, _LONGEST_REST_SECS)
        with contextlib.suppress(OSError):  # the next look tries again
            self._look(self._effort)

    def stop(self, has_failed: bool) -> None:
        """A job that fails before its next step leaves what it stored."""
        self._is_over, stored = True, self.stored
        has_gone_on = stored and self._recorder.place.get("global_step", 0) > stored.global_step
        if has_gone_on or not has_failed:
            self._withdraw()

    def hang(self) -> Hang | None:
        """What all ranks have stored, if this one stands still."""
        with contextlib.suppress(OSError):
            if self.stored and (stalls := read_stalls(self._store, self._attempt)):
                return Hang(stalls)
        return None

    @property
    def _usual(self) -> float | None:
        return statistics.median(self._paces) if len(self._paces) > 2 else None

    @property
    def _patience(self) -> float:
        timeout = self._vitals.timeout or math.inf
        unusual = max(20 * (self._usual or 0), 2 * self._longest)
        return min(max(min(LEAST_SECS, timeout / 4), unusual), timeout * 2 / 3)

    def _moved_on(self, now: float, beat: tuple[int, str]) -> None:
        steps, is_warm = beat[0] - self._beat[0], self._beat[0] - self._first_step >= _FIRST_STEPS
        if is_warm:
            self._longest = max(self._longest, self._idle)
        if steps > 0:
            self._paces.extend([(now - self._stepped_at) / steps] * is_warm)
            self._stepped_at = now
            if not self._recorder.errands:
                self._recorder.errands.append(self._thread.note_place)
            # Not at a change of phase: a job that fails ends its open step too.
            self._withdraw()
        self._beat, self._idle, self._effort = beat, 0.0, None
        self._next_look = self._patience / 2

    def _look(self, effort: Effort) -> None:
        is_timing_out = self._idle > 0.8 * (self._vitals.timeout or math.inf)
        # Where it waited matters, and not where it then handles the error.
        if not (self.stored and self.stored.waits and is_timing_out):
            stall = self._describe(effort)
            with self._storing:
                if stall != self.stored and not (self._is_over or self._was_thrown_out(stall)):
                    self._store.put(self._path, msgspec.json.encode(stall))
                    self.stored = stall
        recorder = self._recorder
        if self._alerting is not None:
            self._alerting.tell_of_last_step()
        # One rank reads them all. The others would each do the same.
        if recorder.worker.name == recorder.settings.chief_worker and not self._has_told:
            rule = chosen(recorder.settings.rules, StalledTrainingRule)
            found = rule and (hang := self.hang()) and rule.judge(hang, time.time())
            if found and found.severity != "info":
                self._has_told = True
                log.warning("smhook: %s %s", found, found.advice)
                if self._alerting is not None:
                    self._alerting.tell(found)

    def _was_thrown_out(self, now: Stall) -> bool:
        """Whether an error has ended its wait in a step. Closing may take long enough to look."""
        before = self.stored
        if not (before and before.waits and before.is_in_step and before.mode == "TRAIN"):
            return False
        return now.has_left_loop and now.trained == before.trained

    def _describe(self, effort: Effort) -> Stall:
        recorder, worker, place = self._recorder, self._recorder.worker, self._recorder.place
        stack, threads = self._thread.stacks()
        is_busy, self._stack = effort.was_busy() or stack != self._stack, stack
        where, is_in_step = self._vitals.locate(stack), place.get("phase") == "step"
        waits = (is_in_step and not is_busy) if where.waits is None else where.waits
        return Stall(
            rank=worker.rank or 0,
            world_size=worker.world_size,
            since=self._since,
            usual=self._usual,
            longest=self._longest,
            stored_after=self._patience,
            timeout=self._vitals.timeout,
            **{key: place[key] for key in ("mode", "step", "global_step") if key in place},
            is_in_step=is_in_step,
            trained=recorder.position.trained,
            has_left_loop=where.phase is None and self._thread.has_left_its_loops(),
            phase=where.phase,
            activity=self._activity(stack, where.phase, is_busy),
            waits=worker.world_size > 1 and waits,
            collectives=where.collectives,
            stack=stack,
            threads=threads,
        )

    def _activity(self, stack: Stack, phase: str | None, is_busy: bool) -> Activity:
        is_debugged = any(_DEBUGGERS.fullmatch(PurePath(x.file).name) for x in stack[:12])
        has_prompt = hasattr(sys, "ps1")  # a notebook sets it too
        if is_debugged or (phase is None and (has_prompt or not stack)):
            return "paused"
        around = {(redacted(x.co_filename), redacted(x.co_name)) for x in self._around}
        called = (x.function for x in stack if (x.file, x.function) not in around)
        if phase in (None, "loader") and any(map(_ASIDE.search, called)):
            return "aside"
        return "busy" if is_busy else "idle"

    def _withdraw(self) -> None:
        if self._storing.acquire(timeout=_ANSWER_SECS):
            try:
                if self.stored is not None:
                    self._remove()
            finally:
                self._storing.release()

    def _remove(self) -> None:
        with contextlib.suppress(OSError):  # it is tried again when the next step comes
            try:
                self._store.delete([self._path])
            except OSError:  # a bucket may allow writing alone
                self._store.put(self._path, b"")
            if self._has_told:
                log.warning("smhook: the job has gone on, so that was no hang.")
            self.stored, self._has_told = None, False
