"""Finding the networks of an unchanged script, for `smhook run`."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from mxnet import autograd, gluon

from smhook.adapter import Adapter, HookFactory, Patches
from smhook_mx.arrays import leaves
from smhook_mx.hook import Hook


class _Finder(threading.local):
    """Registers each block with parameters just before its first recorded, outermost call."""

    is_inside = False

    def __init__(self, make_hook: HookFactory, seen: weakref.WeakSet[gluon.Block]) -> None:
        self._make_hook = make_hook
        self._seen = seen

    def call(self, call: Callable[..., Any], block: gluon.Block, *arguments: Any) -> Any:
        if self.is_inside:
            return call(block, *arguments)
        if autograd.is_recording() and block not in self._seen and leaves(arguments):
            block.apply(self._seen.add)
            if block.collect_params().keys() and (hook := self._make_hook(Hook)) is not None:
                hook.recorder.guard("attaching", hook.register_block)(block)
                return gluon.Block.__call__(block, *arguments)  # now by way of the hook
        self.is_inside = True
        try:
            return call(block, *arguments)
        finally:
            self.is_inside = False


def _attach(make_hook: HookFactory) -> Callable[[], None]:
    patches, finder = Patches(), _Finder(make_hook, weakref.WeakSet())
    patches.wrap(gluon.Block, "__call__", finder.call)
    return patches.undo


adapter = Adapter(Hook, _attach)
