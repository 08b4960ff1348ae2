"""smhook for XGBoost: pass a `Hook` in `callbacks`. See docs/xgboost.md."""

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

require("xgboost", "XGBoost")

from smhook_xgb.hook import Hook, get_hook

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
