"""How a job ends, as far as Python lets its exit handlers know."""

import ctypes
import dis
import functools
import gc
import signal
import sys
import sysconfig
import traceback
from pathlib import PurePath

from smhook._redaction import error_text, redacted
from smhook.exceptions import StopTraining
from smhook.reader.journal import Ending

FINISHED = Ending("finished")

#: The statuses by which a shell, and scripts that copy it, report a signal.
_SIGNAL_STATUSES: dict[object, str] = {128 + x: x.name for x in (signal.SIGINT, signal.SIGTERM)}
_MOST_CAUSES = 20
_exits: list[SystemExit] = []


def ending_of(error: BaseException | None) -> Ending:
    """What the run records of a job that `error` ended."""
    if error is None:
        return FINISHED
    cause = cause_of(error)
    if isinstance(cause, KeyboardInterrupt):
        return Ending("signal", "SIGINT")
    if isinstance(cause, StopTraining):
        return Ending("stopped", redacted(cause))
    if isinstance(error, SystemExit):
        if not error.code:
            return FINISHED
        if isinstance(error.code, int) and error.code in _SIGNAL_STATUSES:
            return Ending("signal", _SIGNAL_STATUSES[error.code])
    detail = error_text(cause) + ("" if cause is error else f" (then {error_text(error)})")
    return Ending("exception", redacted(detail), place={"line": _own_line(cause)})


def cause_of(error: BaseException) -> BaseException:
    """A script that exits while it handles an error exits because of that error."""
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if not isinstance(cause, SystemExit):
            return error if cause is None else cause
        cause = cause.__context__
    return error


def _own_line(error: BaseException) -> str | None:
    """The innermost line that is the user's, and not a library's."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not is_of_a_library(frame.filename)]
    for frame in (own or frames)[-1:]:
        source = f": {frame.line}" if frame.line else ""
        return redacted(f"{frame.filename}:{frame.lineno} in {frame.name}{source}")
    return None


@functools.lru_cache(maxsize=1024)
def is_of_a_library(filename: str) -> bool:
    path, beside_smhook = PurePath(filename), PurePath(__file__).parents[2]
    is_ours = any(x.parent == beside_smhook and x.name.startswith("smhook") for x in path.parents)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_ours or is_installed or filename.startswith((sysconfig.get_path("stdlib"), "<frozen"))


def is_on_its_way_up(error: BaseException) -> bool:
    """Whether the block that now has the error will pass it on, as a `finally` does.

    Only the bytecode tells: an `except` block that is done with its error pops it.
    """
    if error.__traceback__ is None:
        return False
    frame = error.__traceback__.tb_frame
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset > frame.f_lasti:
            if instruction.opname in ("RERAISE", "RAISE_VARARGS"):
                return True
            if instruction.opname == "POP_EXCEPT":
                break
    return False


@functools.cache
def watch_exit() -> None:
    """Learn of the SystemExit that ends the process, which Python drops before exit handlers run.

    All that it does with one is read its `code`, with no Python frame below. Wrapping `sys.exit`
    would miss `raise SystemExit(main())`, and could not tell an exit that the script caught.
    """
    plain = vars(SystemExit)["code"]

    def read(error: SystemExit) -> object:
        if sys._getframe().f_back is None:
            _exits[:] = [error]
        return plain.__get__(error)

    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(read, plain.__set__, plain.__delete__, plain.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def error_at_exit() -> BaseException | None:
    """For an exit handler: what ended the process, unless it ran to its end."""
    if _exits:
        return _exits[0]
    # Set when an uncaught exception is printed. A prompt or a notebook goes on after that.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return uncaught or sys.exc_info()[1]  # multiprocessing's children get here before that
