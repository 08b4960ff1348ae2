"""This process's open hooks, and what happens to them at a fork and at exit."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
from typing import TYPE_CHECKING

from smhook._messages import log
from smhook.exceptions import StopTraining

if TYPE_CHECKING:
    from smhook.hook import BaseHook

_open_hooks: list["BaseHook"] = []
_exit_handler_pid = 0


def open_hooks() -> list["BaseHook"]:
    """The hooks that are neither closed nor off, oldest first."""
    return list(_open_hooks)


def register(hook: "BaseHook") -> None:
    global _exit_handler_pid
    _open_hooks.append(hook)
    if _exit_handler_pid != os.getpid():
        _exit_handler_pid = os.getpid()
        atexit.register(_close_all)
        if not is_main_process():  # multiprocessing's children leave without running atexit
            multiprocessing.util.Finalize(None, _close_all, exitpriority=100)


def unregister(hook: "BaseHook") -> None:
    _open_hooks[:] = [other for other in _open_hooks if other is not hook]


def close_earlier_hooks(hook: "BaseHook") -> None:
    """Close the hooks made before this one on its folder, as when a notebook cell runs twice."""
    for other in open_hooks():
        if other is hook:
            return
        mine, theirs = hook.recorder.settings, other.recorder.settings
        is_rival = (mine.out_dir, mine.rank) == (theirs.out_dir, theirs.rank)
        if is_rival and other.recorder.started and not mine.dry_run:
            other.close()


def is_main_process() -> bool:
    return multiprocessing.parent_process() is None


def ending_of(error: BaseException | None) -> tuple[str, str | None]:
    """The outcome and detail that the run records for a job that `error` ended."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished", None
    if isinstance(error, StopTraining):
        return "stopped", str(error)
    if isinstance(error, KeyboardInterrupt):
        return "signal", "SIGINT"
    return "exception", f"{type(error).__name__}: {error}"[:1000]


def _close_all() -> None:
    # The interpreter sets last_value when it prints an uncaught exception.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    uncaught = uncaught or sys.exc_info()[1]  # multiprocessing's children get here before that
    for hook in open_hooks():
        try:
            hook._close(*ending_of(uncaught), at_exit=True)
        except Exception as error:
            log.error("smhook: closing %s failed: %s", hook.out_dir, error)


def _leave_hooks_to_parent() -> None:
    for hook in _open_hooks:
        hook.recorder.active = False
    _open_hooks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_hooks_to_parent)
