"""The kit that adapters are built from: see docs/adding-a-framework.md.

An adapter states facts about its framework. What is done about them is decided here, once.
"""

from smhook._messages import install_hint
from smhook._redaction import error_text
from smhook.adapter.discovery import Loaders, live_instances, running_in
from smhook.adapter.entry import Adapter, HookFactory, current_hook, hook_getter, require
from smhook.adapter.first_nan import Blame, FirstNaN
from smhook.adapter.naming import Place
from smhook.adapter.patching import Function, Patch, Patches
from smhook.adapter.private import PrivateNames
from smhook.adapter.signals import Signals
from smhook.capture.backend import NUMPY, Allocate, Backend, NumpyBackend
from smhook.capture.catalog import HEALTH, NETWORK_COLLECTIONS, Entry
from smhook.capture.events import Listeners
from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep
from smhook.capture.plan import Plan, Scope
from smhook.capture.recorder import Recorder
from smhook.cluster.worker import Worker
from smhook.config.checks import choice
from smhook.format.dtypes import NUMPY as DTYPES
from smhook.hook import BaseHook
from smhook.job.choices import Choices
from smhook.job.history import Resume
from smhook.job.lifecycle import open_hooks
from smhook.job.stacks import users_line
from smhook.job.stopping import Channel, Stopping
from smhook.job.training import ESTABLISHED, Trainee
from smhook.job.vitals import Vitals, Whereabouts
from smhook.model.mode import Mode, as_mode
from smhook.profiler.listener import Profiler
from smhook.profiler.phases import COMPUTING, Phase
from smhook.reader.stalls import Frame
from smhook.values import names, statistics
from smhook.values.info import NUMBER_KINDS, Kind, Shard, Spec, TensorInfo
from smhook.values.statistics import Array, Floats
from smhook.values.step import Note, Step

__all__ = [
    "COMPUTING",
    "DTYPES",
    "ESTABLISHED",
    "HEALTH",
    "NETWORK_COLLECTIONS",
    "NUMBER_KINDS",
    "NUMPY",
    "Adapter",
    "Allocate",
    "Array",
    "Backend",
    "BaseHook",
    "Blame",
    "Channel",
    "Choices",
    "Entry",
    "FirstNaN",
    "Floats",
    "Frame",
    "Function",
    "HookFactory",
    "Kind",
    "Listener",
    "Listeners",
    "Loaders",
    "Mode",
    "Note",
    "NumpyBackend",
    "OpenStep",
    "Patch",
    "Patches",
    "Phase",
    "Place",
    "Plan",
    "PrivateNames",
    "Profiler",
    "Recorder",
    "Resume",
    "Scope",
    "Shard",
    "Signals",
    "Spec",
    "Step",
    "Stopping",
    "TensorInfo",
    "Trainee",
    "Vitals",
    "Whereabouts",
    "Worker",
    "as_mode",
    "choice",
    "current_hook",
    "error_text",
    "hook_getter",
    "install_hint",
    "live_instances",
    "names",
    "open_hooks",
    "require",
    "running_in",
    "statistics",
    "users_line",
]
