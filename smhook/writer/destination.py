"""Where a writer's files go."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from smhook.format import paths
from smhook.format.frames import Buffer
from smhook.storage import LocalStore
from smhook.writer.cap import SizeCap
from smhook.writer.ledger import Ledger
from smhook.writer.segments import SegmentWriter

T = TypeVar("T")

#: A failure this long after the last one is new trouble, even for a stream that was idle since.
_FORGOTTEN_SECS = 60.0
_LONGEST_RETRY_SECS = 10.0
_SLOW_DISK_BYTES_PER_SEC = 4 << 20


class Destination:
    """A local folder. What is appended or put can be read at once, and lasts after `sync`.

    A write that fails is tried again for `retry_secs`, 10 at most. After that each gets one try,
    until the trouble is over. One thread writes; any may call `flush` and `finish`.
    """

    def __init__(
        self, folder: LocalStore, retry_secs: float = 0.0, cap: SizeCap | None = None
    ) -> None:
        #: When it last moved bytes, or was in a wait that has its own bound.
        self.progress_at = time.monotonic()
        #: Why something that was written is not in the store, for good; empty if all is.
        self.loss = ""
        self._folder = folder
        self._ledger = Ledger(folder)
        self._retry_secs = min(retry_secs, _LONGEST_RETRY_SECS)
        self._cap = cap
        self._writers: list[SegmentWriter] = []
        self._failing: set[SegmentWriter | None] = set()
        self._failing_since = self._failed_at = 0.0

    def stream(self, path_of: Callable[[int], str], segment_bytes: int) -> SegmentWriter:
        self._writers.append(SegmentWriter(self._folder, path_of, segment_bytes, self._progressed))
        return self._writers[-1]

    def append(self, segments: SegmentWriter, buffers: Sequence[Buffer]) -> int:
        """Write all of the buffers to one segment, or none; return the offset of the first."""
        limit = segments.segment_bytes
        if self._cap is not None and paths.is_tensors(segments.path):
            limit = min(limit, self._cap.segment_bytes)
        return self._persist(segments, lambda: self._write(segments, buffers, limit))

    def put(self, path: str, data: bytes) -> None:
        self._persist(None, lambda: self._write_file(path, data))

    def sync(self, checks_all: bool) -> None:
        """Make what is new outlast the machine, and look whether it, or all, is still there."""
        try:
            self._ledger.sync(checks_all, self._expect_wait)
        except FileNotFoundError as error:
            self._lose(f"{error.filename} was removed")
        except OSError as error:  # a second fsync would succeed without the data
            self._lose(str(error))
        finally:
            self.progress_at = min(self.progress_at, time.monotonic())

    def flush(self, timeout: float | None) -> bool:
        """Whether all that was synced is in the store. None waits while there is progress."""
        return not self.loss

    def close(self) -> None:
        """Called by the writing thread after its last write."""
        for segments in self._writers:
            segments.close_segment()

    def finish(self, timeout: float | None) -> bool:
        """As `flush`, for the last time; False if something is left to be sent later."""
        return True

    def _write(self, segments: SegmentWriter, buffers: Sequence[Buffer], limit: int) -> int:
        offset = segments.write(buffers, limit)
        self._ledger.appended(segments.path, segments.segment_size)
        self._keep_within_cap(segments.path, segments.segment_size)
        return offset

    def _write_file(self, path: str, data: bytes) -> None:
        self._folder.put(path, data)
        self._ledger.put(path, len(data))
        self._keep_within_cap(path, len(data))

    def _keep_within_cap(self, path: str, size: int) -> None:
        if self._cap is None:
            return
        self._cap.count(path, size)
        with contextlib.suppress(OSError):  # the write itself is done, and must not be repeated
            evicted = self._cap.enforce()
            for gone in evicted:
                self._ledger.removed(gone)
            for segments in self._writers:
                if segments.path in evicted:
                    segments.close_segment()

    def _persist(self, target: SegmentWriter | None, write: Callable[[], T]) -> T:
        pause = 0.01
        while True:
            try:
                result = write()
            except OSError:
                now = time.monotonic()
                if not self._failing or now - self._failed_at >= _FORGOTTEN_SECS:
                    self._failing_since = now
                self._failing.add(target)
                self._failed_at = now
                if now - self._failing_since >= self._retry_secs:
                    raise
                time.sleep(pause := min(2 * pause, 0.25))
                self._progressed()
            else:
                self._failing.discard(target)
                return result

    def _lose(self, cause: str) -> None:
        self.loss = self.loss or cause

    def _expect_wait(self, size: int) -> None:
        """fsync shows no progress, so it is given time for its bytes."""
        self.progress_at = time.monotonic() + size / _SLOW_DISK_BYTES_PER_SEC

    def _progressed(self) -> None:
        self.progress_at = time.monotonic()
