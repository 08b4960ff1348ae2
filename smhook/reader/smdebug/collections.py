"""smdebug's collections files."""

import json
import re
from collections.abc import Mapping
from typing import Any

from smhook.config import checks, keys

#: Each framework's hook made a collection, or a pattern, that the others did not.
_MXNET_LOSSES = ".*loss._(?!input).*output"


class StoredCollections:
    """The collections of all workers together."""

    def __init__(self) -> None:
        self.worker_count = 1
        #: In the form of a "collections" note.
        self.described: dict[str, dict[str, Any]] = {}
        self._names: dict[str, set[str]] = {}

    def add(self, data: bytes) -> None:
        """Take in one worker's file. Raises one of MALFORMED, having taken nothing."""
        document = json.loads(data)
        stored = document["collections"]
        described = {name: _describe(each) for name, each in stored.items()}
        names = {x: checks.strings("tensor_names", stored[x]["tensor_names"]) for x in stored}
        self.worker_count = max(self.worker_count, int(document["_meta"]["num_workers"]))
        self.described = described | self.described
        for name, members in names.items():
            self._names.setdefault(name, set()).update(members)

    def holding(self, tensor: str) -> tuple[str, ...]:
        # The lists were written once, early, so the patterns count too.
        return tuple(
            name
            for name, each in self.described.items()
            if tensor in self._names[name]
            or any(re.search(x, tensor) for x in each["include_regex"])
        )

    @property
    def framework(self) -> str:
        if "trees" in self.described and "feature_importance" in self.described:
            return "xgboost"
        if "optimizer_variables" in self.described:
            return "keras"
        if "losses" not in self.described:
            return ""
        return "mxnet" if _MXNET_LOSSES in self.described["losses"]["include_regex"] else "torch"


def _describe(stored: Mapping[str, Any]) -> dict[str, Any]:
    reductions = keys.reduction_config(stored["reduction_config"] or {})
    return {
        "selected": bool(stored["tensor_names"]),
        "include_regex": checks.patterns("include_regex", stored["include_regex"]),
        "save_histogram": stored["save_histogram"],
        "reduction_config": reductions and vars(reductions),
        "save_config": stored["save_config"] or {},
    }
