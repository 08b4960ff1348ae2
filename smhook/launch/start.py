"""Becoming the script's process, so that its id, signals and exit status are its own."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Any, NoReturn

from smhook.cluster.launchers import resolve_worker
from smhook.cluster.process import LAUNCH_VARIABLE
from smhook.config.settings import Settings
from smhook.config.sources import MissingOutDir, resolve_settings
from smhook.exceptions import ConfigError
from smhook.job.attempt import Attempt
from smhook.job.order import ADAPTERS, VARIABLE, Order
from smhook.launch.supervise import supervise

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def start(target: str, is_module: bool, rest: Sequence[str], given: dict[str, Any]) -> NoReturn:
    command = [sys.executable, *(["-m", target] if is_module else [_script(target)]), *rest]
    settings = _settings(given, os.path.basename(target).removesuffix(".py"))
    Attempt.check_destination(settings)
    arguments = given | {"out_dir": settings.out_dir}
    if settings.config_file is not None:
        arguments["config_file"] = settings.config_file
    frameworks = sorted({point.name for point in entry_points(group=ADAPTERS)})
    reports = os.path.join(tempfile.gettempdir(), f"smhook-{secrets.token_hex(8)}")
    order = Order(arguments, frameworks, os.getpid(), os.getcwd(), reports)
    search_path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path, VARIABLE: order.encode()}
    launch = environment[LAUNCH_VARIABLE] = secrets.token_hex(8)
    if not settings.step_limit and sys.platform != "win32":  # which has no true exec
        os.execve(sys.executable, command, environment)
    status = supervise(command, environment, order)
    failure = {"outcome": "exception", "detail": f"it exited with status {status}"}
    verdict = [sys.executable, "-m", "smhook.cli.verdict", order.encode()]
    verdict += [json.dumps(failure)] if status > 0 else []
    judged = subprocess.run(verdict, env=os.environ | {LAUNCH_VARIABLE: launch}, stdout=2)
    sys.exit((1 if status else judged.returncode) if settings.step_limit else status)


def _script(target: str) -> str:
    """A file, or a command on the PATH such as torchrun."""
    found = target if os.path.exists(target) else shutil.which(target)
    if found is None:
        hint = "" if target.endswith(".py") else f" For a module, write -m {target}."
        raise ConfigError(f"There is no script {target}.{hint}")
    if re.fullmatch(r"python[\d.]*(\.exe)?", os.path.basename(target)):
        raise ConfigError(f"Leave out {target!r}: write smhook run train.py.")
    return found


def _settings(given: dict[str, Any], script: str) -> Settings:
    with contextlib.suppress(MissingOutDir):
        return resolve_settings(given)
    settings = resolve_settings(given | {"out_dir": os.path.join("runs", script)})
    if resolve_worker(settings, None).world_size > 1:
        return settings  # every rank must pick the same name
    # With the process's id, since the jobs of a sweep start within one second.
    stamped = f"{settings.out_dir}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return resolve_settings(given | {"out_dir": stamped})
