"""Attaching the hook to an unchanged Optax script, for `smhook run`."""

import functools
from collections.abc import Callable
from typing import Any

import optax

from smhook.adapter import Adapter, Function, HookFactory, Patches
from smhook_jax.hook import Hook
from smhook_jax.optimizers import Claim, follow, outermost

#: An optimizer ends in one of these. A clip or a moving average that is used alone does not.
_APPLYING_A_RATE = ("scale", "scale_by_schedule")


def _attach(make_hook: HookFactory) -> Callable[[], None]:
    def hook_for_training() -> Any:
        hook = make_hook(Hook)
        if hook is not None:
            hook._attach()
        return hook

    def stake(claim: Claim) -> None:
        if claim.optimizers is None and (hook := hook_for_training()) is not None:
            claim.optimizers = hook._optimizers

    def make(new: Function, kind: type, init: Function, update: Function) -> Any:
        """Every transformation is followed, since any may turn out to be the outermost."""

        @functools.wraps(init)
        def noting_shapes(params: Any) -> Any:
            with outermost() as (_, is_outermost):
                if is_outermost and (hook := hook_for_training()) is not None:
                    hook._optimizers.initialised(update, params)
                return init(params)

        maker = getattr(update, "__qualname__", "").partition(".")[0]
        is_contributed = getattr(update, "__module__", "").startswith("optax.contrib")
        trains = maker in _APPLYING_A_RATE or is_contributed
        return new(kind, noting_shapes, follow(update, stake if trains else lambda claim: None))

    patches = Patches()
    patches.wrap(optax.GradientTransformation, "__new__", make)
    return patches.undo


adapter = Adapter(Hook, _attach)
