"""A debugger for training jobs. Each framework's hook is in its own package, as smhook_torch."""

from smhook._version import __version__
from smhook.config.collection import Collection, CollectionKeys
from smhook.config.reductions import ReductionConfig
from smhook.config.schedule import SaveConfig, SaveConfigMode
from smhook.difference import diff
from smhook.exceptions import StopTraining
from smhook.hook import BaseHook
from smhook.model.mode import Mode as modes
from smhook.reader.step_axis import StepState
from smhook.reader.tensor import Tensor
from smhook.reader.trial import Trial, create_trial
from smhook.rules import Finding, Probe, Rule, check

__all__ = [
    "BaseHook",
    "Collection",
    "CollectionKeys",
    "Finding",
    "Probe",
    "ReductionConfig",
    "Rule",
    "SaveConfig",
    "SaveConfigMode",
    "StepState",
    "StopTraining",
    "Tensor",
    "Trial",
    "__version__",
    "check",
    "create_trial",
    "diff",
    "modes",
]
