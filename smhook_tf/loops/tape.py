"""A `tf.GradientTape` that reports to the hook."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol

from smhook_tf import _private
from smhook_tf.watching.autograph import as_written


class TapeFollower(Protocol):
    def forward(self) -> contextlib.AbstractContextManager[None]: ...

    def gradient(self, gradient: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`gradient` is the class's method, and the tape is the first of `args`."""


def follow(tape: Any, follower: TapeFollower) -> None:
    """Change the tape's class: `with` ignores methods on an object, and they would form a cycle
    that keeps a persistent tape's tensors alive."""
    if not hasattr(tape, "_smhook_follower"):
        tape.__class__ = _followed(type(tape))  # type: ignore[arg-type]
        tape._smhook_follower, tape._smhook_forward = follower, contextlib.ExitStack()
        if _private.is_recording(tape):
            tape._smhook_forward.enter_context(follower.forward())


@functools.cache
def _followed(base: Any) -> type:
    class GradientTape(base):
        @as_written
        def __enter__(self) -> Any:
            self._smhook_forward.enter_context(self._smhook_follower.forward())
            return super().__enter__()

        @as_written
        def __exit__(self, *error: Any) -> Any:
            with self._smhook_forward:
                return super().__exit__(*error)

        @as_written
        def gradient(self, *args: Any, **kwargs: Any) -> Any:
            return self._smhook_follower.gradient(base.gradient, self, *args, **kwargs)

    return GradientTape
