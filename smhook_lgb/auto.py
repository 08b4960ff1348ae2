"""Attaching the hook to an unchanged script, for `smhook run`."""

import inspect
from collections.abc import Callable
from typing import Any

import lightgbm
from lightgbm import engine, sklearn

from smhook.adapter import Adapter, Function, HookFactory, Patches
from smhook_lgb.hook import Hook


def _attach(make_hook: HookFactory) -> Callable[[], None]:
    def with_hook(original: Function, /, *positional: Any, **keywords: Any) -> Any:
        call = inspect.signature(original).bind(*positional, **keywords)
        callbacks = call.arguments.get("callbacks") or []
        call.arguments["callbacks"] = Hook.added_to(callbacks, make_hook)
        return original(*call.args, **call.kwargs)

    patches = Patches()
    for name, modules in {"train": (lightgbm, engine, sklearn), "cv": (lightgbm, engine)}.items():
        for module in modules:
            patches.wrap(module, name, with_hook)
            getattr(module, name).__module__ = module.__name__  # where pickle looks it up
    return patches.undo


adapter = Adapter(Hook, _attach)
