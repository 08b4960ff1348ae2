"""A remote destination: files are spooled on local disk, and a thread sends them."""

import contextlib
import math
import os
import posixpath
import secrets
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from smhook._messages import human_bytes, log
from smhook.cluster.values import number, variable
from smhook.config.settings import Settings
from smhook.exceptions import StorageError
from smhook.format import paths
from smhook.format.frames import Buffer
from smhook.storage import Store
from smhook.writer.cap import SizeCap
from smhook.writer.destination import Destination
from smhook.writer.merging import LARGE_BYTES, Merger
from smhook.writer.segments import SegmentWriter
from smhook.writer.spool import Spool, in_sending_order

_BATCH_BYTES = 64 << 20
_DEFAULT_SPOOL_BYTES = 16 << 30
#: Room beyond the bound for numbers and notes, once an outage has cost the whole tensors.
_RESERVE_BYTES = 64 << 20
_LONGEST_PAUSE_SECS = 2.0
_MOST_UNREPORTED_BYTES = 32 << 20
_SLOW_LINK_BYTES_PER_SEC = 500_000
_CHECK_SECS = 60.0


def spool_bound() -> int | None:
    """The bound that the environment sets. Raises ConfigError."""
    value = variable("SMHOOK_SPOOL_BYTES")
    return None if value is None else number("SMHOOK_SPOOL_BYTES", value, least=1)


@dataclass
class _Batch:
    """Files that are sent together. Each has its size and, if it can be merged, its stream."""

    files: dict[str, tuple[int, SegmentWriter | None]] = field(default_factory=dict)
    size: int = 0
    began: float = math.inf


class SpooledDestination(Destination):
    """A write waits for room in the spool while the store makes progress, and else fails."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        notice: Callable[[str, str], None],
        cap: SizeCap | None = None,
    ) -> None:
        self._spool = Spool.create(settings.spool_dir, store.location)
        super().__init__(self._spool.files, settings.flush_secs, cap)
        # The sending thread tries again for ever, and must come back to say why it has to.
        busy_secs = min(settings.flush_secs / 4, _LONGEST_PAUSE_SECS)
        self._store = store.limited(20.0, tries=1, busy_secs=busy_secs)
        self._merging_store = store.limited(20.0, tries=3, busy_secs=_LONGEST_PAUSE_SECS)
        self._settings = settings
        self._notice = notice
        free = shutil.disk_usage(self._spool.path).free
        self._bound = spool_bound() or min(_DEFAULT_SPOOL_BYTES, free // 2)
        self._mergers: dict[SegmentWriter, Merger] = {}
        #: Held while files are written or closed. It is taken before `_changed`.
        self._writing = threading.Lock()
        self._changed = threading.Condition()
        self._open = _Batch()
        self._sealed: deque[_Batch] = deque()
        # Totals so far. The flushes are counted to tell a fresh failure from an old one.
        self._spooled = self._sent = self._checked = self._wanted = 0
        self._flushes = self._failed_flushes = 0
        self._sent_at = self._checked_at = time.monotonic()
        self._in_flight = 0
        self._sent_whole: set[str] = set()
        #: The step stream's folder, and how far it has been sent.
        self._steps: tuple[str, int] | None = None
        self._error: Exception | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="smhook-uploader", daemon=True)
        self._thread.start()

    def append(self, segments: SegmentWriter, buffers: Sequence[Buffer]) -> int:
        reserve = 0 if paths.is_tensors(segments.path) else _RESERVE_BYTES
        self._wait_for_room(sum(map(len, buffers)), self._bound + reserve)
        return super().append(segments, buffers)

    def put(self, path: str, data: bytes) -> None:
        self._wait_for_room(len(data), self._bound + _RESERVE_BYTES // 2)
        super().put(path, data)

    def flush(self, timeout: float | None) -> bool:
        began = sending_at = time.monotonic()
        with self._changed:
            if self._spooled == self._sent and self._error is None:
                self._sent_at = began
            self._wanted = wanted = self._spooled
            self._flushes = flush = self._flushes + 1
            self._changed.notify_all()
            while self._checked < wanted:
                if self._is_closed:
                    return False
                now = time.monotonic()
                waited, sending_at = now - began, now if self._sent < wanted else sending_at
                if timeout is None:
                    had_its_try = self._failed_flushes >= flush or waited >= self._stall_secs
                    # Later steps that go through are no progress for a check that keeps failing.
                    is_stuck = self._is_stalled() or now - sending_at >= self._stall_secs
                    if had_its_try and is_stuck:
                        return False
                elif waited >= timeout:
                    return False
                self._changed.wait(0.1 if timeout is None else min(0.1, timeout - waited))
        return not self.loss

    def close(self) -> None:
        with self._writing:
            super().close()

    def finish(self, timeout: float | None) -> bool:
        self.flush(timeout)
        with self._changed:
            is_sent = self._sent == self._spooled
            self._is_closed = True
            self._changed.notify_all()
        if is_sent:
            self._thread.join(5.0 if timeout is None else 0.0)  # for its last merges
            self._spool.remove()
            return True
        self._spool.leave()
        log.warning(
            "smhook: %s for %s could not be sent (%s). It stays on this machine. "
            "To finish the upload, run: %s",
            *(human_bytes(self._spooled - self._sent), self._store.url),
            *(str(self._error or "it does not answer").rstrip("."), self._spool.sync_command),
        )
        return False

    # The writing thread's side

    @property
    def _stall_secs(self) -> float:
        return self._settings.stall_secs

    def _is_stalled(self) -> bool:
        # A transfer reports only whole parts, so one that has not failed gets time for them.
        unreported = 0 if self._error else min(self._in_flight, _MOST_UNREPORTED_BYTES)
        allowed = self._stall_secs + unreported / _SLOW_LINK_BYTES_PER_SEC
        return time.monotonic() - self._sent_at >= allowed

    def _wait_for_room(self, size: int, bound: int) -> None:
        """An empty spool takes any size."""
        with self._changed:
            while 0 < (unsent := self._spooled - self._sent) > bound - size:
                if self._is_stalled():
                    raise StorageError(
                        f"{self._store.url} has taken nothing for {self._stall_secs:g} s, "
                        f"and the spool is full with {human_bytes(unsent)}"
                    )
                if self._wanted < self._spooled:
                    self._wanted = self._spooled
                    self._changed.notify_all()
                self._changed.wait(0.1)
                self._progressed()

    def _write(self, segments: SegmentWriter, buffers: Sequence[Buffer], limit: int) -> int:
        with self._writing:
            offset = segments.write(buffers, limit)
            stream = None if paths.is_tensors(segments.path) else segments
            self._spooled_file(segments.path, segments.segment_size, stream)
        return offset

    def _write_file(self, path: str, data: bytes) -> None:
        with self._writing:
            self._folder.put(path, data)
            self._spooled_file(path, len(data), None)

    def _spooled_file(self, path: str, size: int, stream: SegmentWriter | None) -> None:
        batch = self._open
        with self._changed:
            if self._spooled == self._sent:
                self._sent_at = time.monotonic()
            # Each write counts for at least a byte, so that an empty file is waited for too.
            added = max(1, size - batch.files.get(path, (0,))[0])
            self._spooled += added
            batch.size += added
            if not batch.files:
                batch.began = time.monotonic()
                self._changed.notify_all()
            batch.files[path] = (size, stream)
        if batch.size >= _BATCH_BYTES:
            self._seal()

    def _seal(self) -> None:
        """The caller holds `_writing`."""
        for segments in self._writers:
            with contextlib.suppress(OSError):
                segments.close_segment()
        with self._changed:
            self._sealed.append(self._open)
            self._open = _Batch()
            self._changed.notify_all()

    # The sending thread's side

    def _run(self) -> None:
        pause = 0.05
        while self._wait_for_work():
            flushes = self._flushes
            try:
                self._send(self._sealed[0])
                self._check_stored()
            except Exception as error:
                self._failed(error, flushes)
                pause = min(2 * pause, _LONGEST_PAUSE_SECS, self._settings.flush_secs / 4)
                with self._changed:
                    if self._flushes == flushes and not self._is_closed:
                        self._changed.wait(pause * secrets.SystemRandom().uniform(0.5, 1.0))
            else:
                pause = 0.05
        if self._sent == self._spooled:
            for merger in self._mergers.values():
                merger.finish()

    def _wait_for_work(self) -> bool:
        """Until there is a sealed batch; False once closed."""
        with self._changed:
            while not (self._is_closed or self._sealed or self._checked < self._wanted):
                left = self._open.began + self._settings.flush_secs / 4 - time.monotonic()
                if left <= 0:
                    break
                self._changed.wait(min(left, 3600))
        with self._writing:
            if not self._sealed:
                self._seal()
        return not self._is_closed

    def _send(self, batch: _Batch) -> None:
        for path in in_sending_order(batch.files):
            size, stream = batch.files[path]
            if self._is_closed:
                return
            if os.path.exists(self._folder.locate(path)):
                self._send_file(path, size, stream)
            elif path not in self._sent_whole:  # else it was put twice, and its newer content went
                self._lose(f"{self._folder.url_of(path)} was removed before it was sent")
            del batch.files[path]
        if self._cap is not None:
            with contextlib.suppress(OSError):
                self._cap.enforce()
        with self._changed:
            self._sent += self._sealed.popleft().size
            self._changed.notify_all()

    def _send_file(self, path: str, size: int, stream: SegmentWriter | None) -> None:
        is_small = stream is not None and size < LARGE_BYTES
        data = self._folder.read(path, 0, size) if is_small else None
        self._in_flight = size
        sent = self._spool.send(path, self._store, self._sent_some)
        self._sent_some()
        self._count(path, size)
        name = paths.parse_segment(path)
        is_segment = name is not None and not name.is_index
        if is_segment and sent < size:
            self._lose(f"{self._folder.url_of(path)} was cut short before it was sent")
        if stream is not None:
            if name is not None:
                self._steps = posixpath.dirname(path), name.start + size
            merger = Merger(self._merging_store, self._count, self._notice)
            self._mergers.setdefault(stream, merger).add(path, data)
        elif not is_segment:
            self._sent_whole.add(path)

    def _check_stored(self) -> None:
        """Steps are named by earlier records, so a hole in their stream costs later ones too."""
        is_asked = self._checked < self._wanted
        if self._is_closed or not (is_asked or time.monotonic() - self._checked_at >= _CHECK_SECS):
            return
        if self._steps is not None and not self.loss:
            folder, end = self._steps
            if _unbroken_bytes(self._store.sizes(folder)) < end:
                self._lose(f"files were removed from {self._store.url_of(folder)}")
        with self._changed:
            self._checked, self._checked_at, self._error = self._sent, time.monotonic(), None
            self._changed.notify_all()

    def _count(self, path: str, size: int) -> None:
        if self._cap is not None:
            self._cap.count(path, size)

    def _sent_some(self) -> None:
        self._sent_at, self._error = time.monotonic(), None

    def _failed(self, error: Exception, flushes: int) -> None:
        self._error, self._failed_flushes = error, flushes
        if time.monotonic() - self._sent_at >= self._settings.flush_secs and not self._is_closed:
            self._notice(
                f"failed:sending to {self._store.url}",
                f"{error} Steps are kept in {self._spool.path} and sent once it works again.",
            )


def _unbroken_bytes(sizes: dict[str, int]) -> int:
    """How far the segments of one stream reach from its start without a hole."""
    reached = 0
    for path in sorted(sizes):
        if (name := paths.parse_segment(path)) and not name.is_index and name.start <= reached:
            reached = max(reached, name.start + sizes[path])
    return reached
