"""What every hook in the process shares: a few wrappers and the global optimizer hooks.

They are in place from the first registered model until the last hook closes.
"""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import clip_grad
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
from smhook_torch.steps.backward import Backward
from smhook_torch.steps.job import Job
from smhook_torch.steps.optimizers import held_by
from smhook_torch.steps.updates import Updates


class Watcher:
    """Hears of every optimizer in the process, before any hook follows its step."""

    wants_backward = False

    def backward_begins(self, tensors: Any) -> None: ...

    def optimizer_made(self, optimizer: Optimizer) -> None: ...

    def optimizer_steps(self, optimizer: Optimizer) -> None: ...


@dataclass(eq=False)
class Follower(Watcher):
    """The parts of one hook that are told of PyTorch's calls."""

    #: Knows the thread that last ran the hook's models.
    job: Job
    backward: Backward
    updates: Updates
    losses: functions.Ear
    #: Called when an optimizer is made for the job's models.
    on_new_optimizer: Callable[[], object]

    def optimizer_made(self, optimizer: Optimizer) -> None:
        held = held_by(optimizer)
        if any(id(x.tensor) in held for model in self.job.models for x in model.parameters):
            self.job.known_optimizers.optimizer_made(optimizer)
            self.on_new_optimizer()


#: Replaced and never changed, since a callback or another thread may add to them.
_followers: list[Follower] = []
_watchers: list[Watcher] = []
#: The watchers that are no followers.
_onlookers: list[Watcher] = []
_undo = contextlib.ExitStack()
_changing = threading.RLock()
#: The threads in a pass, which can reach the wrapper twice: through __torch_function__, or under
#: another's wrapper.
_in_backward: set[int] = set()


def attach(watcher: Watcher) -> None:
    with _changing:
        if not _watchers:
            patches, unscripted = _undo.enter_context(Patches()), _private.unscripted_attributes
            patches.replace(torch.autograd, "backward", _wrap_backward)
            patches.replace(GradScaler, "scale", _wrap_scale)
            patches.replace(GradScaler, "update", _preceded_by(lambda x: x.before_rescale))
            measure_first = _preceded_by(lambda x: x.before_change)
            patches.replace(GradScaler, "unscale_", measure_first)
            if _private.total_norm is not None:
                patches.replace(clip_grad, _private.TOTAL_NORM, measure_first)
            patches.replace(Optimizer, "__init__", _wrap_init)
            ear = untraced(_loss_computed)
            for function in functions.loss_functions():
                function.wrap(ear)
                _undo.callback(function.unwrap)
            # TorchScript would fail on the annotation of the attribute that holds a tap.
            unscripted.append(SLOT)
            _undo.callback(unscripted.remove, SLOT)
            _undo.enter_context(register_optimizer_step_pre_hook(untraced(_before_step)))
            _undo.enter_context(register_optimizer_step_post_hook(untraced(_after_step)))
        if watcher not in _watchers:
            _set_watchers([*_watchers, watcher])


def detach(watcher: Watcher) -> None:
    with _changing:
        _set_watchers([each for each in _watchers if each is not watcher])
        if not _watchers:
            _undo.close()


def _set_watchers(watchers: list[Watcher]) -> None:
    global _followers, _onlookers, _watchers
    _watchers, _followers = watchers, [each for each in watchers if isinstance(each, Follower)]
    _onlookers = [each for each in watchers if not isinstance(each, Follower)]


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
            for watcher in _onlookers:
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


def _preceded_by(callback_of: Callable[[Backward], Callable[[], object]]) -> Callable[..., Any]:
    def wrap(original: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling():
                for follower in _here():
                    callback_of(follower.backward)()
            return original(*args, **kwargs)

        return call

    return wrap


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
    for watcher in _onlookers:
        watcher.optimizer_steps(optimizer)
    changed = None
    for follower in _here():
        changed = follower.updates.before(optimizer, *(changed or (args, kwargs))) or changed
    return changed


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for follower in _here():
        follower.updates.after(optimizer)
