"""Each tensor's statistics over time, and the layer-by-step maps, from one pass over the run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from smhook.model.mode import Mode
from smhook.reader import query
from smhook.reader.journal import Integers
from smhook.reader.timeline import Timeline
from smhook.report.thinning import MISSING, bucket_starts, pack, standouts
from smhook.values.info import Kind, TensorInfo
from smhook.values.names import DEAD
from smhook.values.statistics import Array, Floats

COLUMNS = ("min", "max", "mean", "std", "l2")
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


def main_mode(timeline: Timeline) -> Mode:
    counts = np.bincount(timeline.modes.astype(np.int64), minlength=Mode.GLOBAL.value + 1)
    return (
        Mode.TRAIN if counts[Mode.TRAIN.value] or not counts.any() else Mode(int(counts.argmax()))
    )


def histories(
    timeline: Timeline, infos: Sequence[TensorInfo], buckets: int, progress: Progress
) -> Iterator[dict[str, Any]]:
    """A group for the main mode, then one for each other mode that has tensors of its own."""
    main = main_mode(timeline)
    for mode in dict.fromkeys([main, *Mode]):
        in_mode = timeline.in_mode(Mode.GLOBAL) & (timeline.modes == mode.value)
        present = {
            name
            for view in timeline.views
            for name in query.names_in(view, view.rows["mode"] == mode.value)
        }
        here = [info for info in infos if info.name in present]
        infos = [info for info in infos if info.name not in present]
        places = np.flatnonzero(in_mode & query.steps_with(timeline, {x.name for x in here}))
        if len(places):
            maps = _maps(here) if mode is main else []
            yield {"mode": mode.name} | _group(timeline, here, maps, places, buckets, progress)


def is_mapped_scalar(info: TensorInfo) -> bool:
    return info.name.startswith(DEAD)


def _maps(infos: Sequence[TensorInfo]) -> list[_Map]:
    weights = {info.name for info in infos if info.kind is Kind.WEIGHT}
    biases = {info.name for info in infos if info.kind is Kind.BIAS}
    # A row for each weight is enough to show a layer, and biases are on another scale.
    gradients = [x for x in infos if x.kind is Kind.GRADIENT and x.source not in biases]
    updates = [x for x in infos if x.kind is Kind.UPDATE and x.source in weights]
    outputs = [x for x in infos if x.kind in (Kind.OUTPUT, Kind.PREDICTION)]
    maps = [
        _Map("gradients", "Gradient norm", gradients, _L2),
        _Map("updates", "Update ratio (update norm / weight norm)", updates, _L2, is_ratio=True),
        _Map("outputs", "Output scale (standard deviation)", outputs, _STD),
        _Map("dead", "Dead units (share)", list(filter(is_mapped_scalar, infos)), _MEAN),
    ]
    return [each for each in maps if each.rows]


def _group(
    timeline: Timeline,
    infos: Sequence[TensorInfo],
    maps: Sequence[_Map],
    places: Integers,
    buckets: int,
    progress: Progress,
) -> dict[str, Any]:
    names = [info.name for info in infos]
    slots = {name: slot for slot, name in enumerate(names)}
    bounds = np.append(bucket_starts(len(places), buckets), len(places))
    per_bucket = len(places) // (len(bounds) - 1) * len(names) * len(COLUMNS)
    at_once = max(1, _NUMBERS_AT_ONCE // per_bucket)
    thinned, mapped = [], []
    for first in progress(range(0, len(bounds) - 1, at_once)):
        edges = bounds[first : first + at_once + 1]
        values, known = _read(timeline, names, places[edges[0] : edges[-1]])
        starts = edges[:-1] - edges[0]
        thinned.append(standouts(values, known, starts))
        mapped.append([standouts(*_cells(each, slots, values, known), starts) for each in maps])
    history = np.concatenate(thinned)
    return {
        "steps": timeline.mode_steps[places[bounds[:-1]]].tolist(),
        "last_steps": timeline.mode_steps[places[bounds[1:] - 1]].tolist(),
        "tensors": {
            name: pack(history[:, slot].T)
            for name, slot in slots.items()
            if (history[:, slot] != MISSING).any()
        },
        "maps": [
            {
                "key": each.key,
                "title": each.title,
                "rows": [{"name": x.name, "layer": x.layer} for x in each.rows],
                "values": pack(np.concatenate([part[index] for part in mapped]).T),
            }
            for index, each in enumerate(maps)
        ],
    }


def _read(timeline: Timeline, names: Sequence[str], places: Integers) -> tuple[Floats, Array]:
    """Values by step, name and column, and which of them are known."""
    mask = np.zeros(len(timeline.global_steps), bool)
    mask[places] = True
    shape = len(places), len(names), len(COLUMNS)
    values, known = np.zeros(shape), np.zeros(shape, bool)
    found, numbers, has = query.table(timeline, names, COLUMNS, mask, None)
    rows = places.searchsorted(found)
    values[rows], known[rows] = numbers, has[:, :, None]
    # Tensors with only some of the statistics, one column at a time.
    slots = np.flatnonzero(~has.any(axis=0)).tolist()
    for index, column in enumerate(COLUMNS if slots else ()):
        found, numbers, has = query.table(timeline, [names[x] for x in slots], [column], mask, None)
        at = places.searchsorted(found)[:, None], slots, index
        values[at], known[at] = numbers[:, :, 0], has
    return values, known


def _cells(
    chosen: _Map, slots: dict[str, int], values: Floats, known: Array
) -> tuple[Floats, Array]:
    rows = [slots[x.name] for x in chosen.rows]
    cells, has = values[:, rows, chosen.column], known[:, rows, chosen.column]
    if chosen.is_ratio:
        divisors = [slots[str(x.source)] for x in chosen.rows]
        below = values[:, divisors, chosen.column]
        has &= known[:, divisors, chosen.column] & (below != 0)  # a layer that starts at zero
        with np.errstate(all="ignore"):
            cells = cells / below
    return cells, has
