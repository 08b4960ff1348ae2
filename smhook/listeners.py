"""What listens to every hook's steps."""

import importlib
from collections.abc import Mapping
from typing import Any

from smhook.capture.listener import Listener
from smhook.capture.mismatches import Mismatches
from smhook.capture.recorder import Recorder
from smhook.cost import CostMeter


def build_listeners(recorder: Recorder, arguments: Mapping[str, Any]) -> list[Listener]:
    """`arguments` are those that the hook was given, which an edited file does not override."""
    listeners: list[Listener] = [Mismatches(recorder), CostMeter(recorder)]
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
