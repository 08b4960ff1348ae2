"""This process's open hooks, and what happens to them at a fork and at exit."""

import atexit
import multiprocessing
import multiprocessing.util
import os
from collections.abc import Callable
from typing import Any, TypeVar

from smhook._messages import log
from smhook.cluster import ray
from smhook.job import ending, sigterm
from smhook.reader import step_axis

H = TypeVar("H")

_open_hooks: list[Any] = []
#: Each is told what ended the process, once the open hooks are closed.
exit_watchers: list[Callable[[BaseException], None]] = []
_exit_handler_pid = 0


def open_hooks(kind: type[H]) -> list[H]:
    """The hooks of this class that are neither closed nor off, oldest first."""
    return [hook for hook in _open_hooks if isinstance(hook, kind)]


def register(hook: object) -> None:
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


def register_before(hook: object, later: object) -> None:
    _open_hooks.insert([x is later for x in _open_hooks].index(True), hook)


def unregister(hook: object) -> None:
    _open_hooks[:] = [other for other in _open_hooks if other is not hook]


def is_main_process() -> bool:
    return multiprocessing.parent_process() is None


def _close_all() -> None:
    error = ending.error_at_exit()
    for hook in _open_hooks[::-1]:
        try:
            hook._close(error, at_exit=True)
        except Exception as failure:
            log.error("smhook: closing %s failed: %s", hook.out_dir, failure)
    while error is not None and exit_watchers:
        exit_watchers.pop()(error)


def _show_to_reader(url: str) -> None:
    for hook in list(_open_hooks):
        hook._show_to_reader(url)


step_axis.own_writers.append(_show_to_reader)


def _leave_hooks_to_parent() -> None:
    for hook in _open_hooks:
        hook.recorder.active = False
    _open_hooks.clear()
    exit_watchers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_hooks_to_parent)
