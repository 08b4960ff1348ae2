"""Finding the models and losses of an unchanged script, for `smhook run`."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.loss import _Loss
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from smhook.adapter import Adapter, HookFactory
from smhook_torch.discovery import live_instances
from smhook_torch.hook import Hook
from smhook_torch.patches import untraced
from smhook_torch.profiling import watch_early
from smhook_torch.taps import is_not_a_real_pass

#: Every model of a loop has had its turn by then, and calls are no longer watched.
_MOST_UPDATES, _MOST_CALLS = 20, 2000


class _Finder:
    """Registers each model just before its first forward pass with gradients."""

    def __init__(self, make_hook: HookFactory) -> None:
        self._make_hook = make_hook
        self._hook: Hook | None = None
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._parameters: set[int] = set()
        self._updates = self._calls = 0
        self._is_watching = True
        self._plain_call = plain_call = nn.Module.__call__
        look_at = untraced(self._look_at)

        def watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return plain_call(module, *args, **kwargs)
            self._watch_calls(False)  # only outermost calls are of interest
            try:
                look_at(module)
                return plain_call(module, *args, **kwargs)
            finally:
                self._watch_calls(self._is_watching)

        self._watched_call = watched_call
        self._watch_calls(True)
        self._stop_watching_loaders = watch_early()
        self._update_hook = register_optimizer_step_pre_hook(untraced(self._before_update))

    def undo(self) -> None:
        self._stop_watching()
        self._update_hook.remove()
        self._stop_watching_loaders()

    def _watch_calls(self, on: bool) -> None:
        if nn.Module.__call__ in (self._plain_call, self._watched_call):  # not torch.fx's own patch
            call = self._watched_call if on else self._plain_call
            nn.Module.__call__ = call  # type: ignore[method-assign]

    def _stop_watching(self) -> None:
        self._is_watching = False
        self._watch_calls(False)

    def _look_at(self, module: nn.Module) -> None:
        if not torch.is_grad_enabled() or is_not_a_real_pass():
            return
        self._calls += self._hook is not None
        if self._calls >= _MOST_CALLS:
            self._stop_watching()
        if not isinstance(module, Hashable) or module in self._seen:
            return
        if isinstance(module, _Loss):
            if self._hook is not None:
                self._seen.add(module)
                if not any(type(each.module) is type(module) for each in self._hook._job.models):
                    self._hook.register_loss(module)
        elif trainable := {id(each) for each in module.parameters() if each.requires_grad}:
            self._register_owner_of(trainable)

    def _before_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        """A step that is compiled whole shows no calls, only its optimizer."""
        if optimizer not in self._seen:
            self._seen.add(optimizer)
            held = {id(each) for group in optimizer.param_groups for each in group["params"]}
            if held.isdisjoint(self._parameters):
                self._register_late(held)
        self._updates += self._hook is not None
        if self._updates == _MOST_UPDATES:
            self._stop_watching()

    def _register_late(self, held: set[int]) -> None:
        if self._hook is None or self._is_watching:
            self._register_owner_of(held)
        elif not any(
            id(x) in held for each in self._hook._job.models for x in each.module.parameters()
        ):
            self._hook.recorder.notice(
                "later model",
                "A model that began to train later than the first is not recorded. "
                "To record it, make a Hook for it in the script.",
            )

    def _register_owner_of(self, parameters: set[int]) -> None:
        """The loop may call only a part of its model, so take the largest module around it."""
        if parameters <= self._parameters:
            return
        modules = [each for each in live_instances(nn.Module) if hasattr(each, "_modules")]
        children = {id(child) for each in modules for child in each._modules.values()}
        roots = [each for each in modules if id(each) not in children]
        owners = [x for x in roots if not parameters.isdisjoint(map(id, x.parameters()))]
        for owner in sorted(owners, key=lambda each: -sum(1 for _ in each.modules())):
            owned = set(map(id, owner.parameters()))
            if not (owned & parameters) <= self._parameters:
                self._parameters |= owned
                self._register(owner)

    def _register(self, model: nn.Module) -> None:
        self._seen.update(each for each in model.modules() if isinstance(each, Hashable))
        if any(kind.__module__.startswith("keras.") for kind in type(model).__mro__):
            return  # Keras on its torch backend, which has an adapter of its own
        self._hook = self._hook or self._make_hook(Hook)
        if self._hook is not None:
            self._hook.recorder.guard("attaching", self._hook.register_module)(model)


adapter = Adapter(Hook, lambda make_hook: _Finder(make_hook).undo)
