"""What a package needs to add a framework: see docs/adding-a-framework.md."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from smhook._messages import install_hint
from smhook.capture.backend import NUMPY, Allocate, Backend, NumpyBackend
from smhook.capture.catalog import NETWORK_COLLECTIONS, Entry
from smhook.capture.open_step import OpenStep
from smhook.capture.plan import Plan, Scope
from smhook.capture.recorder import Recorder
from smhook.cluster.worker import Worker
from smhook.hook import BaseHook
from smhook.job.training import Trainee
from smhook.values.info import Kind, Shard, Spec

__all__ = [
    "NETWORK_COLLECTIONS",
    "NUMPY",
    "Adapter",
    "Allocate",
    "Backend",
    "BaseHook",
    "Entry",
    "Kind",
    "NumpyBackend",
    "OpenStep",
    "Plan",
    "Recorder",
    "Scope",
    "Shard",
    "Spec",
    "Trainee",
    "Worker",
    "install_hint",
]

#: Makes the run's hook from a class and extra arguments, or gives None if the script has its own.
HookFactory = Callable[..., Any]


@dataclass(frozen=True)
class Adapter:
    """What an entry point in the `smhook.adapters` group names.

    The entry point's name is the framework's top-level module. `smhook run` loads it only after
    the script has imported that module.
    """

    hook_class: type[BaseHook]
    #: Arranges for a hook to be attached when training starts, and returns how to undo that.
    auto_attach: Callable[[HookFactory], Callable[[], None]]
