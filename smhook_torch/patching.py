"""Patches of methods that can be undone in any order."""

import functools
import os
from collections.abc import Callable
from typing import Any

from torch._dynamo.eval_frame import skip_code

Method = Callable[..., Any]
Wrap = Callable[[Method, "Patch"], Method]

_applied: set["Patch"] = set()
#: Patches that are off but lie beneath a later one, and what each replaced.
_retired: dict[Method, Method] = {}


class Patch:
    """Puts `wrap(original, patch)` in a method's place. That must do nothing unless `is_on`."""

    def __init__(self, owner: Any, name: str, wrap: Wrap) -> None:
        self.is_on = True
        self._owner, self._name, self._original = owner, name, getattr(owner, name)
        self._wrapper = functools.wraps(self._original)(wrap(self._original, self))
        setattr(owner, name, self._wrapper)
        _applied.add(self)

    def undo(self) -> None:
        self.is_on = False
        _applied.discard(self)
        _retired[self._wrapper] = self._original
        while (current := getattr(self._owner, self._name)) in _retired:
            setattr(self._owner, self._name, _retired.pop(current))


def calling(around: Method) -> Wrap:
    """A `wrap` that runs `around(original, *arguments)`, where one more call does not matter."""

    def wrap(original: Method, patch: Patch) -> Method:
        def patched(*args: Any, **kwargs: Any) -> Any:
            if patch.is_on:
                return around(original, *args, *kwargs.values())
            return original(*args, **kwargs)

        skip_code(patched.__code__)
        return patched

    return wrap


def _turn_off_inherited() -> None:
    for patch in _applied:
        patch.is_on = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turn_off_inherited)
