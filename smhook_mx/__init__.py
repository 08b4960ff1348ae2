"""smhook for MXNet's Gluon: make a `Hook` and call `register_block`. See docs/mxnet.md."""

from typing import TYPE_CHECKING

from smhook.adapter import require, smdebug_names
from smhook.adapter.smdebug_names import *

require("mxnet", "MXNet")

from smhook_mx.hook import Hook as Hook
from smhook_mx.hook import get_hook as get_hook

if not TYPE_CHECKING:
    __all__ = ["Hook", "get_hook", *smdebug_names.__all__]
