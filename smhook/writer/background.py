"""The writer thread, behind a queue that is bounded in bytes."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from smhook.config.settings import Settings
from smhook.exceptions import StorageError
from smhook.format import records
from smhook.values.names import FINDING
from smhook.values.position import Position
from smhook.values.step import Note, Step
from smhook.writer.destination import Destination
from smhook.writer.encoder import Encoder
from smhook.writer.gaps import Gaps
from smhook.writer.tensorboard import TensorBoardExport

# Waking the thread for each small step would cost training more than writing it does.
_TICK_SECS = 0.25
_HANDOVER_SECS = 0.02  # even an idle thread takes a moment to answer
_WAKE_BYTES = 4 << 20
_ITEM_BYTES = 1024  # about what an item's Python objects take
_NAME_BYTES = 128
#: Room beyond the bound for numbers and notes, once a stalled store has cost the whole tensors.
RESERVE_BYTES = 16 << 20

Report = Callable[[str, BaseException], None]


class _Item(NamedTuple):
    size: int
    work: Callable[..., object]
    arguments: tuple[Any, ...]


class BackgroundWriter:
    """A Sink that never raises and never waits without a bound. Failures go to `report`.

    The first of `destinations` is the run's; a second is the export's.
    """

    def __init__(
        self,
        settings: Settings,
        destinations: Sequence[Destination],
        encoder: Encoder,
        export: TensorBoardExport | None,
        report: Report,
    ) -> None:
        self._gaps = Gaps()
        self._settings = settings
        self._destinations = destinations
        self._encoder = encoder
        self._tensorboard = export
        self._report = report
        self._wake_bytes = min(_WAKE_BYTES, settings.queue_bytes // 4)
        self._tick = min(_TICK_SECS, settings.flush_secs / 4)
        self._queue: deque[_Item] = deque()
        self._queued_bytes = 0
        #: By how much an item that an empty queue took exceeds the bound.
        self._oversize = 0
        self._changed = threading.Condition(threading.RLock())  # a signal handler may flush
        self._wake = threading.Event()
        self._progress_at = time.monotonic()
        self._position: Position | None = None
        # A step may come in parts. These are the last that was dropped or lost its whole tensors,
        # as the callers' side and the thread's side each know them.
        self._refused_step = self._lightened_step = self._broken_step = self._stripped_step = -1
        self._synced_at = time.monotonic()
        self._reported_losses = {""}
        # The thread has begun its last work, it has done that, and `close` has returned.
        self._is_closed = self._has_stopped = self._is_done = False
        self._is_cut_short = False
        self._thread = threading.Thread(target=self._run, name="smhook-writer", daemon=True)
        self._thread.start()

    @property
    def losses(self) -> str:
        """What did not reach the store or the spool, in words; empty if nothing."""
        is_cut = self._is_cut_short or self._has_late_steps
        cut = "the last steps could not be written" if is_cut else ""
        return " and ".join(filter(None, (str(self._gaps), cut, self._destinations[0].loss)))

    def submit(self, step: Step, commit: bool, written: Callable[[], None] | None) -> None:
        number = step.global_step
        if number == self._refused_step:
            return
        small = _ITEM_BYTES + _NAME_BYTES * len(step.specs)
        large = sum([array.nbytes for array in step.tensors.values()])
        if not self._wait_for_room(small + large):
            stalled = self._report_stall()
            if self._is_reserve_spent:
                self._gaps.add("steps", number, stalled)
                self._refused_step = number
                return
            if large:
                self._gaps.add("tensors", number, stalled)
                self._lightened_step = number
        if is_light := number == self._lightened_step:
            step, large, written = replace(step, tensors={}), 0, None
        self._put(_Item(small + large, self._write_part, (step, commit, is_light, written)))

    def submit_plain(self, steps: list[Step]) -> None:
        size = (_ITEM_BYTES + _NAME_BYTES * len(steps[0].specs)) * len(steps)
        if not self._wait_for_room(size):
            stalled = self._report_stall()
            if self._is_reserve_spent:
                for step in steps:
                    self._gaps.add("steps", step.global_step, stalled)
                return
        self._put(_Item(size, self._write_plain, (steps,)))

    def note(self, note: Note) -> None:
        self._put_small(_ITEM_BYTES, self._encoder.add_note, note)
        if note.kind == FINDING and self._tensorboard is not None:
            self._put_small(_ITEM_BYTES, self._tensorboard.add_finding, note.data)

    def attach(self, name: str, data: bytes) -> None:
        self._wait_for_room(len(data))
        self._put_small(_ITEM_BYTES + len(data), self._encoder.attach, name, data)

    def advance(self, position: Position) -> None:
        if position != self._position:
            self._position = position
            progress = {"position": position.to_json(), "wall_time": time.time()}
            self._put_small(_ITEM_BYTES, self._encoder.add_json, records.PROGRESS, progress)

    def flush(self, timeout: float | None) -> bool:
        """Whether everything submitted so far is in the store, and synced if that is a disk."""
        left = _countdown(timeout)
        if not self._run_and_wait(self._write_and_sync, timeout):
            return False
        are_sent = [destination.flush(left()) for destination in self._destinations]
        self._report_losses()
        return are_sent[0] and not (self._gaps.totals or self._has_late_steps)

    def close(self, ending: dict[str, Any], timeout: float | None) -> None:
        """If it is interrupted, `flush` stays truthful, and another call finishes the work."""

        def finish() -> None:
            self._is_closed = True
            if self._tensorboard is not None:
                self._do(_Item(0, self._tensorboard.finish, ()))
            self._encoder.add_json(records.END, ending | {"wall_time": time.time()})
            try:
                self._write_records(last=True)
            finally:
                self._sync(checks_all=True)
                for destination in self._destinations:
                    destination.close()

        if self._is_done:
            return
        left = _countdown(timeout)
        self._run_and_wait(self._write_records, timeout)  # first, as it may give rise to notes
        self._is_cut_short = not self._run_and_wait(finish, left())
        are_sent = [destination.finish(left()) for destination in self._destinations]
        self._is_done = True
        self._report_losses()
        if self._settings.strict and not all(are_sent):
            self._report("sending the run", StorageError("Some of it is still in the spool."))

    # The callers' side

    @property
    def _has_late_steps(self) -> bool:
        """Whether steps came after the ending, as they can once `close` has been interrupted."""
        writes = (self._write_part, self._write_plain)
        return self._has_stopped and any(item.work in writes for item in list(self._queue))

    def _report_losses(self) -> None:
        for loss in {each.loss for each in self._destinations} - self._reported_losses:
            self._reported_losses.add(loss)
            self._report("keeping what was written", StorageError(loss))

    def _is_stalled(self) -> bool:
        last = max(self._progress_at, *(each.progress_at for each in self._destinations))
        return time.monotonic() - last >= self._settings.stall_secs

    def _report_stall(self) -> TimeoutError:
        stalled = TimeoutError(f"no progress for {self._settings.stall_secs:g} s")
        self._report("writing the run (data is being dropped)", stalled)
        return stalled

    @property
    def _is_reserve_spent(self) -> bool:
        return self._queued_bytes > self._settings.queue_bytes + RESERVE_BYTES + self._oversize

    def _wait_for_room(self, size: int) -> bool:
        """False if the store stalled first. An empty queue takes an item of any size."""
        if self._queued_bytes + size <= self._settings.queue_bytes:
            return True
        with self._changed:
            while self._queued_bytes and self._queued_bytes + size > self._settings.queue_bytes:
                if self._is_stalled():
                    return False
                self._wake.set()
                self._changed.wait(0.1)
        return True

    def _put(self, item: _Item) -> None:
        with self._changed:
            if not self._queued_bytes:
                self._progress_at = time.monotonic()
                self._oversize = max(0, item.size - self._settings.queue_bytes)
            self._queued_bytes += item.size
            self._queue.append(item)
        if self._queued_bytes >= self._wake_bytes:
            self._wake.set()

    def _put_small(self, size: int, work: Callable[..., object], *arguments: Any) -> None:
        if self._queued_bytes <= self._settings.queue_bytes + 2 * RESERVE_BYTES + self._oversize:
            self._put(_Item(size, work, arguments))

    def _run_and_wait(self, work: Callable[[], None], timeout: float | None) -> bool:
        done = threading.Event()

        def run() -> None:
            try:
                work()
            finally:
                done.set()

        self._put(_Item(1, run, ()))
        self._wake.set()
        left = _countdown(None if timeout is None else max(timeout, _HANDOVER_SECS))
        # A thread that has stopped wrote and synced everything first.
        while not self._has_stopped:
            secs = left()
            if done.wait(0.1 if secs is None else min(secs, 0.1)):
                break
            if self._is_stalled() if secs is None else secs <= 0.1:
                return self._has_stopped
        return True

    # The thread's side

    def _run(self) -> None:
        while not self._is_closed:
            self._wake.wait(self._tick)
            self._wake.clear()
            unwritten, written_at = 0, time.monotonic()
            while self._queue and not self._is_closed:
                unwritten += self._do(self._queue.popleft())
                is_due = self._progress_at - written_at >= self._tick
                if is_due or unwritten >= self._wake_bytes or not self._queue:
                    self._do(_Item(0, self._write_records, ()))
                    with self._changed:
                        self._queued_bytes -= unwritten
                        self._changed.notify_all()
                    self._sync_on_time()
                    unwritten, written_at = 0, time.monotonic()
            self._sync_on_time()
        self._has_stopped = True

    def _sync_on_time(self) -> None:
        if time.monotonic() - self._synced_at >= self._settings.flush_secs / 4:
            self._do(_Item(0, self._sync, (False,)))

    def _sync(self, checks_all: bool) -> None:
        for destination in self._destinations:
            destination.sync(checks_all)
        self._synced_at = time.monotonic()
        self._report_losses()

    def _write_and_sync(self) -> None:
        self._write_records()
        self._sync(checks_all=True)

    def _do(self, item: _Item) -> int:
        try:
            item.work(*item.arguments)
        except Exception as error:
            self._report("writing the run", error)
        self._progress_at = time.monotonic()
        return item.size

    def _write_part(
        self, part: Step, commit: bool, is_light: bool, written: Callable[[], None] | None
    ) -> None:
        try:
            if part.global_step != self._broken_step:
                self._write_tensors(part, is_light)
                self._encoder.add(part, commit)
                self._export(part)
        except Exception as error:
            self._encoder.abandon_step()
            self._broken_step = part.global_step
            self._gaps.add("steps", part.global_step, error)
            raise
        finally:
            if written is not None:
                written()

    def _write_plain(self, steps: list[Step]) -> None:
        try:
            self._encoder.add_plain(steps)
        except Exception as error:
            for step in steps:
                self._gaps.add("steps", step.global_step, error)
            raise
        for step in steps if self._tensorboard else ():
            self._export(step)

    def _write_tensors(self, part: Step, is_light: bool) -> None:
        """A step keeps all of its whole tensors or none, and its numbers either way."""
        if is_light or part.global_step == self._stripped_step:
            self._encoder.forget_tensors()
        elif part.tensors:
            try:
                self._encoder.write_tensors(part)
            except OSError as error:
                self._encoder.forget_tensors()
                self._stripped_step = part.global_step
                self._gaps.add("tensors", part.global_step, error)
                self._report("writing whole tensors", error)

    def _export(self, part: Step) -> None:
        if self._tensorboard is not None:
            try:
                self._tensorboard.add(part)
            except Exception as error:
                self._report("the TensorBoard export", error)

    def _write_records(self, last: bool = False) -> None:
        try:
            self._encoder.write()
        except Exception as error:
            for step in self._encoder.drop_waiting_steps():
                self._gaps.add("steps", step, error)
            self._report("writing the run", error)
            if not last:
                return
        for gap in self._gaps.take(including_recent=last):
            self._encoder.add_note(gap)
        try:
            self._encoder.write(last)
        except Exception as error:
            self._report("writing the run", error)


def _countdown(timeout: float | None) -> Callable[[], float | None]:
    began = time.monotonic()
    return lambda: None if timeout is None else max(0.0, began + timeout - time.monotonic())
