"""Where a writer's files go."""

import contextlib
import io
import os
import time
from collections.abc import Callable, Sequence

from smhook.format.frames import Buffer
from smhook.storage import LocalStore

_SEGMENT_SECS = 6 * 3600
_WORTH_ITS_OWN_WRITE = 256 << 10


class Stream:
    """Bytes that only grow, in segment files named by the offset at which each starts."""

    def __init__(
        self, folder: LocalStore, path_of: Callable[[int], str], segment_bytes: int
    ) -> None:
        self.end = 0
        self.segment_start = 0
        self._folder = folder
        self._path_of = path_of
        self._segment_bytes = segment_bytes
        self._file: io.FileIO | None = None
        self._opened_at = 0.0

    def append(self, buffers: Sequence[Buffer]) -> int:
        """Write all of the buffers to one segment, or none; return the offset of the first."""
        is_full = self.end - self.segment_start >= self._segment_bytes
        if is_full or time.monotonic() - self._opened_at >= _SEGMENT_SECS:
            self.close_segment()
        file = self._file or self._open_segment()
        try:
            written = sum(_write_all(file, run) for run in _joined(buffers))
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
        place = self._folder.locate(self._path_of(self.end))
        os.makedirs(os.path.dirname(place), exist_ok=True)
        self._file = io.FileIO(place, "w")
        self.segment_start, self._opened_at = self.end, time.monotonic()
        return self._file

    def _undo_partial_write(self, file: io.FileIO) -> None:
        try:
            file.truncate(self.end - self.segment_start)
            file.seek(self.end - self.segment_start)
        except OSError:
            # The next segment starts at `end`, and a reader prefers it to the leftover bytes.
            with contextlib.suppress(OSError):
                self.close_segment()


def _joined(buffers: Sequence[Buffer]) -> list[Buffer]:
    """Runs of small buffers as one, since a write costs more than their copy."""
    runs: list[Buffer] = []
    small: list[Buffer] = []
    for buffer in buffers:
        if len(buffer) < _WORTH_ITS_OWN_WRITE:
            small.append(buffer)
        else:
            runs += (b"".join(small), buffer)
            small = []
    return [*runs, b"".join(small)]


def _write_all(file: io.FileIO, data: Buffer) -> int:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    return len(data)


class Destination:
    """A local folder. What is appended or put is in the store when the call returns."""

    def __init__(self, folder: LocalStore) -> None:
        self._folder = folder
        self._streams: list[Stream] = []

    def stream(self, path_of: Callable[[int], str], segment_bytes: int) -> Stream:
        self._streams.append(Stream(self._folder, path_of, segment_bytes))
        return self._streams[-1]

    def put(self, path: str, data: bytes) -> None:
        self._folder.put(path, data)

    def close(self) -> None:
        for stream in self._streams:
            stream.close_segment()
