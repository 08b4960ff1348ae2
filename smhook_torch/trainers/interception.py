"""Wrapping a library's functions once the script has imported it. None is imported here."""

import sys

from smhook.adapter import Function, Patches, Recorder

#: By module, and a function's name or "Class.method": what takes the original, then its arguments.
Wanted = dict[tuple[str, str], Function]


class Interceptions(Patches):
    def __init__(self, recorder: Recorder, wanted: Wanted) -> None:
        super().__init__()
        self._recorder = recorder
        self._waiting = wanted
        self._imported = 0

    def look(self) -> None:
        if self._imported == len(sys.modules):
            return
        self._imported = len(sys.modules)
        for module, path in [x for x in self._waiting if x[0] in sys.modules]:
            around = self._waiting.pop((module, path))
            class_name, _, name = path.rpartition(".")
            found = sys.modules[module]
            owner = getattr(found, class_name, None) if class_name else found
            if hasattr(owner, name):
                self.wrap(owner, name, around)
            else:
                message = f"This version of {module} has no {path}, so it is not followed."
                self._recorder.notice(f"private:{path}", message)
