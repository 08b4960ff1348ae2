"""Finding the models and losses of an unchanged script, for `smhook run`."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.loss import _Loss
from torch.optim import Optimizer

from smhook.adapter import Adapter, HookFactory
from smhook.job import lifecycle
from smhook.job.training import ESTABLISHED
from smhook_torch import patches
from smhook_torch.discovery import live_instances
from smhook_torch.hook import Hook
from smhook_torch.models import Model
from smhook_torch.profiling import watch_early
from smhook_torch.taps import Tap, is_not_a_real_pass
from smhook_torch.trainee import held_by

#: For a loop with no optimizer, the calls after which every model has had its turn.
_MOST_CALLS = 2000


class _OfAThread(threading.local):
    hook: Hook | None = None
    #: Whether an optimizer for a new model was made after the hook's training had begun.
    has_new_optimizer = False


class _Finder(patches.Watcher):
    """Registers each model just before its first forward pass with gradients.

    Watching every call is dear, so it lasts for some updates after each new optimizer. A model
    whose optimizer is still unused by then is tapped instead.
    """

    def __init__(self, make_hook: HookFactory) -> None:
        self._make_hook = make_hook
        self._own = _OfAThread()
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unused: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._taps: list[Tap] = []
        self._updates = self._calls = 0
        self._is_watching = True
        self._plain_call = plain_call = nn.Module.__call__
        look_at = patches.untraced(self._look_at)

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
        patches.attach(self)

    def undo(self) -> None:
        self._unused.clear()
        self._stop_watching()
        patches.detach(self)
        self._stop_watching_loaders()

    def optimizer_made(self, optimizer: Optimizer) -> None:
        if not held_by(optimizer) <= _registered():
            self._own.has_new_optimizer |= bool(self._own.hook and self._own.hook._training.steps)
            self._unused.add(optimizer)
            self._start_watching()

    def optimizer_steps(self, optimizer: Optimizer) -> None:
        """A closure has not run yet, and a step that is compiled whole shows no calls at all."""
        if optimizer not in self._seen:
            self._seen.add(optimizer)
            self._unused.discard(optimizer)
            if (held := held_by(optimizer)).isdisjoint(_registered()):
                self._register_owners_of(held)
        self._updates += self._own.hook is not None
        if self._updates == ESTABLISHED:
            self._stop_watching()

    def _watch_calls(self, on: bool) -> None:
        if nn.Module.__call__ in (self._plain_call, self._watched_call):  # not torch.fx's own patch
            call = self._watched_call if on else self._plain_call
            nn.Module.__call__ = call  # type: ignore[method-assign]

    def _start_watching(self) -> None:
        self._remove_taps()
        self._seen.clear()
        self._is_watching, self._updates, self._calls = True, 0, 0
        self._watch_calls(True)

    def _stop_watching(self) -> None:
        self._is_watching = False
        self._watch_calls(False)
        self._remove_taps()
        if awaited := set().union(*map(held_by, self._unused)) - _registered():
            for owner in _owners_of(awaited):
                root = Model(owner, "").root
                self._taps += [Tap(each, root, self._on_awaited) for each in owner.modules()]

    def _remove_taps(self) -> None:
        while self._taps:
            self._taps.pop().remove()

    def _on_awaited(self, tap: Tap, compiling: Any, args: Any, kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or is_not_a_real_pass():
            return tap.run(compiling, args, kwargs)
        self._start_watching()
        self._look_at(tap.module)
        return tap.run_anew(compiling, args, kwargs)

    def _look_at(self, module: nn.Module) -> None:
        if not torch.is_grad_enabled() or is_not_a_real_pass():
            return
        hook = self._own.hook
        self._calls += hook is not None
        if self._calls == _MOST_CALLS:
            self._stop_watching()
        if not isinstance(module, Hashable) or module in self._seen:
            return
        if isinstance(module, _Loss):
            if hook is not None:
                self._seen.add(module)
                if not any(type(each.module) is type(module) for each in hook._job.models):
                    hook.register_loss(module)
        elif trainable := {id(each) for each in module.parameters() if each.requires_grad}:
            self._seen.add(module)
            self._register_owners_of(trainable)

    def _register_owners_of(self, parameters: set[int]) -> None:
        if not parameters <= _registered():
            for owner in _owners_of(parameters):
                if not (set(map(id, owner.parameters())) & parameters) <= _registered():
                    self._register(owner)

    def _register(self, model: nn.Module) -> None:
        self._seen.update(each for each in model.modules() if isinstance(each, Hashable))
        if any(kind.__module__.startswith("keras.") for kind in type(model).__mro__):
            return  # Keras on its torch backend, which has an adapter of its own
        own = self._own
        hook = own.hook = own.hook or self._make_hook(Hook)
        if hook is not None:
            joins = hook._training.steps < ESTABLISHED and not own.has_new_optimizer
            own.has_new_optimizer = False
            register = hook.recorder.guard("attaching", hook._register)
            register("register_module", model, None, is_loss=False, joins=joins)


def _registered() -> set[int]:
    hooks = (each for each in lifecycle.open_hooks() if isinstance(each, Hook))
    models = (model for hook in hooks for model in hook._job.models)
    return {id(each) for model in models for each in model.module.parameters()}


def _owners_of(parameters: set[int]) -> list[nn.Module]:
    """The loop may call only a part of its model, so these are the largest modules around it."""
    modules = [each for each in live_instances(nn.Module) if hasattr(each, "_modules")]
    children = {id(child) for each in modules for child in each._modules.values()}
    roots = [each for each in modules if id(each) not in children]
    owners = [x for x in roots if not parameters.isdisjoint(map(id, x.parameters()))]
    return sorted(owners, key=lambda each: -sum(1 for _ in each.modules()))


adapter = Adapter(Hook, lambda make_hook: _Finder(make_hook).undo)
