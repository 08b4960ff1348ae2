"""smhook for PyTorch."""

from smhook.adapter import install_hint

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(install_hint("PyTorch", "torch"), name="torch") from None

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
from smhook_torch.diagnosis import Reproduction, reproduce
from smhook_torch.hook import Hook, get_hook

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
