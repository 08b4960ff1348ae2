"""Handing steps to the writer in their order, each once its values have reached the host."""

import functools
import threading
from collections import deque
from dataclasses import replace

from smhook.capture.backend import Backend
from smhook.capture.buffers import BufferPool
from smhook.capture.events import Listeners
from smhook.capture.histograms import Histograms
from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep, Workspace
from smhook.capture.reporter import Reporter
from smhook.values.statistics import Array
from smhook.values.step import Step, join_parts

#: How far a device may lag before the training thread waits for it.
MOST_LATE_STEPS = 16
#: Short steps of numbers alone go to the writer together.
_MOST_HELD, _MOST_SECS_HELD = 256, 0.25


class Commits:
    def __init__(
        self, reporter: Reporter, listeners: Listeners[Listener], backend: Backend
    ) -> None:
        self._reporter = reporter
        self._listeners = listeners
        #: Held while a step changes: another thread commits a finished step that is left open.
        self.lock = threading.RLock()
        self.buffers = BufferPool(reporter.settings.queue_bytes)
        self.workspace = Workspace(
            reporter, backend, self.buffers, self.lock, self._stream, Histograms()
        )
        #: Ended steps that the listeners have not seen, oldest first.
        self._late: deque[OpenStep] = deque()
        #: Ended steps that hold only numbers. They go to the sink ahead of whatever is next.
        self._held: list[Step] = []
        self._sent_at = 0.0
        #: Those from `add_plain` that the listeners have not seen.
        self._unseen: list[Step] = []
        self._shown_timed: set[int] = set()

    def show_timed_steps(self, listener: Listener, shown: bool) -> None:
        """Have `step_ended` called for steps that hold only timings too, at some cost."""
        (self._shown_timed.add if shown else self._shown_timed.discard)(id(listener))

    def add(self, step: OpenStep) -> None:
        """Take a step that has ended, and commit all that are ready. Call it with the lock."""
        late, has_own = self._late, step.data is not None
        if self._unseen:
            self._show_unseen()
        if not late and (plain := step.take_if_plain()) is not None:
            self._hold(plain)
            if has_own or self._shown_timed:
                self._listeners.tell("step_ended", plain)
            return
        if not (late or has_own or step.sent or step.times):
            return
        late.append(step)
        step.send()
        while late and (late[0].has_arrived or self._must_wait()):
            self._commit(late.popleft())

    def add_plain(self, steps: list[Step]) -> None:
        """Store steps that have only numbers. Any thread may call: listeners see them later."""
        self._unseen += steps
        self._held += steps
        self._send_held()

    def commit_all(self) -> None:
        with self.lock:
            self._show_unseen()
            while self._late:
                self._commit(self._late.popleft())
            self._send_held()

    def send_ahead(self, finished: OpenStep | None, may_wait: bool) -> bool:
        """Store the ended steps and a finished one; listeners see them later. False if any lags."""
        self._send_held()
        for step in (*self._late, *filter(None, [finished])):
            if not (may_wait or step.has_arrived):
                return False
            self._send_part(step, commit=True)
        return True

    def amend(self, last: OpenStep) -> None:
        """Store what was added to the step that ended last."""
        if not self._late:
            self._send_part(last, commit=True)
            last.sent.clear()

    def clear(self) -> None:
        self._late.clear()
        self._held.clear()
        self._unseen.clear()
        self.buffers.clear()

    def _must_wait(self) -> bool:
        """A rule that may stop training needs each step before the next begins."""
        settings, late = self._reporter.settings, self._late
        is_large = sum(step.held_bytes for step in late) > settings.queue_bytes // 2
        return settings.may_stop or is_large or len(late) > MOST_LATE_STEPS

    def _commit(self, step: OpenStep) -> None:
        is_shown = step.data is not None or step.sent or self._shown_timed
        drained = self._drain(step, is_whole=True)
        parts, step.sent = step.sent, []
        if drained is not None:
            parts.append(drained[0])
        try:
            if parts and is_shown:
                self._listeners.tell("step_ended", join_parts(parts))
        finally:
            if drained is not None and len(parts) == 1 and parts[0].is_plain and not drained[1]:
                self._hold(parts[0])
            elif drained is not None:
                self._submit(*drained, commit=True)
            elif step.is_streaming:
                empty = replace(parts[-1], specs={}, scalars={}, blocks=[], tensors={}, notes=[])
                self._submit(empty, [], commit=True)

    def _stream(self, step: OpenStep) -> None:
        self.send_ahead(None, may_wait=True)
        self._send_part(step, commit=False)

    def _send_part(self, step: OpenStep, commit: bool) -> None:
        if (drained := self._drain(step, is_whole=commit)) is not None:
            part, buffers = drained
            # Listeners get a committed part's tensors later. A step that had to stream keeps none.
            step.sent.append(part if commit else _without_tensors(part))
            step.is_streaming = not commit
            self._submit(part, [] if commit else buffers, commit)

    def _drain(self, step: OpenStep, is_whole: bool) -> tuple[Step, list[Array]] | None:
        try:
            return step.drain(is_whole)
        except Exception as error:
            self._reporter.failed_in_background("reading a step's values", error)
            return None

    def _submit(self, part: Step, buffers: list[Array], commit: bool) -> None:
        if self._held:
            self._send_held()
        if (sink := self._reporter.sink) is not None:
            written = functools.partial(self.buffers.give_back, buffers) if buffers else None
            sink.submit(part, commit, written)

    def _hold(self, plain: Step) -> None:
        self._held.append(plain)
        if len(self._held) >= _MOST_HELD or plain.wall_time - self._sent_at > _MOST_SECS_HELD:
            self._send_held()

    def _send_held(self) -> None:
        steps, self._held = self._held, []
        if steps and (sink := self._reporter.sink) is not None:
            self._sent_at = steps[-1].wall_time
            sink.submit_plain(steps)

    def _show_unseen(self) -> None:
        steps, self._unseen = self._unseen, []
        for step in steps:
            self._listeners.tell("step_ended", step)


def _without_tensors(part: Step) -> Step:
    measured = {name for block in part.blocks for name in block.names}
    specs = {k: spec for k, spec in part.specs.items() if k not in part.tensors or k in measured}
    return replace(part, specs=specs, tensors={})
