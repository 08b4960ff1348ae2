"""What listens to every hook's steps."""

import importlib
from collections.abc import Mapping
from typing import Any

from smhook.capture.listener import Listener
from smhook.capture.recorder import Recorder
from smhook.cost import CostMeter


class _Mismatches(Listener):
    """Reports what was selected and never found."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def attempt_ending(self) -> None:
        if self._recorder.has_steps:
            for message in self._recorder.selection.mismatches():
                self._recorder.notice(f"mismatch:{message}", message)


def build_listeners(recorder: Recorder, arguments: Mapping[str, Any]) -> list[Listener]:
    """`arguments` are those that the hook was given, which an edited file does not override."""
    listeners: list[Listener] = [_Mismatches(recorder), CostMeter(recorder)]
    for module, name, extra in (
        ("smhook.config_watch", "ConfigWatch", (arguments,)),
        ("smhook.profiler.listener", "Profiler", ()),
        ("smhook.rules.live", "LiveRules", ()),
    ):
        try:
            listeners.append(getattr(importlib.import_module(module), name)(recorder, *extra))
        except ModuleNotFoundError as error:
            if not module.startswith(error.name or "?"):
                raise
    return listeners
