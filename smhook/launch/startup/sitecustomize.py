"""Runs first in every Python process under `smhook run`, whose PYTHONPATH starts with this folder.

It imports nothing beyond the standard library until the script itself imports a framework.
"""

import atexit
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_VARIABLE = "_SMHOOK_RUN"
#: TensorFlow imports Keras while it is only half imported itself.
_ALSO_WATCHED = ("tensorflow",)


class _ImportWatcher:
    """A finder that finds nothing itself, but learns when a framework's import has ended."""

    def __init__(self, frameworks: Sequence[str]) -> None:
        self._waiting = list(frameworks)
        self._watched = {*frameworks, *_ALSO_WATCHED}
        self._importing = 0

    def find_spec(
        self, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._watched:
            return None
        for finder in sys.meta_path:
            # Before Python 3.12 a finder may have only the older `find_module`.
            is_asked = finder is not self and hasattr(finder, "find_spec")
            spec = finder.find_spec(name, path, target) if is_asked else None
            if spec is not None:
                if isinstance(spec.loader, importlib.machinery.SourceFileLoader):
                    self._follow(spec.loader)
                return spec
        return None

    def _follow(self, loader: Any) -> None:
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            self._importing += 1
            try:
                loader.exec_module(module)
            finally:
                self._importing -= 1
            if not self._importing:
                self._attach()

        loader.exec_module = exec_module

    def _attach(self) -> None:
        while name := next((each for each in self._waiting if each in sys.modules), None):
            self._waiting.remove(name)
            try:
                from smhook.launch.attach import attach

                attach(name)
            except Exception as error:
                print(f"smhook: cannot attach to {name}: {error!r}", file=sys.stderr)


def _print_verdict(order: dict[str, Any]) -> None:
    """In a process of its own: this one is shutting down, and could not reach S3 any more."""
    import contextlib
    import subprocess

    if os.getpid() == order["pid"]:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        environment = {key: value for key, value in os.environ.items() if key != _VARIABLE}
        command = [sys.executable, "-m", "smhook.cli.verdict", json.dumps(order)]
        if hasattr(sys, "last_value") or "smhook.job.ending" in sys.modules:
            from smhook.job.ending import ending_of, error_at_exit

            command.append(json.dumps(vars(ending_of(error_at_exit()))))
        subprocess.run(
            command, env=environment, cwd=order["folder"], stdin=subprocess.DEVNULL, stdout=2
        )


def _run_the_sitecustomize_that_this_one_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    if _VARIABLE in os.environ:
        order = json.loads(os.environ[_VARIABLE])
        sys.meta_path.insert(0, _ImportWatcher(order["frameworks"]))
        atexit.register(_print_verdict, order)  # registered first, so it runs after the hook's
    _run_the_sitecustomize_that_this_one_hides()


if __name__ == "sitecustomize":
    _start()
