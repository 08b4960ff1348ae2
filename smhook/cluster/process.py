"""Naming a process so that a reader on the same machine can tell whether it still lives."""

import os
import socket
from collections.abc import Mapping
from typing import Any

import psutil


def this_process() -> dict[str, Any]:
    return {**_machine(), "pid": os.getpid(), "started": psutil.Process().create_time()}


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
