"""Naming a process, so that a reader can tell whether it lives and what it was started with."""

import multiprocessing
import os
import socket
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import psutil

from smhook.cluster.ray import driver_name

#: Set by `smhook run`, so that all the processes of its script are one launch.
LAUNCH_VARIABLE = "_SMHOOK_LAUNCH"


def this_process() -> dict[str, Any]:
    return {**_machine(), "pid": os.getpid(), "started": psutil.Process().create_time()}


def this_launch() -> str:
    """A name for this start of the program. In a notebook, each run of a cell is one."""
    script = _script_process()
    name = driver_name() or f"{socket.gethostname()}-{script.pid}-{script.create_time():.0f}"
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    cell = f"-{shell.execution_count}" if shell else ""
    return os.environ.get(LAUNCH_VARIABLE, name) + cell


def command_digest() -> int:
    """Equal for processes that were started alike, and so are copies within one job."""
    script = _script_process()
    try:
        alike = (script.cmdline(), sorted(script.environ().items()))
    except psutil.Error:
        return script.pid
    return zlib.crc32(repr(alike).encode(errors="replace")) >> 1


def _script_process() -> psutil.Process:
    parent = multiprocessing.parent_process()
    try:
        return psutil.Process(parent.pid if parent else None)
    except psutil.Error:
        return psutil.Process()


def is_alive(process: Mapping[str, Any]) -> bool | None:
    """None if the process is on another machine or in another container."""
    if any(process.get(key) != value for key, value in _machine().items()):
        return None
    try:
        found = psutil.Process(process["pid"])
        is_same = abs(found.create_time() - process["started"]) < 2
        return bool(is_same and found.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, KeyError, TypeError, ValueError, OverflowError):
        return None


def _machine() -> dict[str, Any]:
    namespace = "/proc/self/ns/pid"
    return {
        "host": socket.gethostname(),
        "pid_namespace": os.stat(namespace).st_ino if os.path.exists(namespace) else 0,
    }
