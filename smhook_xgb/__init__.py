"""smhook for XGBoost: pass a `Hook` in `callbacks`. See docs/xgboost.md."""

from typing import TYPE_CHECKING

from smhook.adapter import require, smdebug_names
from smhook.adapter.smdebug_names import *

require("xgboost", "XGBoost")

from smhook_xgb.hook import Hook as Hook
from smhook_xgb.hook import get_hook as get_hook

if not TYPE_CHECKING:
    __all__ = ["Hook", "get_hook", *smdebug_names.__all__]
