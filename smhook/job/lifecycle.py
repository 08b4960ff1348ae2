"""This process's open hooks, and what happens to them at a fork and at exit."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from smhook._messages import log
from smhook.cluster import ray
from smhook.job import ending, sigterm

if TYPE_CHECKING:
    from smhook.job.session import Session

_open_hooks: list["Session"] = []
#: Each is told what ended the process, once the open hooks are closed.
exit_watchers: list[Callable[[BaseException], None]] = []
_exit_handler_pid = 0


def open_hooks() -> list["Session"]:
    """The hooks that are neither closed nor off, oldest first."""
    return list(_open_hooks)


def register(hook: "Session") -> None:
    global _exit_handler_pid
    _open_hooks.append(hook)
    if _exit_handler_pid != os.getpid():
        _exit_handler_pid = os.getpid()
        ending.watch_exit()
        atexit.register(_close_all)
        if not is_main_process():  # multiprocessing's children leave without running atexit
            multiprocessing.util.Finalize(None, _close_all, exitpriority=100)
        try:
            ray.watch_end(_close_all, lambda: sigterm.flush_all(is_fatal=True))
        except (AttributeError, KeyError) as error:
            log.warning("smhook: this Ray may kill a worker whose hook is still open: %s", error)


def register_before(hook: "Session", later: "Session") -> None:
    _open_hooks.insert([x is later for x in _open_hooks].index(True), hook)


def unregister(hook: "Session") -> None:
    _open_hooks[:] = [other for other in _open_hooks if other is not hook]


def close_earlier_hooks(hook: "Session") -> None:
    """Close the hooks made before this one on its folder, as when a notebook cell runs twice."""
    for other in open_hooks():
        if other is hook:
            return
        mine, theirs = hook.recorder.settings, other.recorder.settings
        is_rival = (mine.out_dir, mine.rank) == (theirs.out_dir, theirs.rank)
        thread = other._thread
        is_busy = thread is not threading.current_thread() and thread.is_alive()
        is_over = other.recorder.started and not is_busy and other is not hook._earlier
        if is_rival and is_over and not mine.dry_run:
            other._close(None)


def is_main_process() -> bool:
    return multiprocessing.parent_process() is None


def _close_all() -> None:
    error = ending.error_at_exit()
    for hook in reversed(open_hooks()):
        try:
            hook._close(error, at_exit=True)
        except Exception as failure:
            log.error("smhook: closing %s failed: %s", hook.out_dir, failure)
    while error is not None and exit_watchers:
        exit_watchers.pop()(error)


def _leave_hooks_to_parent() -> None:
    for hook in _open_hooks:
        hook.recorder.active = False
    _open_hooks.clear()
    exit_watchers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_hooks_to_parent)
