"""Attaching the hook to an unchanged script, for `smhook run`."""

from collections.abc import Callable
from typing import Any

from xgboost.callback import CallbackContainer

from smhook.adapter import Adapter, Function, HookFactory, Patches
from smhook_xgb.hook import Hook


def _attach(make_hook: HookFactory) -> Callable[[], None]:
    """`train`, `cv` and the estimators each make a container, however they were imported."""

    def init(original: Function, self: Any, callbacks: Any, *more: Any, **options: Any) -> None:
        original(self, Hook.added_to(callbacks, make_hook), *more, **options)

    patches = Patches()
    patches.wrap(CallbackContainer, "__init__", init)
    return patches.undo


adapter = Adapter(Hook, _attach)
