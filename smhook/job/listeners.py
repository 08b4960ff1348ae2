"""What listens to every hook's steps."""

from collections.abc import Mapping
from typing import Any

from smhook.capture.listener import Listener
from smhook.capture.mismatches import Mismatches
from smhook.capture.recorder import Recorder
from smhook.job.config_watch import ConfigWatch
from smhook.job.cost import CostMeter
from smhook.profiler.listener import Profiler
from smhook.rules.live import LiveRules


def build_listeners(recorder: Recorder, arguments: Mapping[str, Any]) -> list[Listener]:
    """`arguments` are those that the hook was given, which an edited file does not override."""
    return [
        Mismatches(recorder),
        CostMeter(recorder),
        ConfigWatch(recorder, arguments),
        Profiler(recorder),
        LiveRules(recorder),
    ]
