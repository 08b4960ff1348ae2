"""Keeping AutoGraph from rewriting the hook's code along with its caller's."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from smhook.adapter import Patches
from smhook_tf.framework import tf

F = TypeVar("F", bound=Callable[..., Any])


def as_written(function: F) -> F:
    return cast(F, tf.autograph.experimental.do_not_convert(function))


def new_patches() -> Patches:
    return Patches(lambda wrapper: setattr(wrapper, "autograph_info__", None))
