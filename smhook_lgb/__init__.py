"""smhook for LightGBM: pass a `Hook` in `callbacks`. See docs/lightgbm.md."""

from typing import TYPE_CHECKING

from smhook.adapter import require, smdebug_names
from smhook.adapter.smdebug_names import *

require("lightgbm", "LightGBM")

from smhook_lgb.hook import Hook as Hook
from smhook_lgb.hook import get_hook as get_hook

if not TYPE_CHECKING:
    __all__ = ["Hook", "get_hook", *smdebug_names.__all__]
