"""What every hook in the process shares: a few wrappers and the global optimizer hooks.

They are in place from the first registered model until the last hook closes.
"""

import functools
import threading
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple, Protocol

import torch
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from smhook.adapter import Patch, Patches
from smhook_torch import _private
from smhook_torch.losses import functions
from smhook_torch.models.compiler import uncompiled, untraced
from smhook_torch.models.taps import SLOT
from smhook_torch.steps.job import Job

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
#: A scaler, a loss, and what the scaler made of it.
Scaled = tuple[GradScaler, Any, Any]


class FollowsBackward(Protocol):
    scaled: Scaled | None

    def before(self, tensors: Any, gradients: Any) -> Callable[[], object] | None:
        """Returns what to call after the pass, if anything."""


class FollowsUpdates(Protocol):
    after: Callable[[Optimizer], None]

    def before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        """Returns new arguments for `step`, if any."""


class Follower(NamedTuple):
    backward: FollowsBackward
    updates: FollowsUpdates
    losses: functions.Ear
    #: Knows the thread that last ran the hook's models.
    job: Job


class Watcher:
    """Hears of every optimizer in the process, ahead of the followers."""

    wants_backward = False

    def backward_begins(self, tensors: Any) -> None: ...

    def optimizer_made(self, optimizer: Optimizer) -> None: ...

    def optimizer_steps(self, optimizer: Optimizer) -> None: ...


#: Replaced and never changed, since a callback or another thread may add to them.
_followers: list[Follower] = []
_watchers: list[Watcher] = []
_undo: list[Callable[[], None]] = []
_changing = threading.RLock()
#: The threads in a pass, which can reach the wrapper twice: through __torch_function__, or under
#: another's wrapper.
_in_backward: set[int] = set()


def attach(watcher: Watcher, follower: Follower | None = None) -> None:
    global _followers, _watchers
    with _changing:
        if not _watchers:
            patches, unscripted = Patches(), _private.unscripted_attributes
            _undo.append(patches.undo)
            patches.replace(torch.autograd, "backward", _wrap_backward)
            patches.replace(GradScaler, "scale", _wrap_scale)
            patches.replace(Optimizer, "__init__", _wrap_init)
            _undo.extend(functions.wrap_all(untraced(_loss_computed)))
            # TorchScript would fail on the annotation of the attribute that holds a tap.
            unscripted.append(SLOT)
            _undo.append(functools.partial(unscripted.remove, SLOT))
            _undo.append(register_optimizer_step_pre_hook(untraced(_before_step)).remove)
            _undo.append(register_optimizer_step_post_hook(untraced(_after_step)).remove)
        if watcher not in _watchers:
            _watchers = [*_watchers, watcher]
            _followers = [*_followers, follower] if follower else _followers


def detach(watcher: Watcher, job: Job | None = None) -> None:
    global _followers, _watchers
    with _changing:
        _watchers = [each for each in _watchers if each is not watcher]
        _followers = [each for each in _followers if each.job is not job]
        while _undo and not _watchers:
            _undo.pop()()


def _here() -> list[Follower]:
    """Where several threads train, each hook hears only its own."""
    if len(_followers) < 2:
        return _followers
    thread = get_ident()
    return [each for each in _followers if each.job.thread == thread] or _followers


def _wrap_backward(original: Callable[..., None], patch: Patch) -> Callable[..., None]:
    set_eval_frame, backward_pass = _private.set_eval_frame, _private.backward_pass

    def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
        if is_dynamo_compiling() or get_ident() in _in_backward or backward_pass() != -1:
            return original(tensors, grad_tensors, *args, **kwargs)
        compiling = set_eval_frame(None)
        try:
            for watcher in _watchers:
                if watcher.wants_backward:
                    watcher.backward_begins(tensors)
            afterwards = [x.backward.before(tensors, grad_tensors) for x in _here()]
            _in_backward.add(get_ident())
            set_eval_frame(compiling)
            try:
                original(tensors, grad_tensors, *args, **kwargs)
            finally:
                set_eval_frame(None)
                _in_backward.discard(get_ident())
            for after in afterwards:
                if after is not None:
                    after()
        finally:
            set_eval_frame(compiling)

    return uncompiled(backward)


def _wrap_scale(original: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if self.is_enabled():
            # Plain enough for Dynamo to trace.
            for follower in _followers if is_dynamo_compiling() else _here():
                follower.backward.scaled = (self, outputs, scaled)
        return scaled

    return scale


def _wrap_init(original: Callable[..., None], patch: Patch) -> Callable[..., None]:
    def init(self: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not is_dynamo_compiling():
            for watcher in _watchers:
                watcher.optimizer_made(self)

    return init


def _loss_computed(function: functions.LossFunction, args: Any, kwargs: Any, result: Any) -> None:
    for follower in _here():
        follower.losses(function, args, kwargs, result)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for watcher in _watchers:
        watcher.optimizer_steps(optimizer)
    changed = None
    for follower in _here():
        changed = follower.updates.before(optimizer, *(changed or (args, kwargs))) or changed
    return changed


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for follower in _here():
        follower.updates.after(optimizer)
