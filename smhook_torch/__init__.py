"""smhook for PyTorch."""

from typing import TYPE_CHECKING

from smhook import StopTraining as StopTraining
from smhook.adapter import require, smdebug_names
from smhook.adapter.smdebug_names import *

require("torch", "PyTorch")

from smhook_torch.hook import Hook as Hook
from smhook_torch.hook import get_hook as get_hook
from smhook_torch.replay.archive import Reproduction as Reproduction
from smhook_torch.replay.archive import reproduce as reproduce

if not TYPE_CHECKING:
    __all__ = [
        "Hook",
        "Reproduction",
        "StopTraining",
        "get_hook",
        "reproduce",
        *smdebug_names.__all__,
    ]
