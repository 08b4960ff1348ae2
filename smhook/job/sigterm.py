"""SIGTERM: flush, then leave the process to the handler or the fate it would have had.

The flush runs on a thread, because the main one may have been interrupted while it held one of
the hook's locks, or may be stuck in native code, where no Python handler runs.
"""

import contextlib
import ctypes
import os
import signal
import socket
import struct
import sys
import threading
import time
from types import FrameType
from typing import Any, Protocol

#: Schedulers commonly allow 30 s before SIGKILL, and the script's own handler needs some.
FLUSH_SECS = 10.0

_FLUSH, _STOP = 254, 255  # messages that no signal's number can be
_HOLDS_LOCKS = ("smhook.capture.", "smhook.writer.", "smhook.job.attempt")
_CREDENTIALS = struct.Struct("iII")


class Recording(Protocol):
    def flush_for_signal(self, is_fatal: bool, timeout: float) -> None: ...

    def signal_is_handled(self) -> None:
        """The script's own handler is about to run."""


_recordings: list[Recording] = []
_handlers: list["_Handler"] = []


def watch(recording: Recording) -> None:
    _recordings.append(recording)
    if threading.current_thread() is not threading.main_thread() or sys.platform == "win32":
        return
    current = signal.getsignal(signal.SIGTERM)
    while isinstance(current, _Handler) and current not in _handlers:
        current = current.previous  # a script has put back one that was since removed
    # None is a handler set by native code, which Python can neither call nor put back.
    if current not in (None, signal.SIG_IGN, *_handlers):
        _handlers.append(_Handler(current))


def unwatch(recording: Recording) -> None:
    _recordings[:] = [other for other in _recordings if other is not recording]
    if not _recordings and threading.current_thread() is threading.main_thread():
        while _handlers:
            _handlers.pop().remove()


class _Handler:
    def __init__(self, previous: Any) -> None:
        self.previous = previous
        # A container's first process is not killed by a signal that it leaves at the default.
        self._is_fatal = previous == signal.SIG_DFL and os.getpid() != 1
        self._pid: int | None = os.getpid()
        self._flushed = threading.Event()
        self._is_flushing = self._is_postponed = False
        self._inbox, self._outbox = socket.socketpair(type=socket.SOCK_DGRAM)
        self._outbox.setblocking(False)
        self._has_wakeup = self._is_fatal and self._hear_signals_directly()
        self._thread = threading.Thread(target=self._serve, name="smhook-sigterm", daemon=True)
        self._thread.start()
        signal.signal(signal.SIGTERM, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._pid != os.getpid():
            self._pass_on(number, frame)
        elif self._is_postponed and self._flushed.is_set():
            self._is_postponed = False
            self._pass_on(number, frame)
        elif not (self._is_flushing or self._is_postponed):
            self._is_flushing = True
            self._flushed.clear()
            self._is_postponed = self._is_current() and _is_inside_smhook(frame)
            self._outbox.send(bytes([_FLUSH]))
            if not self._is_postponed:
                self._flushed.wait(FLUSH_SECS + 1)
            self._is_flushing = False
            if not self._is_postponed:
                self._pass_on(number, frame)

    def remove(self) -> None:
        """Another handler may still call this one, which from now on only passes the signal on."""
        is_own, self._pid = self._pid == os.getpid(), None
        if is_own:
            self._outbox.send(bytes([_STOP]))
            self._thread.join(FLUSH_SECS + 1)
        if self._is_current():
            signal.signal(signal.SIGTERM, self.previous)
        if self._has_wakeup and (other := signal.set_wakeup_fd(-1)) != self._outbox.fileno():
            signal.set_wakeup_fd(other)
        self._inbox.close()
        self._outbox.close()

    def _is_current(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self

    def _kills(self) -> bool:
        """A handler that was set later and calls this one decides the fate itself."""
        return self._is_fatal and self._is_current()

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        if self._kills():
            _die()
        elif callable(self.previous):
            for recording in _recordings:
                recording.signal_is_handled()
            self.previous(number, frame)

    def _hear_signals_directly(self) -> bool:
        """Have Python's native handler write to the socket, unless an event loop asked first."""
        if not hasattr(socket, "SO_PASSCRED"):
            return False
        try:
            # The sender's pid tells this process's signal from a child's, which shares the socket.
            self._inbox.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        except OSError:
            return False
        other = signal.set_wakeup_fd(self._outbox.fileno(), warn_on_full_buffer=False)
        if other != -1:
            signal.set_wakeup_fd(other)
        return other == -1

    def _serve(self) -> None:
        while True:
            (message,), extras, _, _ = self._inbox.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
            if any(_CREDENTIALS.unpack(data)[0] != os.getpid() for _, _, data in extras):
                continue
            if message == _STOP:
                return
            kills = self._kills()
            if message == _FLUSH or (message == signal.SIGTERM and kills):
                flush_all(kills)
                if kills:
                    _die()
                self._flushed.set()
                if self._is_postponed:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _is_inside_smhook(frame: FrameType | None) -> bool:
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(_HOLDS_LOCKS):
        frame = frame.f_back
    return frame is not None


def flush_all(is_fatal: bool) -> None:
    deadline = time.monotonic() + FLUSH_SECS
    threads = [
        threading.Thread(target=x.flush_for_signal, args=(is_fatal, FLUSH_SECS - 2), daemon=True)
        for x in list(_recordings)
    ]
    with contextlib.suppress(RuntimeError):  # no thread starts at exit, which flushes anyway
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))


def _die() -> None:
    # signal.signal would do, but only on the main thread.
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)
    os.kill(os.getpid(), signal.SIGTERM)


def _restore_in_child() -> None:
    _recordings.clear()
    while _handlers:
        _handlers.pop().remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)
