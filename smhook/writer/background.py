"""The writer thread, behind a queue that is bounded in bytes."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from smhook.config.settings import Settings
from smhook.format import records
from smhook.model.mode import Position
from smhook.model.step import Note, Step
from smhook.writer.destination import Destination
from smhook.writer.encoder import Encoder
from smhook.writer.gaps import Gaps

# Waking the thread for each small step would cost training more than writing it does.
_TICK_SECS = 0.25
_WAKE_BYTES = 4 << 20
_ITEM_BYTES = 1024  # about what an item's Python objects take
_NAME_BYTES = 128
#: Room beyond the bound for numbers and notes, once a stalled store has cost the whole tensors.
_RESERVE_BYTES = 16 << 20

Report = Callable[[str, BaseException], None]


class Export(Protocol):
    def add(self, step: Step) -> None: ...


class _Item(NamedTuple):
    size: int
    work: Callable[..., object]
    arguments: tuple[Any, ...]


class BackgroundWriter:
    """A Sink that never raises and never waits without a bound. Failures go to `report`."""

    def __init__(
        self,
        settings: Settings,
        destination: Destination,
        encoder: Encoder,
        exports: Sequence[Export],
        report: Report,
    ) -> None:
        self.gaps = Gaps()
        self._settings = settings
        self._destination = destination
        self._encoder = encoder
        self._exports = exports
        self._report = report
        self._wake_bytes = min(_WAKE_BYTES, settings.queue_bytes // 4)
        self._tick = min(_TICK_SECS, settings.flush_secs / 4)
        self._queue: deque[_Item] = deque()
        self._queued_bytes = 0
        self._changed = threading.Condition(threading.RLock())  # a signal handler may flush
        self._wake = threading.Event()
        self._progress_at = time.monotonic()
        self._position: Position | None = None
        self._broken_step: int | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="smhook-writer", daemon=True)
        self._thread.start()

    def submit(self, step: Step, commit: bool, written: Callable[[], None] | None) -> None:
        small = _ITEM_BYTES + _NAME_BYTES * len(step.specs)
        large = sum([array.nbytes for array in step.tensors.values()])
        if not self._wait_for_room(small + large):
            stalled = TimeoutError(f"no progress for {self._settings.stall_secs:g} s")
            self._report("writing the run (data is being dropped)", stalled)
            if self._queued_bytes > self._settings.queue_bytes + _RESERVE_BYTES:
                self.gaps.add("steps", step.global_step, stalled)
                self._broken_step = step.global_step
                return
            if large:
                self.gaps.add("tensors", step.global_step, stalled)
                step, large, written = replace(step, tensors={}), 0, None
        self._put(_Item(small + large, self._write_part, (step, commit, written)))

    def note(self, note: Note) -> None:
        self._put_small(_ITEM_BYTES, self._encoder.add_note, note)

    def attach(self, name: str, data: bytes) -> None:
        self._wait_for_room(len(data))
        self._put_small(_ITEM_BYTES + len(data), self._encoder.attach, name, data)

    def advance(self, position: Position) -> None:
        if position != self._position:
            self._position = position
            progress = {"position": position.to_json(), "wall_time": time.time()}
            self._put_small(_ITEM_BYTES, self._encoder.add_json, records.PROGRESS, progress)

    def flush(self, timeout: float | None) -> bool:
        """Whether everything submitted so far is in the store."""
        return self._run_and_wait(self._write_records, timeout) and not self.gaps.any

    def close(self, ending: dict[str, Any]) -> bool:
        def finish() -> None:
            self._closed = True
            self._encoder.add_json(records.END, ending | {"wall_time": time.time()})
            try:
                self._write_records(last=True)
            finally:
                self._destination.close()

        return self._run_and_wait(finish, None) and not self.gaps.any

    # The callers' side

    def _is_stalled(self) -> bool:
        return time.monotonic() - self._progress_at >= self._settings.stall_secs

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
            self._queued_bytes += item.size
            self._queue.append(item)
        if self._queued_bytes >= self._wake_bytes:
            self._wake.set()

    def _put_small(self, size: int, work: Callable[..., object], *arguments: Any) -> None:
        if self._queued_bytes <= self._settings.queue_bytes + 2 * _RESERVE_BYTES:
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
        deadline = None if timeout is None else time.monotonic() + timeout
        while not done.wait(0.02 if timeout is None else min(0.02, timeout)):
            if self._is_stalled() if deadline is None else time.monotonic() >= deadline:
                return False
        return True

    # The thread's side

    def _run(self) -> None:
        while not self._closed:
            self._wake.wait(self._tick)
            self._wake.clear()
            unwritten = 0
            while self._queue and not self._closed:
                unwritten += self._do(self._queue.popleft())
                if unwritten >= self._wake_bytes or not self._queue:
                    self._do(_Item(0, self._write_records, ()))
                    with self._changed:
                        self._queued_bytes -= unwritten
                        self._changed.notify_all()
                    unwritten = 0

    def _do(self, item: _Item) -> int:
        try:
            item.work(*item.arguments)
        except Exception as error:
            self._report("writing the run", error)
        self._progress_at = time.monotonic()
        return item.size

    def _write_part(self, part: Step, commit: bool, written: Callable[[], None] | None) -> None:
        try:
            if part.global_step != self._broken_step:
                self._encoder.add(part, commit)
                self._export(part)
        except Exception as error:
            self._encoder.abandon_step()
            self._broken_step = part.global_step
            self.gaps.add("steps", part.global_step, error)
            raise
        finally:
            if written is not None:
                written()

    def _export(self, part: Step) -> None:
        for export in self._exports:
            try:
                export.add(part)
            except Exception as error:
                self._report("the TensorBoard export", error)

    def _write_records(self, last: bool = False) -> None:
        try:
            self._encoder.write()
        except Exception as error:
            for step in self._encoder.drop_waiting_steps():
                self.gaps.add("steps", step, error)
            self._report("writing the run", error)
            if not last:
                return
        for gap in self.gaps.take(including_recent=last):
            self._encoder.add_note(gap)
        try:
            self._encoder.write(last)
        except Exception as error:
            self._report("writing the run", error)
