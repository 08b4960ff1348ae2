"""Reaching a framework's private names, any of which its next release may have dropped."""

import operator
import pkgutil
import weakref
from collections.abc import Mapping
from typing import Any

from smhook.capture.reporter import Reporter
from smhook.exceptions import MissingFeature

#: "package.module:name" gives that object, and "._name" a function that reads the attribute of
#: its argument, or with "()" calls it. In a pair, the second stands in for what is missing.
Spelling = str | tuple[str, Any]


class PrivateNames:
    """Serves as the `__getattr__` of an adapter's `_private.py`. A name is found on first use.

    If one is missing, each hook says once that its feature is off. Without a stand-in its use
    raises MissingFeature, which ends only the guarded callback that needed it.
    """

    def __init__(
        self, module: dict[str, Any], framework: str, features: Mapping[str, Mapping[str, Spelling]]
    ) -> None:
        self.spellings = {name: x for names in features.values() for name, x in names.items()}
        self._features = {name: feature for feature, names in features.items() for name in names}
        self._module, self._framework = module, framework
        self._missing: dict[str, str] = {}
        self._reporters: weakref.WeakSet[Reporter] = weakref.WeakSet()

    def report_to(self, recorder: Reporter) -> None:
        if recorder.active:
            self._reporters.add(recorder)
            self._tell()

    def find(self, name: str) -> Any:
        if name not in self.spellings:
            raise AttributeError(name)
        spelling = self.spellings[name]
        path, *stand_in = [spelling] if isinstance(spelling, str) else spelling

        def read(owner: Any) -> Any:
            try:
                return attribute(owner)
            except AttributeError:
                return self._do_without(name, f"{type(owner).__name__}{path}", stand_in)

        if path.startswith("."):
            reader = operator.methodcaller if path.endswith("()") else operator.attrgetter
            attribute, found = reader(path.strip(".()")), read
        else:
            try:
                found = pkgutil.resolve_name(path)
            except (ImportError, AttributeError):
                found = self._do_without(name, path.replace(":", "."), stand_in)
        self._module[name] = found
        return found

    def _do_without(self, name: str, path: str, stand_in: list[Any]) -> Any:
        feature = self._features[name]
        if feature not in self._missing:
            self._missing[feature] = (
                f"{feature} is off: this version of {self._framework} has no {path}. "
                "Training goes on."
            )
            self._tell()
        if not stand_in:
            raise MissingFeature(self._missing[feature])
        return stand_in[0]

    def _tell(self) -> None:
        for reporter in list(self._reporters):
            for feature, message in self._missing.items():
                reporter.notice(f"private:{feature}", message)
