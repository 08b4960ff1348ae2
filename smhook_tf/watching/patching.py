"""Wrapping a method of a class or of one object, for a while, unseen by AutoGraph."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import tensorflow as tf

F = TypeVar("F", bound=Callable[..., Any])
Undo = Callable[[], None]
_ABSENT = object()


def as_written(function: F) -> F:
    """Keep AutoGraph from rewriting a function of the hook's that a user's graph calls."""
    return cast(F, tf.autograph.experimental.do_not_convert(function))


def wrap_method(owner: Any, name: str, around: Callable[..., Any]) -> Undo:
    """Send calls of `owner.name` to `around(original, ...)` until the result is called.

    If another wrapper has been put on top by then, this one stays and passes calls through.
    """
    original, own = getattr(owner, name), vars(owner).get(name, _ABSENT)
    is_wrapped = True

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if is_wrapped else original(*args, **kwargs)

    # AutoGraph would otherwise rewrite the hook's code along with its caller's.
    wrapper.autograph_info__ = None  # type: ignore[attr-defined]

    def undo() -> None:
        nonlocal is_wrapped
        is_wrapped = False
        if vars(owner).get(name) is wrapper:
            _put(owner, name, own)

    _put(owner, name, wrapper)
    return undo


def _put(owner: Any, name: str, value: Any) -> None:
    """On an object this goes past `__setattr__`, where Keras would track the value."""
    if isinstance(owner, type):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    elif value is _ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value
