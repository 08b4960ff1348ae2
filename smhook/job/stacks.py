"""Where this process's threads are, and whether it works, as seen from another thread."""

import contextlib
import dis
import gc
import itertools
import os
import sys
import threading
import time
import traceback
from types import CodeType, FrameType

import psutil

from smhook._redaction import redacted
from smhook.job.ending import is_of_a_library
from smhook.reader.stalls import Frame, Stack

_MOST_FRAMES, _MOST_THREADS = 200, 16
#: A process that uses less of a core, and moves fewer bytes, only polls.
_BUSY_CORES, _BUSY_BYTES_PER_SEC = 0.05, 200_000


def stack_of(frame: FrameType | None) -> Stack:
    """No source is read, since the disk may be what hangs."""
    frames = itertools.islice(traceback.walk_stack(frame), _MOST_FRAMES) if frame else ()
    places = ((x.f_code.co_filename, line or 0, x.f_code.co_name) for x, line in frames)
    return tuple(
        Frame(redacted(file), line, redacted(function), not is_of_a_library(file))
        for file, line, function in places
    )


def users_line() -> str | None:
    """The innermost line of the user's own code that led here, as `train.py:31`."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not is_of_a_library(file := frame.f_code.co_filename):
            return f"{os.path.basename(redacted(file))}:{line or 0}"
    return None


class TrainingThread:
    """Made on that thread. A script that has left the loops of its steps has done training."""

    def __init__(self) -> None:
        self.note_place()
        self._first = self._latest

    def note_place(self) -> None:
        """Called on it now and then, as a step begins: a script may have several loops."""
        self._thread, self._latest = threading.get_ident(), _places(sys._getframe())

    def stacks(self) -> tuple[Stack, tuple[tuple[str, Stack], ...]]:
        """Its own, and by name those of the other threads that are not smhook's."""
        frames = _current_frames()
        own = stack_of(frames.pop(self._thread, None))
        known = {x.ident: x.name for x in threading.enumerate()}
        names = {x: known.get(x, "a native thread") for x in frames}  # tf.data runs Python on those
        others = [x for x in frames if not names[x].startswith("smhook")][:_MOST_THREADS]
        return own, tuple((redacted(names[x]), stack_of(frames[x])) for x in others)

    def has_left_its_loops(self) -> bool:
        frame, known = _current_frames().get(self._thread), self._first + self._latest
        return not any(
            start <= at <= end and start <= then <= end
            for code, at in (_places(frame) if frame else ())
            for then in (offset for each, offset in known if each is code)
            for start, end in _loops_in(code)
        )


def _current_frames() -> dict[int, FrameType]:
    was_collecting = gc.isenabled()
    gc.disable()  # in some releases of Python 3.11, a collection inside this call can deadlock
    try:
        return sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()


def _places(frame: FrameType) -> list[tuple[CodeType, int]]:
    return [(x.f_code, x.f_lasti) for x, _ in traceback.walk_stack(frame)]


def _loops_in(code: CodeType) -> list[tuple[int, int]]:
    """The stretches of bytecode that end in a jump back."""
    jumps = (x for x in dis.get_instructions(code) if x.opcode in (*dis.hasjrel, *dis.hasjabs))
    return [(x.argval, x.offset) for x in jumps if x.argval < x.offset]


class Effort:
    """The work of the process and its children, such as loaders and compilers."""

    def __init__(self) -> None:
        self._at, self._counts = time.monotonic(), _counts()

    def was_busy(self) -> bool:
        """Since the last call."""
        then, before = self._at, self._counts
        self._at, self._counts = time.monotonic(), _counts()
        cpu = moved = 0.0
        for pid, (seconds, size) in self._counts.items():
            earlier = before.get(pid, (0.0, 0.0))
            cpu, moved = cpu + seconds - earlier[0], moved + size - earlier[1]
        return max(cpu / _BUSY_CORES, moved / _BUSY_BYTES_PER_SEC) > self._at - then


def _counts() -> dict[int, tuple[float, float]]:
    this, counts = psutil.Process(), {}
    for process in (this, *this.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            # Looking is work too, which must not count.
            cpu = time.process_time() - time.thread_time()
            counts[process.pid] = (cpu if process is this else sum(process.cpu_times()[:2]), 0.0)
            with contextlib.suppress(AttributeError, ValueError):  # not every system counts them
                io = process.io_counters()
                counts[process.pid] = (counts[process.pid][0], io.read_bytes + io.write_chars)
    return counts
