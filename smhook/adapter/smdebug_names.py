"""What each framework's package has too, so that a smdebug script needs only a new import.

A package hides its own `__all__` from mypy, which would see only the names that are written in it.
"""

from smhook.config.collection import Collection, CollectionKeys
from smhook.config.reductions import ReductionConfig
from smhook.config.schedule import SaveConfig, SaveConfigMode
from smhook.model.mode import Mode as modes
from smhook.reader.trial import create_trial

__all__ = [
    "Collection",
    "CollectionKeys",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "create_trial",
    "modes",
]
