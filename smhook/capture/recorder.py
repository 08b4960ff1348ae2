"""The step clock, through which an adapter records a job."""

import time
from collections.abc import Callable
from typing import Any

from smhook.capture.backend import Backend
from smhook.capture.commits import Commits
from smhook.capture.events import Listeners
from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep
from smhook.capture.plan import Plan, Scope
from smhook.capture.reporter import Reporter
from smhook.capture.selection import Selection
from smhook.capture.sink import Sink
from smhook.cluster.worker import Worker
from smhook.config.settings import Settings
from smhook.model.mode import Mode
from smhook.values import names
from smhook.values.info import FLOAT, Kind
from smhook.values.position import Position
from smhook.values.step import Step

_WEIGHTS = frozenset({Kind.WEIGHT, Kind.BIAS})


class Recorder(Reporter):
    """An adapter calls `begin_step`, captures into the step, then `finish_step` or `end_step`.

    The first `begin_step` calls `on_start`, which answers by calling `begin_attempt`.
    """

    def __init__(
        self,
        settings: Settings,
        selection: Selection,
        backend: Backend,
        on_start: Callable[[], None],
    ) -> None:
        super().__init__(settings, selection)
        self.backend = backend
        self.declare = self.catalog.declare
        self.listeners = Listeners(Listener, self)
        self.commits = Commits(self, self.listeners, backend)
        self.step: OpenStep | None = None
        #: The mode from `set_mode`, which beats what the adapter infers.
        self.fixed_mode: Mode | None = None
        #: True inside `with hook.step()`, where the adapter must not begin or end steps.
        self.manual = False
        #: Why training must end now. In a group it is set on all ranks together, or on none.
        self.stop_reason: str | None = None
        #: Why this rank would end it, until the others have answered.
        self.stop_request: str | None = None
        #: What another thread wants done on the training thread, as the next step begins.
        self.errands: list[Callable[[], object]] = []
        #: Set while an adapter lets steps pass unannounced. It answers with `add_passed`.
        self.catch_up: Callable[[], None] | None = None
        self._on_start = on_start
        self._counts = dict.fromkeys(Mode, 0)
        self._global_step = 0
        self._last: OpenStep | None = None
        self._early_saves: list[Callable[[OpenStep], None]] = []
        self._described: tuple[int, object] = (-1, None)

    @property
    def has_steps(self) -> bool:
        return bool(self._last or self.step or self._early_saves)

    @property
    def place(self) -> dict[str, Any]:
        """The latest step, and whether the job is still inside it, as JSON data."""
        if catch_up := self.catch_up:
            catch_up()
        step = self.step or self._last
        if step is None:
            return {}
        phase = "step" if step is self.step and step.finished_at is None else "script"
        numbers = {"step": step.mode_step, "global_step": step.global_step}
        return {"mode": step.mode.name, **numbers, "phase": phase}

    @property
    def position(self) -> Position:
        """The steps behind, a finished one that is still open included."""
        if catch_up := self.catch_up:
            catch_up()
        step = self.step
        if step is not None and step.finished_at is not None:
            return Position(step.global_step + 1, self._counts | {step.mode: step.mode_step + 1})
        return Position(self._global_step, dict(self._counts))

    # For the hook

    def begin_attempt(
        self, sink: Sink, worker: Worker, scope: Scope, attempt: int, at: Position
    ) -> None:
        self._counts = {mode: at.mode_steps.get(mode, 0) for mode in Mode}
        self._global_step, self._described = at.global_step, (-1, None)
        self._last = self.stop_reason = self.stop_request = None
        self.selection.start(scope, at)
        self._connect(sink, worker, scope, attempt)
        self.listeners.tell("attempt_began")

    def commit_attempt(self) -> None:
        """Commit the attempt's last step. Notes still go to its sink until `leave_attempt`."""
        if self._early_saves:
            self.begin_step(Mode.GLOBAL)
        self.end_step()
        if self.sink is not None:
            self.commits.commit_all()
            self.listeners.tell("attempt_ending")
            self.sink.advance(self.position)

    def leave_attempt(self) -> None:
        """The next `begin_step` starts another."""
        self.sink = self.step = None
        self.commits.clear()

    def commit_finished(self, older_than: float = 0.0) -> None:
        """Store the steps that are over, and how far the job has come. Any thread may call.

        With `older_than`, a step that is younger, or is still on its device, is left for later.
        """
        if not self.commits.lock.acquire(timeout=self.settings.stall_secs):
            return
        try:
            if catch_up := self.catch_up:
                catch_up()
            step, sink = self.step, self.sink
            finished_at = None if step is None else step.finished_at
            is_due = finished_at is not None and time.monotonic() - finished_at >= older_than
            if sink and self.commits.send_ahead(step if is_due else None, not older_than):
                ended = Position(self._global_step, dict(self._counts))
                sink.advance(self.position if is_due else ended)
        finally:
            self.commits.lock.release()

    def reconfigure(self, settings: Settings) -> None:
        self.settings = settings
        self.selection.configure(settings)
        self.listeners.tell("settings_changed", settings)

    def request_stop(self, reason: str) -> None:
        if self.worker.world_size == 1:
            self.stop_reason = self.stop_reason or reason
        else:
            self.stop_request = self.stop_request or reason

    def look_closely(self, count: int, after: int = 0) -> None:
        """Have `health` look at each of the next `count` steps of training, on this rank.

        Not if the user has set its schedule, and not beyond an allowance: see `AskedLooks`.
        `after` steps are left out first, as by a loop that knows which will be its last.
        """
        now = self.next_step(mode := self._training_mode)
        for step in range(now + after, now + after + count):
            self.selection.look_at(mode, step, now)

    def look_back(self, show: Callable[[OpenStep], None], in_any_case: bool = False) -> None:
        """Training is over. Unless its last step had a look, `show` adds what is still there."""
        self.end_step()
        step, selection, mode = self._last, self.selection, self._training_mode
        if step is None or self._counts[mode] <= selection.first_steps.get(mode, 0):
            return
        # Weights that the user saved with the step are from before its update.
        is_seen = selection.plan(mode, self._counts[mode] - 1).health_due and not in_any_case
        if not (is_seen or step.plan.kinds & _WEIGHTS) and (plan := selection.last_look()):
            with self.commits.lock:
                usual, step.plan, step.viewer = step.plan, plan, None
                try:
                    show(step)
                    if step.data is not None:
                        step.probe(names.EXTRA_LOOK, 1)
                        step.probe(names.LAST_LOOK, 1)
                        self.commits.add(step)
                finally:
                    step.plan = usual

    @property
    def _training_mode(self) -> Mode:
        return Mode.GLOBAL if self.fixed_mode is Mode.GLOBAL else Mode.TRAIN

    def next_step(self, mode: Mode) -> int:
        """The number of the mode's first step that has not begun."""
        return self._counts[mode] + (self.step is not None and self.step.mode is mode)

    # For adapters

    def ensure_started(self) -> None:
        if self.sink is None:
            self._on_start()

    def peek(self, mode: Mode, ahead: int = 0) -> Plan:
        """The plan of a coming step, without beginning it."""
        self.ensure_started()
        mode = self.fixed_mode or mode
        return self.selection.plan(mode, self.next_step(mode) + ahead)

    def begin_step(self, mode: Mode) -> OpenStep:
        """End the open step, if any, and begin the next. `mode` is the adapter's inference."""
        if catch_up := self.catch_up:
            catch_up()
        if self.step is not None:
            self.end_step()
        if self.sink is None:
            self._on_start()
        if self.listeners.calls["between_steps"]:
            self.listeners.tell("between_steps")
        mode = self.fixed_mode or mode
        mode_step = self._counts[mode]
        plan = self.selection.plan(mode, mode_step)
        step = OpenStep(self.commits.workspace, self._global_step, mode, mode_step, plan)
        self.step, self._latest_step = step, step.global_step
        if self._described[0] != self.selection.version:
            self._describe_collections()
        self.listeners.tell("step_began", step)
        while self._early_saves:
            self._early_saves.pop(0)(step)
        while self.errands:
            self.errands.pop(0)()
        return step

    def add_passed(self, rows: list[tuple[float, dict[str, float]]], is_in_next: bool) -> None:
        """Count steps like the last, each with its time and its numbers. Call it with the lock."""
        assert self._last is not None
        mode, plan = self._last.mode, self.selection.plan
        first, mode_first = self._global_step, self._counts[mode]

        def step_at(n: int) -> OpenStep:
            numbers = (first + n, mode, mode_first + n)
            return OpenStep(self.commits.workspace, *numbers, plan(mode, mode_first + n))

        if rows:
            self._last = step_at(len(rows) - 1)
            self._last.ended_at = rows[-1][0]
        self.step = step_at(len(rows)) if is_in_next else None
        self._global_step, self._counts[mode] = first + len(rows), mode_first + len(rows)
        self._latest_step = (self.step or self._last).global_step
        origin = self.worker_name, self.attempt, self.catalog.infos
        steps = [
            Step(first + n, mode, mode_first + n, at, *origin, dict.fromkeys(row, FLOAT), row)
            for n, (at, row) in enumerate(rows)
        ]
        self.commits.add_plain(steps)

    def correct_mode(self, mode: Mode) -> None:
        """File the open step under another mode than was first inferred, with that mode's plan."""
        step = self.step
        if step is not None and self.fixed_mode is None and step.mode is not mode:
            with self.commits.lock:
                step.mode, step.mode_step = mode, self._counts[mode]
                step.plan = self.selection.plan(mode, step.mode_step)

    def finish_step(self) -> None:
        """Mark the step as done but leave it open for late values. `flush` may commit it."""
        if (step := self.step) is not None:
            step.finished_at = time.monotonic()
            if self.listeners.calls["step_finished"]:
                self.listeners.tell("step_finished", step)
            step.send()

    def end_step(self) -> None:
        """Close the open step, if any. It is committed once its values are on the host."""
        step = self.step
        if step is None:
            return
        self.listeners.tell("step_ending", step)
        if step.plan.is_extra_look:
            step.probe(names.EXTRA_LOOK, 1)
        with self.commits.lock:
            self.step, self._last, step.ended_at = None, step, time.time()
            self._counts[step.mode] = step.mode_step + 1
            self._global_step += 1
            self.commits.add(step)
        if self._to_raise is not None:
            self.raise_stored_failure()

    def discard_step(self) -> None:
        """Forget a step that was begun but never ran."""
        with self.commits.lock:
            self.step, self._latest_step = None, self._last.global_step if self._last else None

    def on_current_step(self, save: Callable[[OpenStep], None]) -> None:
        """Add to the open step; else to the one that last ended; else to the first to come."""
        if catch_up := self.catch_up:
            catch_up()
        if self.step is not None:
            save(self.step)
        elif self._last is not None and self.sink is not None:
            with self.commits.lock:
                save(self._last)
                self.commits.amend(self._last)
        else:
            self._early_saves.append(save)

    def _describe_collections(self) -> None:
        described = self.selection.describe()
        if described != self._described[1] and self.scope is Scope.ALL:
            self.store_note("collections", collections=described)
        self._described = (self.selection.version, described)
