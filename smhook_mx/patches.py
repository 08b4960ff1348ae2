"""Wrapping the few functions of MXNet for which it has no callback, and undoing that."""

import functools
import weakref
from collections.abc import Callable
from typing import Any


class Patches:
    """Several may wrap the same function, and be undone in any order."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any]] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Route calls of `owner.name` through `around(original, *arguments)`."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if wrapper in _retired:
                return original(*arguments, **keywords)
            return around(original, *arguments, **keywords)

        setattr(owner, name, wrapper)
        self._made.append((owner, name, wrapper))

    def undo(self) -> None:
        """A wrapper that is under another's stays, inert, until that one is undone too."""
        while self._made:
            owner, name, wrapper = self._made.pop()
            _retired.add(wrapper)
            while (outermost := getattr(owner, name)) in _retired:
                setattr(owner, name, outermost.__wrapped__)


_retired: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()
