"""Unique, stable names for the layers and variables of models, and their catalog entries."""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from smhook.adapter import Entry, Kind, Place, Recorder, naming
from smhook_tf import _private
from smhook_tf.watching.seen import Role, SeenTensor


@dataclass(eq=False)
class NamedPlace(Place):
    #: What its tensors' names start with.
    name: str = ""
    is_model: bool = False
    has_run: bool = False


class Names:
    """Holds no layer or variable alive."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._places: weakref.WeakKeyDictionary[Any, NamedPlace] = weakref.WeakKeyDictionary()
        # By id, because variables compare element-wise.
        self._variables: dict[int, tuple[weakref.ref[Any], Entry, NamedPlace | None]] = {}
        self._nowhere = Place(None, None, None)
        self._layer_names: set[str] = set()
        self._orders = itertools.count()

    def survey(self, root: Any, is_model: bool = True) -> None:
        """Name what is new in a model. Layers that share a name are told apart by their paths."""
        is_model = is_model and isinstance(root, keras.Model)
        layers = list(_walk(root, (), set()))
        uses = Counter(layer.name for layer, _ in layers)
        if root not in self._places:
            name = naming.claim(root.name, self._layer_names)
            own, model = ("", name) if is_model else (name, None)
            self._places[root] = NamedPlace(
                own, type(root).__name__, model, 0, name=name, is_model=is_model
            )
        top = self._places[root]
        for order, (layer, path) in enumerate(layers):
            if layer not in self._places:
                is_clear = uses[layer.name] == 1 and layer.name not in self._layer_names
                steps = path if len(path) > 1 or uses[layer.name] > 1 else (top.name, *path)
                name = naming.claim(layer.name if is_clear else "/".join(steps), self._layer_names)
                dotted = ".".join(filter(None, (top.layer, *path)))
                self._places[layer] = NamedPlace(
                    dotted, type(layer).__name__, top.model, order, name=name
                )
        # Children first: a parent that keeps a reference to a variable is not its layer.
        for layer, _ in sorted(layers, key=lambda item: -len(item[1])):
            for variable in own_variables(layer):
                is_buffer = any(variable is each for each in _private.other_variables(layer))
                self.variable(variable, self._places[layer], is_buffer)

    def place(self, layer: Any, root: Any = None, is_model: bool = True) -> NamedPlace:
        for candidate in (root, layer):
            if layer not in self._places and candidate is not None:
                self.survey(candidate, is_model and candidate is root)
        return self._places[layer]

    def has(self, layer: Any) -> bool:
        return layer in self._places

    def knows(self, variable: Any) -> bool:
        known = self._variables.get(id(variable))
        return known is not None and known[0]() is variable

    def variable(
        self, variable: Any, place: NamedPlace | None = None, is_buffer: bool = False
    ) -> Entry:
        if self.knows(variable):
            return self._variables[id(variable)][1]
        name = naming.unique(path_of(variable), self._recorder.catalog.entries)
        own_name = path_of(variable).rpartition("/")[2]
        kind = Kind.BUFFER if is_buffer else naming.kind_of_parameter(own_name)
        # As under smdebug, `weights` has all that is not called a bias.
        collections = ("weights",) if kind is Kind.BIAS and "bias" not in own_name else ()
        entry = (place or self._nowhere).declare(
            self._recorder, name, kind, collections=collections
        )
        # A tape may be given either the Keras variable or TensorFlow's inside it.
        for each in (variable, getattr(variable, _private.INNER_VARIABLE, None)):
            if hasattr(each, "assign"):
                self._variables[id(each)] = (weakref.ref(each), entry, place)
        return entry

    def derived(self, variable: Any, kind: Kind) -> Entry:
        """The entry of a variable's gradient or update."""
        source = self.variable(variable).name
        place = self._variables[id(variable)][2] or self._nowhere
        return place.derive(self._recorder, source, kind)

    def tensor(self, layer: Any, role: Role, index: int) -> Entry:
        place, is_output = self._places[layer], role is Role.OUTPUT
        name = naming.name_of_tensor(place.name, is_output, index)
        return place.declare(
            self._recorder, name, naming.kind_of_tensor(is_output, place.is_model), module=layer
        )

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
                    place.has_run = True
                    place.put_in_order(self._recorder, next(self._orders))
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


def path_of(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name.partition(":")[0])


def own_variables(layer: Any) -> list[Any]:
    return [*_private.trainable_variables(layer), *_private.other_variables(layer)]


def children(layer: Any) -> list[Any]:
    if isinstance(layer, keras.Model):
        return list(layer.layers)
    return list(_private.flatten_layers(layer)(include_self=False, recursive=False))


def _walk(
    layer: Any, path: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[Any, tuple[str, ...]]]:
    seen.add(id(layer))
    yield layer, path
    siblings: set[str] = set()
    for child in children(layer):
        if id(child) not in seen and not isinstance(child, keras.layers.InputLayer):
            yield from _walk(child, (*path, naming.claim(child.name, siblings)), seen)
