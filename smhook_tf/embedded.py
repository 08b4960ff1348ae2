"""A wrapped tape or optimizer inside a `tf.function` that was not given to `wrap_step`."""

from typing import Any


class Embedded:
    def __init__(self, shared: Any, loop: Any) -> None:
        self._shared = shared

    def watch(self) -> Any:
        return None

    def wrap_tape(self, tape: Any) -> None:
        self._shared.recorder.notice("graph", "Wrap the tf.function with hook.wrap_step.")

    def apply(self, apply: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self.wrap_tape(None)
        return apply(optimizer, *args, **kwargs)
