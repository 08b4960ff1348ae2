"""Wrapping a framework's functions for a while. Patches can be undone in any order."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
#: Makes a wrapper from the original. The wrapper must only pass calls on unless the patch `is_on`.
Wrap = Callable[[Function, "Patch"], Function]

_ABSENT = object()
#: Re-entrant, since a signal's handler may close a hook in the middle of a change.
_changing = threading.RLock()
_ending_at_fork: "weakref.WeakSet[Patches]" = weakref.WeakSet()


class Patch:
    """One function of a module, a class or an object. It can be applied and undone many times.

    One that is undone beneath a later wrapper, of any library, stays there and does nothing.
    """

    def __init__(self, owner: Any, name: str, wrap: Wrap) -> None:
        self.is_on = self._is_in_place = self._is_over = False
        self._owner, self._name, self._wrap = owner, name, wrap
        self._wrapper: Any = None

    def apply(self) -> None:
        with _changing:
            if not self._is_in_place:
                original = getattr(self._owner, self._name)
                # The same wrapper if it can be: a compiler would take a new one for new code.
                if self._wrapper is None or self._wrapper.__wrapped__ != original:
                    self._wrapper = functools.wraps(original)(self._wrap(original, self))
                    self._wrapper.smhook_patch = self
                self._displaced = vars(self._owner).get(self._name, _ABSENT)
                self._put(self._wrapper)
            self.is_on = self._is_in_place = True

    def undo(self, for_good: bool = False) -> None:
        """`for_good` lets go of the wrapper, which would keep the patch in a reference cycle."""
        with _changing:
            self.is_on, self._is_over = False, for_good
            while True:
                outermost = vars(self._owner).get(self._name)
                # Another library's wrapper may have copied the attribute from ours.
                patch: Patch | None = getattr(outermost, "smhook_patch", None)
                if patch is None or patch.is_on or patch._wrapper is not outermost:
                    return
                patch._is_in_place = False
                self._put(patch._displaced)
                if patch._is_over:
                    patch._wrapper = None

    def _put(self, value: Any) -> None:
        """On an object this goes past `__setattr__`, where Keras would track the value."""
        owner, name = self._owner, self._name
        if isinstance(owner, type):
            delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
        elif value is _ABSENT:
            del vars(owner)[name]
        else:
            vars(owner)[name] = value


class Patches:
    """Patches that end together: at `undo`, or at the end of a `with` block.

    `prepare` gets each wrapper that `wrap` makes, to hide it from the framework's compiler.
    """

    def __init__(
        self, prepare: Callable[[Function], object] | None = None, *, end_at_fork: bool = False
    ) -> None:
        self._prepare = prepare
        self._patches: list[Patch] = []
        if end_at_fork:
            _ending_at_fork.add(self)

    def wrap(self, owner: Any, name: str, around: Function) -> None:
        """Send calls of `owner.name` to `around(original, *arguments)`."""

        def wrap(original: Function, patch: Patch) -> Function:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return (
                    around(original, *args, **kwargs) if patch.is_on else original(*args, **kwargs)
                )

            if self._prepare is not None:
                self._prepare(wrapper)
            return wrapper

        self.replace(owner, name, wrap)

    def replace(self, owner: Any, name: str, wrap: Wrap) -> None:
        """As `wrap`, with a wrapper of the adapter's own, where one more call would matter."""
        patch = Patch(owner, name, wrap)
        patch.apply()
        self._patches.append(patch)

    def undo(self) -> None:
        while self._patches:
            self._patches.pop().undo(for_good=True)

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def _undo_inherited() -> None:
    global _changing
    _changing = threading.RLock()  # a thread that the child lacks may have held it
    for patches in list(_ending_at_fork):
        patches.undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_undo_inherited)
