"""The tensors that an adapter has declared, and the collections that they belong to."""

import re
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from smhook.config.collection import Collection
from smhook.values.info import Kind, TensorInfo

HEALTH = "health"

#: These exist for smhook's own use, so neither `save_all` nor a pattern selects them.
_DERIVED_KINDS = frozenset({Kind.UPDATE, Kind.SIGNAL, Kind.PROBE, Kind.TIMING})

#: The built-in collections of a neural network framework, by the kinds that they hold.
NETWORK_COLLECTIONS: Mapping[str, frozenset[Kind]] = {
    "weights": frozenset({Kind.WEIGHT}),
    "biases": frozenset({Kind.BIAS}),
    "gradients": frozenset({Kind.GRADIENT}),
    "updates": frozenset({Kind.UPDATE}),
    "buffers": frozenset({Kind.BUFFER}),
    "optimizer_variables": frozenset({Kind.OPTIMIZER}),
    "inputs": frozenset({Kind.BATCH, Kind.INPUT}),
    "outputs": frozenset({Kind.OUTPUT, Kind.PREDICTION}),
    "layers": frozenset({Kind.INPUT, Kind.OUTPUT}),
    "predictions": frozenset({Kind.PREDICTION}),
    "labels": frozenset({Kind.LABEL}),
    "losses": frozenset({Kind.LOSS}),
    "metrics": frozenset({Kind.METRIC}),
    HEALTH: frozenset(
        {Kind.WEIGHT, Kind.BIAS, Kind.GRADIENT, Kind.UPDATE, Kind.BATCH, Kind.OUTPUT}
        | {Kind.PREDICTION, Kind.LOSS, Kind.METRIC, Kind.SIGNAL, Kind.PROBE}
    ),
}


class Entry:
    """An adapter's handle on one declared tensor."""

    __slots__ = ("info", "module", "name", "named_collections")

    def __init__(self, info: TensorInfo, module: object | None) -> None:
        self.name = info.name
        self.info = info
        self.named_collections = frozenset(info.collections)
        self.module = None if module is None else weakref.ref(module)


class Catalog:
    def __init__(self, built_in: Mapping[str, frozenset[Kind]]) -> None:
        self.kinds_of: Mapping[str, frozenset[Kind]] = {
            "all": frozenset(Kind) - _DERIVED_KINDS,
            "default": frozenset(),
            "scalars": frozenset({Kind.SCALAR}),
            "sm_metrics": frozenset(),
            HEALTH: frozenset(),
            **built_in,
        }
        self.collections = {name: Collection(name) for name in self.kinds_of}
        self.entries: dict[str, Entry] = {}
        self.infos: dict[str, TensorInfo] = {}
        self.has_shards = False
        #: The time last given for a scalar. Kept here, as a graph yields its value after the call.
        self.timestamps: dict[str, float] = {}

    def collection(self, name: str) -> Collection:
        if name not in self.collections:
            self.collections[name] = Collection(name)
        return self.collections[name]

    def declare(
        self,
        name: str,
        kind: Kind,
        *,
        module: object | None = None,
        collections: Iterable[str] = (),
        **details: Any,
    ) -> Entry:
        """The entry for `name`, made on the first call. `details` are TensorInfo's fields.

        `module` is the layer object, for `Collection.add_module_tensors`. `collections` are
        those that the tensor is in beyond what its kind and name imply.
        """
        entry = self.entries.get(name)
        if entry is None:
            entry = Entry(TensorInfo(name, kind, collections=tuple(collections), **details), module)
            self.entries[name] = entry
            self.amend(entry)
        return entry

    def amend(self, entry: Entry, **details: Any) -> None:
        """Set fields that became known later, such as `order` after the first forward pass."""
        members = tuple(name for name in self.collections if self._holds(name, entry))
        info = replace(entry.info, collections=members, **details)
        if info != self.infos.get(entry.name):
            entry.info = self.infos[entry.name] = info
            self.has_shards |= info.shard is not None

    def possible_kinds(self, name: str) -> frozenset[Kind]:
        """The kinds of tensor that a collection could hold."""
        kinds = self.kinds_of.get(name, frozenset())
        return kinds | self.kinds_of["all"] if self.collections[name].has_members else kinds

    def matchable_names(self) -> set[str]:
        """The declared tensors that a name or a pattern can select."""
        return {name for name, info in self.infos.items() if info.kind not in _DERIVED_KINDS}

    def _holds(self, name: str, entry: Entry) -> bool:
        collection, kind = self.collections[name], entry.info.kind
        if kind in self.kinds_of.get(name, ()) or name in entry.named_collections:
            return True
        if kind in _DERIVED_KINDS or not collection.has_members:
            return False
        return (
            entry.name in collection.tensor_names
            or any(re.search(pattern, entry.name) for pattern in collection.include_regex)
            or (entry.module is not None and collection.has_layer(entry.module(), kind))
        )
