"""Each tensor's statistics over time, and the layer-by-step maps, from one pass over the run."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from smhook.model.mode import Mode
from smhook.reader import query, tables
from smhook.reader.journal import Integers
from smhook.report import numbers
from smhook.report.axis import Axis, firsts, means
from smhook.report.numbers import COLUMNS
from smhook.report.thinning import MISSING, pack, standouts
from smhook.report.tree import tree_of
from smhook.values.info import Kind, TensorInfo
from smhook.values.names import DEAD
from smhook.values.statistics import Array, Floats

_MEAN, _STD, _L2 = 2, 3, 4
_NUMBERS_AT_ONCE = 4_000_000

Progress = Callable[[Sequence[Any]], Iterable[Any]]


@dataclass(frozen=True)
class _Map:
    key: str
    title: str
    rows: list[TensorInfo]
    column: int
    #: Whether each row's value is divided by that of its source.
    is_ratio: bool = False


def is_mapped_scalar(info: TensorInfo) -> bool:
    return info.name.startswith(DEAD)


class History:
    """One mode's statistics in buckets of steps. As a run grows, full buckets are kept."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        #: What the buckets were made from.
        self._recipe: object = None
        self._steps: list[int] = []
        #: For the tensors and then for each map, an array whose first axis is the buckets.
        self._buckets: list[Floats] = []

    def describe(
        self, axis: Axis, infos: Sequence[TensorInfo], most: int, progress: Progress
    ) -> dict[str, Any] | None:
        """At most `most` buckets; None if this mode has none of the tensors."""
        timeline, names = axis.timeline, [info.name for info in infos]
        holds, incidents = query.steps_with(timeline, set(names)), numbers.incidents(timeline)
        holds[list(incidents)] = True
        places = np.flatnonzero(axis.in_mode(self._mode) & holds)
        if not (len(places) and names):
            return None
        maps = layer_maps(infos) if self._mode is axis.modes[0] else []
        starts = firsts(axis.steps[places])
        width = 2 ** max(0, math.ceil(math.log2(len(starts) / most)))  # so that it seldom changes
        bounds = np.append(starts[::width], len(places))
        recipe = names, width, repr(incidents), [view.journal.name for view in timeline.views]
        steps = timeline.global_steps[places].tolist()
        has_grown = recipe == self._recipe and steps[: len(self._steps)] == self._steps
        kept = len(self._buckets[0]) - 1 if has_grown else 0
        parts = [[each[:kept] for each in self._buckets]] if kept else []
        at_once = max(
            1, _NUMBERS_AT_ONCE // (int(np.diff(bounds).max()) * len(names) * len(COLUMNS))
        )
        for first in progress(range(kept, len(bounds) - 1, at_once)):
            edges = bounds[first : first + at_once + 1]
            values, known = _read(axis, names, places[edges[0] : edges[-1]], incidents)
            cells = [(values, known), *(_cells(x, names, values, known) for x in maps)]
            parts.append([standouts(*each, np.arange(0, len(values), width)) for each in cells])
        self._recipe, self._steps = recipe, steps
        self._buckets = [np.concatenate(each) for each in zip(*parts, strict=True)]
        spans = axis.steps[places[bounds[:-1]]], axis.steps[places[bounds[1:] - 1]]
        return self._packed(names, maps, *spans)

    def _packed(
        self, names: Sequence[str], maps: Sequence[_Map], steps: Integers, last_steps: Integers
    ) -> dict[str, Any]:
        history, *mapped = self._buckets
        tensors = zip(names, history.transpose(1, 2, 0), strict=True)
        is_saved = (history != MISSING).any(axis=(0, 2))
        return {
            "mode": self._mode.name,
            "steps": steps.tolist(),
            "tensors": {name: pack(x) for name, x in itertools.compress(tensors, is_saved)},
            "maps": [
                {"key": each.key, "title": each.title, "rows": [x.name for x in each.rows]}
                | {"steps": steps[used].tolist(), "last_steps": last_steps[used].tolist()}
                | {"values": pack(cells[used].T)}
                | {"tree": [x.to_json() for x in tree_of([(x.layer, x.name) for x in each.rows])]}
                for each, cells in zip(maps, mapped, strict=True)
                if (used := (cells != MISSING).any(axis=1)).any()
            ],
        }


def layer_maps(infos: Sequence[TensorInfo]) -> list[_Map]:
    weights = {info.name for info in infos if info.kind is Kind.WEIGHT}
    biases = {info.name for info in infos if info.kind is Kind.BIAS}
    # A row for each weight is enough to show a layer, and biases are on another scale.
    gradients = [x for x in infos if x.kind is Kind.GRADIENT and x.source not in biases]
    updates = [x for x in infos if x.kind is Kind.UPDATE and x.source in weights]
    outputs = [x for x in infos if x.kind in numbers.OUTPUTS]
    maps = [
        _Map("gradients", "Gradient norm", gradients, _L2),
        _Map("updates", "Update ratio (update norm / weight norm)", updates, _L2, is_ratio=True),
        _Map("outputs", "Output scale (standard deviation)", outputs, _STD),
        _Map("dead", "Dead units (share)", list(filter(is_mapped_scalar, infos)), _MEAN),
    ]
    return [each for each in maps if each.rows]


def _read(
    axis: Axis, names: Sequence[str], places: Integers, incidents: numbers.Incidents
) -> tuple[Floats, Array]:
    """Values by step or evaluation, name and column, and which of them are known."""
    values, known = tables.read(axis.timeline, names, COLUMNS, places)
    for row in np.flatnonzero(np.isin(places, list(incidents))):
        for slot, name in enumerate(names):
            for column, value in enumerate(incidents[places[row]].get(name, ())):
                at = row, slot, column
                if value is not None and (math.isnan(value) or not known[at]):
                    values[at], known[at] = value, True
    return means(values, known, firsts(axis.steps[places]))


def _cells(
    chosen: _Map, names: Sequence[str], values: Floats, known: Array
) -> tuple[Floats, Array]:
    slots = {name: slot for slot, name in enumerate(names)}
    rows = [slots[x.name] for x in chosen.rows]
    cells, has = values[:, rows, chosen.column], known[:, rows, chosen.column]
    if chosen.is_ratio:
        divisors = [slots[str(x.source)] for x in chosen.rows]
        below = values[:, divisors, chosen.column]
        has &= known[:, divisors, chosen.column] & (below != 0)  # a layer that starts at zero
        with np.errstate(all="ignore"):
            cells = cells / below
    return cells, has
