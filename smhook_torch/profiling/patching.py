"""Patches of PyTorch's methods that can be undone in any order."""

import functools
import os
from collections.abc import Callable
from typing import Any

from torch._dynamo.eval_frame import skip_code

Method = Callable[..., Any]

#: Patches that are off but lie beneath a later one, and what each replaced.
_retired: dict[Method, Method] = {}
#: A forked process inherits the patches, and this tells them that they are not for it.
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


def patch(owner: type, name: str, around: Method) -> Callable[[], None]:
    """Have `around(original, *arguments)` run in a method's place, until the result is called."""
    original, forks = getattr(owner, name), _forks
    is_on = True

    def patched(*args: Any, **kwargs: Any) -> Any:
        if is_on and _forks == forks:
            return around(original, *args, *kwargs.values())
        return original(*args, **kwargs)

    def undo() -> None:
        nonlocal is_on
        is_on = False
        _retired[patched] = original
        while (current := getattr(owner, name)) in _retired:
            setattr(owner, name, _retired.pop(current))

    skip_code(patched.__code__)
    setattr(owner, name, functools.wraps(original)(patched))
    return undo
