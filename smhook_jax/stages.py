"""Packing what a program saw into stages: each ends with an update, and has few arrays."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any

import jax
import jax.numpy as jnp

from smhook.adapter import Entry, Kind, Place, Plan, Recorder, names, naming
from smhook_jax.looking import Facts, Seen
from smhook_jax.marks import COUNT, Label, Role

PARAMETERS = (Kind.WEIGHT, Kind.BIAS)
#: Among a stage's numbers. A branch that is not taken leaves zeros, so its HAS_RUN is 0.
RECORDED_LOSS, HAS_RUN = "recorded_loss", "has_run"
_CHECKED = (*PARAMETERS, Kind.BATCH, Kind.OUTPUT, Kind.PREDICTION, Kind.GRADIENT)
_IN_WHILE = "a lax.while_loop gives only numbers"

Named = tuple[Entry, Facts]
At = tuple[int, ...]


class Runs(IntEnum):
    ALWAYS = auto()
    #: An update behind a test of values, such as for a NaN. Its step ends either way.
    UNLESS_SKIPPED = auto()
    #: In any other branch, as when gradients are accumulated by hand.
    SOMETIMES = auto()


@dataclass(eq=False)
class Layout:
    """What a stage's arrays hold, in this order."""

    #: The number of the optimizer whose update ends it; and of the next, from here on, to update.
    optimizer: int | None = None
    serves: int | None = None
    #: Whether it follows the last update of its program, or of its loop.
    is_late: bool = False
    runs: Runs = Runs.ALWAYS
    #: In `numbers`: these by their places, a sum for each of `checked`, a row for each `measured`.
    places: dict[str, int] = field(default_factory=dict)
    checked: list[Entry] = field(default_factory=list)
    measured: list[Named] = field(default_factory=list)
    columns: tuple[str, ...] = ()
    #: In `whole`, `samples` and `given`. Samples may end with the logits and labels of `counted`.
    whole: list[Entry] = field(default_factory=list)
    sampled: list[Named] = field(default_factory=list)
    given: list[Label] = field(default_factory=list)
    #: Its cross-entropies.
    compared: list[Facts] = field(default_factory=list)
    counted: Facts | None = None
    #: The program's arguments that are weights, by name, and the optimizer's COUNT.
    arguments: dict[str, int] = field(default_factory=dict)
    #: The parameters that the optimizer moves and the loss ignores.
    unused: list[str] = field(default_factory=list)
    parameters: list[Entry] = field(default_factory=list)


@functools.partial(
    jax.tree_util.register_dataclass,
    meta_fields=["layout"],
    data_fields=["numbers", "whole", "samples", "given"],
)
@dataclass
class Stage:
    layout: Layout
    numbers: Any
    whole: list[Any]
    samples: list[Any]
    given: list[Any]


@functools.partial(
    jax.tree_util.register_dataclass, meta_fields=["length"], data_fields=["parts", "trips"]
)
@dataclass
class Loop:
    """Its parts have a leading axis for the iteration. A `while_loop` fills `trips` of them."""

    length: int
    parts: list[Any]
    trips: Any = None


def in_order(
    parts: Sequence[Any], count: Callable[[Loop, At], int], at: At = ()
) -> Iterator[tuple[Stage, At]]:
    """The stages as they run, each with its iteration. `count` says how often a loop does."""
    for part in parts:
        if isinstance(part, Loop):
            for iteration in range(count(part, at)):
                yield from in_order(part.parts, count, (*at, iteration))
        else:
            yield part, at


def layouts_of(parts: Sequence[Any]) -> list[Layout]:
    return [stage.layout for stage, _ in in_order(parts, lambda loop, at: 1)]


class Entries:
    """The names of one hook's tensors. A second model's, if they are taken, get `_2`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._names: dict[object, str] = {}
        self._taken: set[str] = set()
        #: By model, or by optimizer, and path.
        self._places: dict[tuple[object, str], Place] = {}
        self._trained: set[Place] = set()
        self._orders = itertools.count()

    def of_layer(self, label: Label, calls: Counter[object]) -> Entry:
        key, is_output = (label.model, label.layer), label.kind is not Kind.BATCH
        place = self._places.setdefault(key, Place(label.layer, label.layer_type, label.model))
        if is_output and place.order is None:
            place.put_in_order(self._recorder, next(self._orders))
        stem = self._name(key, label.name or str(label.model))
        name = naming.name_of_tensor(stem, is_output, calls[key, is_output])
        calls[key, is_output] += 1
        return place.declare(self._recorder, name, label.kind)

    def of_parameter(self, label: Label, optimizer: int | None) -> Entry:
        name = self._name((optimizer, label.name, label.kind is Kind.OPTIMIZER), label.name)
        if label.kind is Kind.OPTIMIZER:
            return self._recorder.declare(f"optimizer/{name}", label.kind)
        key = (optimizer, label.layer)
        if key not in self._places:
            called = (x for (_, layer), x in self._places.items() if layer == label.layer)
            place = next((x for x in called if x not in self._trained), None)
            place = place or Place(label.layer, label.layer_type, None, next(self._orders))
            self._places[key] = place
            self._trained.add(place)
        return self._places[key].derive(self._recorder, name, label.kind)

    def _name(self, key: object, name: str) -> str:
        if key not in self._names:
            self._names[key] = naming.claim(name, self._taken)
        return self._names[key]


@dataclass
class Packer:
    """For a program that returns what `plan` asks for."""

    recorder: Recorder
    entries: Entries
    plan: Plan
    columns: tuple[str, ...]
    #: Whether it takes the sums that place a NaN.
    checks: bool
    #: Whether it may return tensors whole.
    keeps: bool

    def fold(self, found: list[Any]) -> list[Any]:
        parts: list[Any] = []
        waiting: list[Seen] = []
        for each, following in itertools.zip_longest(found, found[1:]):
            if not isinstance(each, Seen):
                parts += [self._pack(waiting), each] if waiting else [each]
                waiting = []
                continue
            waiting.append(each)
            mark = each.facts.mark
            is_last = each.facts.label is mark.labels[-1] or following is None
            if mark.role is Role.UPDATE and is_last:
                parts.append(self._pack(waiting, mark.optimizer))
                waiting = []
        has_update = any(each.optimizer is not None for each in layouts_of(parts))
        # A pass that follows the update, as for a metric, trains nothing.
        if rest := [x for x in waiting if x.facts.mark.role is Role.GIVEN or not has_update]:
            parts.append(self._pack(rest))
        serves = None
        for layout in reversed(layouts_of(parts)):
            layout.serves = serves = serves if layout.optimizer is None else layout.optimizer
            layout.is_late |= has_update and serves is None
        return parts

    def _pack(self, found: list[Seen], optimizer: int | None = None) -> Stage:
        layout = Layout(optimizer, columns=self.columns)
        numbers: dict[str, Any] = {HAS_RUN: 1}
        given = []
        for each in found:
            label, number = each.facts.label, each.values["number"]
            is_given = each.facts.mark.role is Role.GIVEN
            if label.name == COUNT and label.kind is Kind.SIGNAL:
                _note_argument(layout, COUNT, each.facts)
            elif label.kind is Kind.SIGNAL or (
                label.kind is Kind.LOSS and label.name == names.LOSS
            ):
                name = RECORDED_LOSS if is_given else label.name
                numbers[name] = numbers.get(name, 0) + number
            elif is_given and "whole" in each.values:
                layout.given.append(label)
                given.append(each.values["whole"])
            elif is_given:
                self.recorder.notice(
                    f"missed:{label.name}", f"{label.name} is not saved: {_IN_WHILE}."
                )
        tensors = self._named(found, layout)
        squares = [x.values["number"] for entry, x in tensors if entry.info.kind is Kind.GRADIENT]
        if squares and self.plan.health:
            numbers[names.GRADIENT_NORM] = jnp.sqrt(jnp.stack(squares).sum())
        sums, rows, whole, samples = [], [], [], []
        for entry, each in tensors:
            request = self.plan.request(entry)
            if self.checks and entry.info.kind in _CHECKED and "float" in each.facts.spec.dtype:
                layout.checked.append(entry)
                sums.append(each.values["number"])
            if request and request.whole and self.keeps and "whole" in each.values:
                layout.whole.append(entry)
                whole.append(each.values["whole"])
            elif request and request.whole:
                apart = "a step that spans processes gives only statistics"
                self.recorder.skipped(entry, _IN_WHILE if self.keeps else apart)
            if request and request.columns is not None:
                layout.measured.append((entry, each.facts))
                rows += [each.values["row"]] if self.columns else []
            if "sample" in each.values and self.plan.health_due:
                layout.sampled.append((entry, each.facts))
                samples.append(each.values["sample"])
        for each in found if self.plan.health_due else ():
            if each.facts.label.kind is Kind.LABEL and each.facts.mark.role is Role.LAYER:
                layout.compared.append(each.facts)
                if "truth" in each.values and layout.counted is None:
                    layout.counted = each.facts
                    samples += [each.values["sample"], each.values["truth"]]
        layout.places = {name: place for place, name in enumerate(numbers)}
        packed = jnp.hstack([jnp.zeros(0), *numbers.values(), *sums, *rows])
        return Stage(layout, packed, whole, samples, given)

    def _named(self, found: list[Seen], layout: Layout) -> list[tuple[Entry, Seen]]:
        calls: Counter[object] = Counter()
        layers = [x for x in found if x.facts.mark.role is Role.LAYER]
        layers = [x for x in layers if x.facts.label.kind is not Kind.LABEL]
        named = [(self.entries.of_layer(x.facts.label, calls), x) for x in layers]
        trained = [x for x in found if x.facts.mark.role is Role.UPDATE]
        frozen = {x.facts.label.name for x in trained if _is_filled_in(x, Kind.UPDATE)}
        # A pytree's keys are sorted, so it is the program that tells the order of the layers.
        for each in sorted(trained, key=_weights_as_they_are_used):
            label = each.facts.label
            if label.kind is Kind.SIGNAL:
                continue
            entry = self.entries.of_parameter(label, layout.optimizer)
            if label.kind in PARAMETERS:
                layout.parameters.append(entry)
                _note_argument(layout, entry.name, each.facts)
            if not _is_filled_in(each, Kind.GRADIENT):
                named.append((entry, each))
            elif label.name not in frozen:
                layout.unused.append(str(entry.info.source))
        return named


def _weights_as_they_are_used(seen: Seen) -> float:
    return (seen.facts.origin.first_use or 0) if seen.facts.label.kind in PARAMETERS else math.inf


def _is_filled_in(seen: Seen, kind: Kind) -> bool:
    return seen.facts.label.kind is kind and seen.facts.origin.is_zeros


def _note_argument(layout: Layout, name: str, facts: Facts) -> None:
    if facts.origin.argument is not None:
        layout.arguments[name] = facts.origin.argument
