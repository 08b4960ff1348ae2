"""smhook for PyTorch."""

from smhook import (
    Collection,
    CollectionKeys,
    ReductionConfig,
    SaveConfig,
    SaveConfigMode,
    StopTraining,
    create_trial,
    modes,
)
from smhook.adapter import require

require("torch", "PyTorch")

from smhook_torch.hook import Hook, get_hook
from smhook_torch.replay.archive import Reproduction, reproduce

__all__ = [
    "Collection",
    "CollectionKeys",
    "Hook",
    "ReductionConfig",
    "Reproduction",
    "SaveConfig",
    "SaveConfigMode",
    "StopTraining",
    "create_trial",
    "get_hook",
    "modes",
    "reproduce",
]
