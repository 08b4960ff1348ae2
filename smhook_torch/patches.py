"""What every hook in the process shares: two wrappers and the global optimizer hooks.

They are in place from the first registered model until the last hook closes.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch._C import _current_graph_task_id
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.jit._recursive import ignored_attributes
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from smhook_torch.taps import SLOT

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


_followers: list[tuple[FollowsBackward, FollowsUpdates]] = []
_undo: list[Callable[[], None]] = []
#: A pass can reach the wrapper twice: through __torch_function__, or under another's wrapper.
_in_backward = False


def follow(backward: FollowsBackward, updates: FollowsUpdates) -> None:
    if not _followers:
        _replace(torch.autograd, "backward", _wrap_backward)
        _replace(GradScaler, "scale", _wrap_scale)
        # TorchScript would fail on the annotation of the attribute that holds a tap.
        ignored_attributes.append(SLOT)
        _undo.append(functools.partial(ignored_attributes.remove, SLOT))
        _undo.append(register_optimizer_step_pre_hook(untraced(_before_step)).remove)
        _undo.append(register_optimizer_step_post_hook(untraced(_after_step)).remove)
    if (backward, updates) not in _followers:
        _followers.append((backward, updates))


def unfollow(backward: FollowsBackward) -> None:
    _followers[:] = [pair for pair in _followers if pair[0] is not backward]
    while _undo and not _followers:
        _undo.pop()()


def _replace(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(wrap(original))
    setattr(owner, name, wrapper)

    def restore() -> None:
        # If someone has wrapped the wrapper since, theirs stays, and ours does nothing.
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)

    _undo.append(restore)


def untraced(callback: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without its cost outside compiled code."""
    disabled = torch.compiler.disable(callback)

    def call(*args: Any) -> Any:
        if is_dynamo_compiling():
            return disabled(*args)
        compiling = set_eval_frame(None)
        try:
            return callback(*args)
        finally:
            set_eval_frame(compiling)

    skip_code(call.__code__)
    return call


def _wrap_backward(original: Callable[..., None]) -> Callable[..., None]:
    def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
        global _in_backward
        if is_dynamo_compiling() or _in_backward or _current_graph_task_id() != -1:
            return original(tensors, grad_tensors, *args, **kwargs)
        compiling = set_eval_frame(None)
        try:
            afterwards = [x.before(tensors, grad_tensors) for x, _ in _followers]
            _in_backward = True
            set_eval_frame(compiling)
            try:
                original(tensors, grad_tensors, *args, **kwargs)
            finally:
                set_eval_frame(None)
                _in_backward = False
            for after in afterwards:
                if after is not None:
                    after()
        finally:
            set_eval_frame(compiling)

    skip_code(backward.__code__)
    return backward


def _wrap_scale(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if self.is_enabled():
            for follower, _ in _followers:
                follower.scaled = (self, outputs, scaled)  # plain enough for Dynamo to trace
        return scaled

    return scale


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    changed = None
    for _, follower in _followers:
        changed = follower.before(optimizer, *(changed or (args, kwargs))) or changed
    return changed


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for _, follower in _followers:
        follower.after(optimizer)
