"""Finding the models and losses of an unchanged script, for `smhook run`."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from smhook.adapter import (
    ESTABLISHED,
    Adapter,
    Function,
    HookFactory,
    Patch,
    Patches,
    live_instances,
    open_hooks,
)
from smhook_torch import _private
from smhook_torch.hook import Hook
from smhook_torch.models.compiler import untraced
from smhook_torch.models.model import Model
from smhook_torch.models.taps import Tap, is_not_a_real_pass
from smhook_torch.probes.draws import watch_workers
from smhook_torch.profiling.loaders import watch_early
from smhook_torch.steps import patches
from smhook_torch.steps.optimizers import held_by, parameters_of
from smhook_torch.tensors.graph import leaves_behind

#: For a loop with no optimizer, the calls after which every model has had its turn.
_MOST_CALLS = 2000
#: The backward passes, after each new optimizer, that are searched for a model never called.
_MOST_PASSES = 8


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
        self._patch = Patch(nn.Module, "__call__", self._wrap_call)
        self._start_watching()
        self._stop_watching_loaders = watch_early()
        self._early = Patches(end_at_fork=True)
        watch_workers(self._early)  # the first epoch's start before there is a hook
        patches.attach(self)

    def _start_watching(self) -> None:
        self._remove_taps()
        self._seen.clear()
        self._is_watching = self.wants_backward = True
        self._updates = self._calls = self._passes = 0
        self._patch.apply()

    def undo(self) -> None:
        self._unused.clear()
        self._stop_watching()
        patches.detach(self)
        self._stop_watching_loaders()
        self._early.undo()

    def optimizer_made(self, optimizer: Optimizer) -> None:
        if not held_by(optimizer) <= _registered():
            self._own.has_new_optimizer |= bool(self._own.hook and self._own.hook._training.steps)
            self._unused.add(optimizer)
            self._start_watching()

    def backward_begins(self, tensors: Any) -> None:
        """A loop that calls `forward` itself may have shown no module so far."""
        self._passes += 1
        self.wants_backward = self._passes < _MOST_PASSES
        is_first, awaited = self._own.hook is None, self._awaited()
        if (is_first or awaited) and isinstance(tensors, Tensor) and not is_not_a_real_pass():
            reached = {id(x) for x in leaves_behind([tensors]) if isinstance(x, nn.Parameter)}
            self._register_owners_of(reached if is_first else reached & awaited)

    def optimizer_steps(self, optimizer: Optimizer) -> None:
        """A closure has not run yet, and a step that is compiled whole shows no calls at all."""
        if optimizer not in self._seen:
            self._seen.add(optimizer)
            if (held := held_by(optimizer)).isdisjoint(_registered()):
                self._register_owners_of(held)
            self._unused.discard(optimizer)
        self._updates += self._own.hook is not None
        if self._updates == ESTABLISHED:
            self._stop_watching()

    def _wrap_call(self, original: Function, patch: Patch) -> Function:
        look_at, look_at_result = untraced(self._look_at), untraced(self._look_at_result)

        def watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not patch.is_on:
                return original(module, *args, **kwargs)
            patch.undo()  # only outermost calls are of interest
            try:
                look_at(module)
                look_at_result(module, result := original(module, *args, **kwargs))
                return result
            finally:
                if self._is_watching:
                    patch.apply()

        return watched_call

    def _stop_watching(self) -> None:
        self._is_watching = self.wants_backward = False
        self._patch.undo()
        self._remove_taps()
        if awaited := self._awaited():
            for owner in _owners_of(awaited):
                root = Model(owner, "").root
                self._taps += [Tap(each, root, self._on_awaited) for each in owner.modules()]

    def _awaited(self) -> set[int]:
        """The parameters that have an optimizer, and no hook yet."""
        return set().union(*map(held_by, self._unused)) - _registered() if self._unused else set()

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
        hook, has_grad = self._own.hook, torch.is_grad_enabled()
        if not (has_grad or (hook and self._unused)) or is_not_a_real_pass():
            return
        self._calls += has_grad and hook is not None
        if self._calls == _MOST_CALLS:
            self._stop_watching()
        if not isinstance(module, Hashable) or module in self._seen:
            return
        if isinstance(module, _private.Loss):
            if has_grad:
                self._register_loss(module)
        elif has_grad and (trainable := {id(x) for x in module.parameters() if x.requires_grad}):
            self._seen.add(module)
            self._register_owners_of(trainable)
        elif self._unused and self._joins():
            # Half of a GAN, at rest during the other's turn.
            self._register_owners_of(set(map(id, module.parameters())) & self._awaited())

    def _look_at_result(self, module: nn.Module, result: Any) -> None:
        """A module that makes one number to train on, and learns nothing, is a loss."""
        is_number = isinstance(result, Tensor) and not result.dim() and result.requires_grad
        is_new = is_number and isinstance(module, Hashable) and module not in self._seen
        if is_new and not is_not_a_real_pass() and next(module.parameters(), None) is None:
            self._register_loss(module)

    def _register_loss(self, module: nn.Module) -> None:
        if (hook := self._own.hook) is not None:
            self._seen.add(module)
            if not any(type(each.module) is type(module) for each in hook._job.models):
                hook.register_loss(module)

    def _joins(self) -> bool:
        """Whether a model that is found now is surely part of the training under way."""
        steps = self._own.hook._training.steps if self._own.hook else 0
        return steps < ESTABLISHED and not self._own.has_new_optimizer

    def _register_owners_of(self, parameters: set[int]) -> None:
        """And of all that share an optimizer with them, such as layers that are kept in a list."""
        if parameters <= _registered():
            return
        sharing = (x for x in self._unused if not parameters.isdisjoint(held_by(x)))
        shared = [id(x) for optimizer in sharing for x in parameters_of(optimizer)]
        places = {identity: place for place, identity in enumerate(shared)}
        wanted = parameters | places.keys()

        def rank(owner: nn.Module) -> tuple[bool, int, int]:
            own = set(map(id, owner.parameters()))
            first = min(places.get(each, len(places)) for each in own)
            return own.isdisjoint(parameters), -sum(1 for _ in owner.modules()), first

        for owner in sorted(_owners_of(wanted), key=rank):
            if not (set(map(id, owner.parameters())) & wanted) <= _registered():
                self._register(owner)

    def _register(self, model: nn.Module) -> None:
        self._seen.update(each for each in model.modules() if isinstance(each, Hashable))
        if any(kind.__module__.startswith("keras.") for kind in type(model).__mro__):
            return  # Keras on its torch backend, which has an adapter of its own
        own = self._own
        hook = own.hook = own.hook or self._make_hook(Hook)
        if hook is not None:
            joins, own.has_new_optimizer = self._joins(), False
            hook.recorder.guard("attaching", hook._register)(model, joins=joins)


def _registered() -> set[int]:
    models = (model for hook in open_hooks(Hook) for model in hook._job.models)
    return {id(each) for model in models for each in model.module.parameters()}


def _owners_of(parameters: set[int]) -> list[nn.Module]:
    """The loop may call only a part of its model, so these are the largest modules around it."""
    modules = [each for each in live_instances(nn.Module) if hasattr(each, "training")]
    children = {id(child) for each in modules for child in _private.children(each).values()}
    roots = [each for each in modules if id(each) not in children]
    return [x for x in roots if not parameters.isdisjoint(map(id, x.parameters()))]


adapter = Adapter(Hook, lambda make_hook: _Finder(make_hook).undo)
