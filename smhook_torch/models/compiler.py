"""Keeping the hook's own code away from torch.compile."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from smhook.adapter import Function
from smhook_torch import _private


def uncompiled(function: Function) -> Function:
    """Dynamo will not compile this function's own frame, though it may trace a call of it."""
    _private.skip_code(function.__code__)
    return function


def untraced(callback: Function) -> Function:
    """`torch.compiler.disable`, without its cost outside compiled code."""
    disabled, set_eval_frame = torch.compiler.disable(callback), _private.set_eval_frame

    def call(*args: Any) -> Any:
        if is_dynamo_compiling():
            return disabled(*args)
        compiling = set_eval_frame(None)
        try:
            return callback(*args)
        finally:
            set_eval_frame(compiling)

    return uncompiled(call)
