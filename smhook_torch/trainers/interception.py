"""Wrapping a library's functions once the script has imported it. None is imported here."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

from smhook.adapter import Function, Patches, Recorder


class Interception(NamedTuple):
    module: str
    #: A function's name, or "Class.method".
    path: str
    #: Takes the original, then its arguments.
    around: Function


class Interceptions(Patches):
    def __init__(self, recorder: Recorder, wanted: Iterable[Interception]) -> None:
        super().__init__()
        self._recorder = recorder
        self._waiting = list(wanted)

    def look(self) -> None:
        for each in [x for x in self._waiting if x.module in sys.modules]:
            self._waiting.remove(each)
            class_name, _, name = each.path.rpartition(".")
            module = sys.modules[each.module]
            owner = getattr(module, class_name, None) if class_name else module
            if hasattr(owner, name):
                self.wrap(owner, name, each.around)
            else:
                message = (
                    f"This version of {each.module} has no {each.path}, so it is not followed."
                )
                self._recorder.notice(f"private:{each.path}", message)
