"""Unique, stable names for the layers and variables of models, and their catalog entries."""

import itertools
import weakref
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from smhook.adapter import Entry, Kind, Recorder
from smhook_tf.watching.seen import Role, SeenTensor


@dataclass
class Place:
    """A layer's name in tensor names, and what the catalog says of where it is."""

    name: str
    layer: str
    layer_type: str
    model: str | None
    order: int
    is_model: bool = False
    has_run: bool = False
    entries: list[Entry] = field(default_factory=list)

    @property
    def details(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("layer", "layer_type", "model", "order")}


class Names:
    """Holds no layer or variable alive."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._places: weakref.WeakKeyDictionary[Any, Place] = weakref.WeakKeyDictionary()
        # By id, because variables compare element-wise.
        self._variables: dict[int, tuple[weakref.ref[Any], Entry, Place | None]] = {}
        self._layer_names: set[str] = set()
        self._orders = itertools.count()

    def survey(self, root: Any, is_model: bool = True) -> None:
        """Name what is new in a model. Layers that share a name are told apart by their paths."""
        is_model = is_model and isinstance(root, keras.Model)
        layers = list(_walk(root, (), set()))
        uses = Counter(layer.name for layer, _ in layers)
        if root not in self._places:
            name = self._claim(root.name)
            own, model = ("", name) if is_model else (name, None)
            self._places[root] = Place(name, own, type(root).__name__, model, 0, is_model)
        top = self._places[root]
        for order, (layer, path) in enumerate(layers):
            if layer not in self._places:
                is_clear = uses[layer.name] == 1 and layer.name not in self._layer_names
                steps = path if len(path) > 1 or uses[layer.name] > 1 else (top.name, *path)
                name = self._claim(layer.name if is_clear else "/".join(steps))
                dotted = ".".join(filter(None, (top.layer, *path)))
                self._places[layer] = Place(name, dotted, type(layer).__name__, top.model, order)
        # Children first: a parent that keeps a reference to a variable is not its layer.
        for layer, _ in sorted(layers, key=lambda item: -len(item[1])):
            for variable in own_variables(layer):
                is_buffer = any(variable is each for each in layer._non_trainable_variables)
                self.variable(variable, self._places[layer], is_buffer)

    def place(self, layer: Any, root: Any = None, is_model: bool = True) -> Place:
        for candidate in (root, layer):
            if layer not in self._places and candidate is not None:
                self.survey(candidate, is_model and candidate is root)
        return self._places[layer]

    def has(self, layer: Any) -> bool:
        return layer in self._places

    def knows(self, variable: Any) -> bool:
        known = self._variables.get(id(variable))
        return known is not None and known[0]() is variable

    def variable(self, variable: Any, place: Place | None = None, is_buffer: bool = False) -> Entry:
        if self.knows(variable):
            return self._variables[id(variable)][1]
        name = unique(path_of(variable), self._recorder.catalog.entries)
        is_bias = "bias" in name.rpartition("/")[2]
        kind = Kind.BUFFER if is_buffer else Kind.BIAS if is_bias else Kind.WEIGHT
        entry = self._declare(name, kind, place)
        # A tape may be given either the Keras variable or TensorFlow's inside it.
        for each in (variable, getattr(variable, "_value", None)):
            if hasattr(each, "assign"):
                self._variables[id(each)] = (weakref.ref(each), entry, place)
        return entry

    def derived(self, variable: Any, kind: Kind) -> Entry:
        """The entry of a variable's gradient or update."""
        source = self.variable(variable).name
        place = self._variables[id(variable)][2]
        return self._declare(f"{kind}/{source}", kind, place, source=source)

    def tensor(self, layer: Any, role: Role, index: int) -> Entry:
        place = self._places[layer]
        if role is Role.INPUT:
            name, kind = "input", Kind.BATCH if place.is_model else Kind.INPUT
        else:
            name, kind = "output", Kind.PREDICTION if place.is_model else Kind.OUTPUT
        return self._declare(f"{place.name}_{name}_{index}", kind, place, module=layer)

    def labels(self, count: int, first: int = 0) -> list[Entry]:
        """`labels`, then `labels_1` and so on."""
        names = [f"labels_{index}" if index else "labels" for index in range(first, first + count)]
        return [self._recorder.declare(name, Kind.LABEL) for name in names]

    def entries_of(
        self, seen_tensors: Sequence[SeenTensor], counts: Counter[object], roots_are_models: bool
    ) -> list[Entry | None]:
        """The entry of each seen tensor that has one. `counts` numbers repeated calls in a step."""
        entries: list[Entry | None] = []
        for each in seen_tensors:
            entry = None
            if each.role in (Role.INPUT, Role.OUTPUT):
                place = self.place(each.owner, each.context, roots_are_models)
                if each.role is Role.OUTPUT and not place.has_run:
                    self._put_in_order(place)
                key = (place.name, each.role)
                entry = self.tensor(each.owner, each.role, 0 if each.hidden else counts[key])
                counts[key] += not each.hidden
            elif each.role in (Role.GRADIENT, Role.REDUCED_GRADIENT):
                entry = self.derived(each.owner, Kind.GRADIENT)
            elif each.role is Role.LABELS and roots_are_models:
                (entry,) = self.labels(1, counts[Role.LABELS])
                counts[Role.LABELS] += 1
            entries.append(entry)
        return entries

    def _put_in_order(self, place: Place) -> None:
        place.has_run, place.order = True, next(self._orders)
        for entry in place.entries:
            self._recorder.catalog.amend(entry, order=place.order)

    def _declare(self, name: str, kind: Kind, place: Place | None, **more: Any) -> Entry:
        entry = self._recorder.catalog.entries.get(name)
        if entry is None:
            entry = self._recorder.declare(name, kind, **(place.details if place else {}), **more)
            if place is not None:
                place.entries.append(entry)
        return entry

    def _claim(self, wanted: str) -> str:
        name = unique(wanted, self._layer_names)
        self._layer_names.add(name)
        return name


def unique(name: str, taken: Container[str]) -> str:
    candidates = (name if number == 1 else f"{name}_{number}" for number in itertools.count(1))
    return next(each for each in candidates if each not in taken)


def path_of(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name.partition(":")[0])


def own_variables(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def children(layer: Any) -> list[Any]:
    if isinstance(layer, keras.Model):
        return list(layer.layers)
    return list(layer._flatten_layers(include_self=False, recursive=False))


def _walk(
    layer: Any, path: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[Any, tuple[str, ...]]]:
    seen.add(id(layer))
    yield layer, path
    siblings: set[str] = set()
    for child in children(layer):
        if id(child) not in seen and not isinstance(child, keras.layers.InputLayer):
            siblings.add(name := unique(child.name, siblings))
            yield from _walk(child, (*path, name), seen)
