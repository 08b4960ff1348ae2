"""The step clock, and all that an adapter or a listener needs to record a job."""

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from smhook.capture.backend import Backend
from smhook.capture.buffers import BufferPool
from smhook.capture.catalog import Catalog
from smhook.capture.dispatcher import Dispatcher
from smhook.capture.listener import Sink
from smhook.capture.open_step import OpenStep
from smhook.capture.plan import Plan, Scope
from smhook.capture.selection import Selection
from smhook.cluster.worker import Worker
from smhook.config.settings import Settings
from smhook.model.mode import Mode, Position
from smhook.values.statistics import Array
from smhook.values.step import Note, Step, TimedRow, TimedSteps, join_parts

_MOST_TIMED_STEPS_HELD = 256


class Recorder(Dispatcher):
    """An adapter calls `begin_step`, captures into the step, then `finish_step` or `end_step`.

    The first `begin_step` calls `on_start`, which answers by calling `start`.
    """

    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        selection: Selection,
        backend: Backend,
        on_start: Callable[[], None],
    ) -> None:
        super().__init__(settings)
        self.catalog = catalog
        self.selection = selection
        self.backend = backend
        self.buffers = BufferPool(settings.queue_bytes)
        self.declare = catalog.declare
        self.worker = Worker()
        self.attempt = 0
        self.step: OpenStep | None = None
        #: The mode from `set_mode`, which beats what the adapter infers.
        self.fixed_mode: Mode | None = None
        #: True inside `with hook.step()`, where the adapter must not begin or end steps.
        self.manual = False
        #: Set by a rule under on_finding="stop". The adapter acts on it.
        self.stop_reason: str | None = None
        #: Held while a step changes: another thread commits a finished step that is left open.
        self.lock = threading.RLock()
        self._on_start = on_start
        self._sink: Sink | None = None
        self._counts = dict.fromkeys(Mode, 0)
        self._global_step = 0
        self._last: OpenStep | None = None
        #: Ended steps that hold only timings. They go to the sink ahead of whatever is next.
        self._timed: list[TimedRow] = []
        self._early_notes: list[Note] = []
        self._early_saves: list[Callable[[OpenStep], None]] = []
        self._described: tuple[int, object] = (-1, None)

    # Attempts

    @property
    def started(self) -> bool:
        return self._sink is not None

    @property
    def has_steps(self) -> bool:
        return bool(self._last or self.step or self._early_saves)

    @property
    def place(self) -> dict[str, Any]:
        """The latest step, and whether the job is still inside it, as JSON data."""
        step = self.step or self._last
        if step is None:
            return {}
        phase = "step" if step is self.step and step.finished_at is None else "script"
        numbers = {"step": step.mode_step, "global_step": step.global_step}
        return {"mode": step.mode.name, **numbers, "phase": phase}

    @property
    def position(self) -> Position:
        """The steps behind, a finished one that is still open included."""
        step = self.step
        if step is not None and step.finished_at is not None:
            return Position(step.global_step + 1, self._counts | {step.mode: step.mode_step + 1})
        return Position(self._global_step, dict(self._counts))

    def start(self, sink: Sink, worker: Worker, scope: Scope, attempt: int, at: Position) -> None:
        self._sink, self.worker, self.scope, self.attempt = sink, worker, scope, attempt
        self._counts, self._global_step = (
            {mode: at.mode_steps.get(mode, 0) for mode in Mode},
            at.global_step,
        )
        self._last, self._described, self.stop_reason = None, (-1, None), None
        self.selection.start(scope)
        early, self._early_notes = self._early_notes, []
        for note in early if scope is Scope.ALL else ():
            sink.note(replace(note, worker=worker.name, attempt=attempt))
        self._tell("attempt_began")

    def ensure_started(self) -> None:
        if self._sink is None:
            self._on_start()

    def finish(self) -> None:
        """Commit the attempt's last step. Notes still go to its sink until `stop`."""
        if self._early_saves:
            self.begin_step(Mode.GLOBAL)
        self.end_step()
        if self._sink is not None:
            self._tell("attempt_ending")
            with self.lock:
                self._send_timed()
            self._sink.advance(self.position)

    def stop(self) -> None:
        """Let go of the attempt. The next `begin_step` starts another."""
        self._sink = self.step = None
        self._timed.clear()
        self.buffers.clear()

    def reconfigure(self, settings: Settings) -> None:
        self.settings = settings
        self.selection.configure(settings)
        self._tell("settings_changed", settings)

    # Steps

    def peek(self, mode: Mode, ahead: int = 0) -> Plan:
        """The plan of a coming step, without beginning it."""
        self.ensure_started()
        mode = self.fixed_mode or mode
        is_open = self.step is not None and self.step.mode is mode
        return self.selection.plan(mode, self._counts[mode] + is_open + ahead)

    def begin_step(self, mode: Mode) -> OpenStep:
        """End the open step, if any, and begin the next. `mode` is the adapter's inference."""
        if self.step is not None:
            self.end_step()
        self.ensure_started()
        self._tell("between_steps")
        mode = self.fixed_mode or mode
        mode_step = self._counts[mode]
        plan = self.selection.plan(mode, mode_step)
        step = self.step = OpenStep(self, self._global_step, mode, mode_step, plan)
        if self._described[0] != self.selection.version:
            self._describe_collections()
        self._tell("step_began", step)
        while self._early_saves:
            self._early_saves.pop(0)(step)
        return step

    def pass_idle_step(self) -> bool:
        """Make an empty open step the next one, if that has the same plan.

        Listeners hear only `idle_step_passing`. So it is refused if any but the adapter, which is
        calling, follows steps and lacks that method.
        """
        step = self.step
        if step is None or self._followers > 1 or not (self.active and step.is_empty):
            return False
        may_raise = self.settings.may_stop or self.stop_reason or self._to_raise
        if may_raise or self.fixed_mode not in (None, step.mode):
            return False
        if self.selection.plan(step.mode, step.mode_step + 1) is not step.plan:
            return False
        for passing in self._calls["idle_step_passing"]:
            if self._shown_timed_steps or not passing(step):
                return False
        with self.lock:
            if step.times is not None:
                self._hold_timed(step, step.times)
            self._global_step = step.global_step = step.global_step + 1
            self._counts[step.mode] = step.mode_step = step.mode_step + 1
            step.finished_at = None
        return True

    def correct_mode(self, mode: Mode) -> None:
        """File the open step under another mode than was first inferred, with that mode's plan."""
        step = self.step
        if step is not None and self.fixed_mode is None and step.mode is not mode:
            with self.lock:
                step.mode, step.mode_step = mode, self._counts[mode]
                self.plan_again(step)

    def plan_again(self, step: OpenStep) -> None:
        """Let a change of mode or selection apply to the rest of a step."""
        step.plan = self.selection.plan(step.mode, step.mode_step)

    def finish_step(self) -> None:
        """Mark the step as done but leave it open for late values. `flush` may commit it."""
        if self.step is not None:
            self.step.finished_at = time.monotonic()
            if self._calls["step_finished"]:
                self._tell("step_finished", self.step)

    def end_step(self) -> None:
        """Commit the open step, if any, and tell the listeners."""
        step = self.step
        if step is None:
            return
        self._tell("step_ending", step)
        with self.lock:
            self.step, self._last = None, step
            self._counts[step.mode] = step.mode_step + 1
            self._global_step += 1
            if step.times is not None and step.is_empty and not self._shown_timed_steps:
                self._hold_timed(step, step.times)
            drained = self._drain(step)
            parts, step.sent = step.sent, []
            if drained is not None:
                parts.append(drained[0])
            if parts:
                try:
                    self._tell("step_ended", join_parts(parts))
                finally:
                    last, buffers = drained or (replace(parts[-1], **_NO_DATA), [])
                    self._submit(last, True, buffers)
        if self._to_raise is not None:
            self.raise_stored_failure()

    def discard_step(self) -> None:
        """Forget a step that was begun but never ran."""
        with self.lock:
            self.step = None

    def on_current_step(self, save: Callable[[OpenStep], None]) -> None:
        """Add to the open step; else to the one that last ended; else to the first to come."""
        if self.step is not None:
            save(self.step)
        elif self._last is not None and self._sink is not None:
            with self.lock:
                save(self._last)
                self.send_part(self._last, commit=True)
                self._last.sent.clear()
        else:
            self._early_saves.append(save)

    def send_part(self, step: OpenStep, commit: bool) -> None:
        """Hand what a step holds so far to the writer."""
        drained = self._drain(step)
        if drained is None:
            return
        part, buffers = drained
        # Listeners get a committed part's tensors later. A step that had to stream keeps none.
        step.sent.append(part if commit else _without_tensors(part))
        self._submit(part, commit, [] if commit else buffers)

    def commit_finished(self, older_than: float = 0.0) -> None:
        """Commit a finished step that is still open, and record progress. Any thread may call."""
        if not self.lock.acquire(timeout=self.settings.stall_secs):
            return
        try:
            step, sink = self.step, self._sink
            if sink is None:
                return
            self._send_timed()
            position = Position(self._global_step, dict(self._counts))
            finished_at = None if step is None else step.finished_at
            if step and finished_at is not None and time.monotonic() - finished_at >= older_than:
                self.send_part(step, commit=True)
                position = self.position
            sink.advance(position)
        finally:
            self.lock.release()

    def _drain(self, step: OpenStep) -> tuple[Step, list[Array]] | None:
        try:
            return step.drain()
        except Exception as error:
            self.failed_in_background("reading a step's values", error)
            return None

    def _submit(self, part: Step, commit: bool, buffers: list[Array]) -> None:
        if self._timed:
            self._send_timed()
        if self._sink is not None:
            written = functools.partial(self.buffers.give_back, buffers) if buffers else None
            self._sink.submit(part, commit, written)

    def _hold_timed(self, step: OpenStep, times: dict[str, float]) -> None:
        step.times = None
        row = (step.global_step, step.mode, step.mode_step, time.time(), times)
        self._timed.append(row)  # apart, since a signal's handler may send the list after any call
        if len(self._timed) >= _MOST_TIMED_STEPS_HELD:
            self._send_timed()

    def _send_timed(self) -> None:
        rows, self._timed = self._timed, []
        if rows and self._sink is not None:
            infos = self.catalog.infos
            self._sink.submit_timed(TimedSteps(self.worker.name, self.attempt, infos, rows))

    def _describe_collections(self) -> None:
        described = self.selection.describe()
        if described != self._described[1] and self.scope is Scope.ALL:
            self.note("collections", collections=described)
        self._described = (self.selection.version, described)

    # Notes and files

    def make_note(self, kind: str, data: dict[str, Any], global_step: int | None) -> Note:
        return Note(kind, data, global_step, time.time(), self.worker.name, self.attempt)

    def note(self, kind: str, /, **data: Any) -> None:
        """Record JSON data in the run, from any thread. Any worker's note is stored."""
        step = self.step or self._last
        note = self.make_note(kind, data, None if step is None else step.global_step)
        if self._sink is None:
            self._early_notes.append(note)
        else:
            self._sink.note(note)

    def attach(self, name: str, data: bytes) -> None:
        """Store a file in the run, from any thread. `Trial.read_attachment` gives it back."""
        if self._sink is not None:
            self._sink.attach(name, data)


_NO_DATA: dict[str, Any] = {"specs": {}, "scalars": {}, "blocks": [], "tensors": {}, "notes": []}


def _without_tensors(part: Step) -> Step:
    measured = {name for block in part.blocks for name in block.names}
    specs = {k: spec for k, spec in part.specs.items() if k not in part.tensors or k in measured}
    return replace(part, specs=specs, tensors={})
