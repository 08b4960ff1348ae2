"""Attaching the hook to an unchanged script, for `smhook run`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from xgboost.callback import CallbackContainer, TrainingCallback

from smhook.adapter import Adapter, HookFactory
from smhook_xgb.hook import Hook


def _attach(make_hook: HookFactory) -> Callable[[], None]:
    """`train`, `cv` and the estimators each make a container, however they were imported."""
    plain_init = CallbackContainer.__init__

    @functools.wraps(plain_init)
    def init(
        self: CallbackContainer, callbacks: Sequence[TrainingCallback], *more: Any, **options: Any
    ) -> None:
        has_own = any(isinstance(callback, Hook) for callback in callbacks)
        hook = None if has_own else make_hook(Hook)
        if hook is not None:
            callbacks = [*callbacks, hook]
        plain_init(self, callbacks, *more, **options)

    setattr(CallbackContainer, "__init__", init)  # noqa: B010
    return lambda: setattr(CallbackContainer, "__init__", plain_init)


adapter = Adapter(Hook, _attach)
