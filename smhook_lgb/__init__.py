"""smhook for LightGBM: pass a `Hook` in `callbacks`. See docs/lightgbm.md."""

from smhook import (
    Collection,
    CollectionKeys,
    ReductionConfig,
    SaveConfig,
    SaveConfigMode,
    create_trial,
    modes,
)
from smhook.adapter import require

require("lightgbm", "LightGBM")

from smhook_lgb.hook import Hook, get_hook

__all__ = [
    "Collection",
    "CollectionKeys",
    "Hook",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "create_trial",
    "get_hook",
    "modes",
]
