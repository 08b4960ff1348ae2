"""Telling the user of a selection that no tensor answered."""

import re

from smhook._messages import nearest
from smhook.capture.catalog import HEALTH
from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.config.collection import Collection

#: A long job should not learn of a mistyped pattern only at its end.
_EARLY_STEPS = 100


class Mismatches(Listener):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._steps = 0
        self._were_due: set[str] = set()

    def step_began(self, step: OpenStep) -> None:
        self._steps += 1
        if self._steps <= _EARLY_STEPS:
            self._were_due |= step.plan.collections
        else:
            self._recorder.listeners.mute(self)
            for name in self._were_due:
                collection = self._recorder.catalog.collections[name]
                self._report_unmatched(collection, f" in the first {_EARLY_STEPS} steps")

    def attempt_ending(self) -> None:
        recorder = self._recorder
        if not self._steps:
            return
        selected = recorder.selection.names()
        filled = {name for info in recorder.catalog.infos.values() for name in info.collections}
        for name, collection in recorder.catalog.collections.items():
            if name == HEALTH and name not in selected:
                if name in recorder.settings.include_collections:
                    message = "Collection 'health' is in include_collections, but health=False."
                    recorder.notice(f"unselected:{name}", message)
            elif name not in selected:
                if collection.has_members or collection.save_config or collection.reduction_config:
                    message = f"Collection {name!r} is set up but not in include_collections."
                    recorder.notice(f"unselected:{name}", message)
            elif collection.include_regex or collection.tensor_names:
                self._report_unmatched(collection, "")
            elif name not in filled and name in recorder.settings.include_collections:
                recorder.notice(f"empty:{name}", f"Collection {name!r} got no tensor.")

    def _report_unmatched(self, collection: Collection, when: str) -> None:
        names = self._recorder.catalog.matchable_names()
        for pattern in collection.include_regex:
            if not any(re.search(pattern, name) for name in names):
                message = f"The pattern {pattern!r} matched no tensor{when}."
                hint = self._hint(pattern, pattern, names)
                self._recorder.notice(f"pattern:{pattern}", f"{message} {hint}")
        for name in sorted(collection.tensor_names - names):
            hint = self._hint(name, f"^{re.escape(name)}$", names)
            self._recorder.notice(f"name:{name}", f"No tensor was named {name!r}{when}. {hint}")

    def _hint(self, given: str, pattern: str, matchable: set[str]) -> str:
        for name, info in self._recorder.catalog.infos.items():
            if info.collections and re.search(pattern, name):
                return f"{name} is saved only through the collection {info.collections[-1]!r}."
        return nearest(given, matchable)
