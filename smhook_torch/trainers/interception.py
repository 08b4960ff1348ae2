"""Wrapping a library's functions once the script has imported it. None is imported here."""

import functools
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from smhook_torch.patching import Method, Patch


class Interception(NamedTuple):
    module: str
    #: A function's name, or "Class.method".
    path: str
    #: Takes the original, then its arguments.
    around: Method


class Interceptions:
    def __init__(self, wanted: Iterable[Interception]) -> None:
        self._waiting = list(wanted)
        self._patches: list[Patch] = []

    def look(self) -> None:
        for each in [x for x in self._waiting if x.module in sys.modules]:
            class_name, _, name = each.path.rpartition(".")
            module = sys.modules[each.module]
            owner = getattr(module, class_name, None) if class_name else module
            if hasattr(owner, name):
                self._waiting.remove(each)
                self._patches.append(Patch(owner, name, functools.partial(_wrap, each.around)))

    def undo(self) -> None:
        while self._patches:
            self._patches.pop().undo()


def _wrap(around: Method, original: Method, patch: Patch) -> Method:
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if patch.is_on else original(*args, **kwargs)

    return intercepted
