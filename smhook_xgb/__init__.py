"""smhook for XGBoost: pass a `Hook` in `callbacks`. See docs/xgboost.md."""

from importlib.util import find_spec

from smhook import (
    Collection,
    CollectionKeys,
    ReductionConfig,
    SaveConfig,
    SaveConfigMode,
    create_trial,
    modes,
)
from smhook.adapter import install_hint

if find_spec("xgboost") is None:
    raise ModuleNotFoundError(install_hint("XGBoost", "xgboost"), name="xgboost")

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
