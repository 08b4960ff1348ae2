"""Bytes that only grow, in segment files named by the offset at which each starts."""

import contextlib
import io
import os
import time
from collections.abc import Callable, Iterator, Sequence

from smhook.format.frames import Buffer
from smhook.storage import LocalStore

_SEGMENT_SECS = 6 * 3600
_WORTH_ITS_OWN_WRITE = 256 << 10
#: Larger writes are cut up, so that a slow disk is seen to make progress.
_LARGEST_WRITE = 16 << 20


class SegmentWriter:
    """One stream's files on a local disk."""

    def __init__(
        self,
        folder: LocalStore,
        path_of: Callable[[int], str],
        segment_bytes: int,
        progressed: Callable[[], None],
    ) -> None:
        self.segment_bytes = segment_bytes
        self.end = 0
        self.segment_start = 0
        #: The segment that was last written to.
        self.path = path_of(0)
        self._folder = folder
        self._path_of = path_of
        self._progressed = progressed
        self._file: io.FileIO | None = None
        self._opened_at = 0.0

    @property
    def segment_size(self) -> int:
        return self.end - self.segment_start

    def write(self, buffers: Sequence[Buffer], segment_bytes: int) -> int:
        """Write all of the buffers to one segment, or none; return the offset of the first."""
        is_old = time.monotonic() - self._opened_at >= _SEGMENT_SECS
        if is_old or self.segment_size >= segment_bytes:
            self.close_segment()
        file = self._file or self._open_segment()
        written = 0
        try:
            # Writing beyond the end of a file that was cut short would hide that behind zeros.
            file.seek(0, os.SEEK_END)
            for run in _joined(buffers):
                rest = memoryview(run)
                while rest:
                    rest = rest[file.write(rest[:_LARGEST_WRITE]) :]
                    self._progressed()
                written += len(run)
        except BaseException:
            self._undo_partial_write(file)
            raise
        self.end += written
        return self.end - written

    def close_segment(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _open_segment(self) -> io.FileIO:
        path = self._path_of(self.end)
        place = self._folder.locate(path)
        os.makedirs(os.path.dirname(place), exist_ok=True)
        self._file = io.FileIO(place, "w")
        self.path, self.segment_start, self._opened_at = path, self.end, time.monotonic()
        return self._file

    def _undo_partial_write(self, file: io.FileIO) -> None:
        # Should this fail too, a reader prefers the next segment to the leftover bytes.
        with contextlib.suppress(OSError):
            file.truncate(self.segment_size)
        with contextlib.suppress(OSError):
            self.close_segment()
        if not self.segment_size:
            with contextlib.suppress(OSError):
                os.remove(self._folder.locate(self.path))


def _joined(buffers: Sequence[Buffer]) -> Iterator[Buffer]:
    """Runs of small buffers as one, since a write costs more than their copy."""
    small: list[Buffer] = []
    size = 0
    for buffer in buffers:
        is_large = len(buffer) >= _WORTH_ITS_OWN_WRITE
        if not is_large:
            small.append(buffer)
            size += len(buffer)
        if is_large or size >= 4 * _WORTH_ITS_OWN_WRITE:
            yield b"".join(small)
            small, size = [], 0
        if is_large:
            yield buffer
    yield b"".join(small)
