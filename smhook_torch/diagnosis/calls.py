"""Seeing every module's calls for a while, even those of modules that nobody registered.

A global forward hook would do, but it makes each compiled model warn the user.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling

#: Takes the module, its arguments and its result.
Watcher = Callable[[nn.Module, tuple[Any, ...], Any], object]

_plain_call: Any = nn.Module._call_impl
_watchers: tuple[Watcher, ...] = ()
_lock = threading.RLock()


def _watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    result = _plain_call(module, *args, **kwargs)
    if not is_dynamo_compiling():
        for watcher in _watchers:
            watcher(module, (*args, *kwargs.values()), result)
    return result


skip_code(_watched_call.__code__)


def watch_calls(watcher: Watcher, on: bool) -> None:
    global _watchers
    with _lock:
        _watchers = (*(x for x in _watchers if x is not watcher), *[watcher] * on)
        if nn.Module._call_impl in (_plain_call, _watched_call):  # not another library's patch
            call: Any = _watched_call if _watchers else _plain_call
            nn.Module._call_impl = call  # type: ignore[method-assign]
