"""The numbers that plots show: what was saved and is still sound, and what a replay saw."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from smhook.exceptions import DamagedData, TensorUnavailableForStep
from smhook.reader import query
from smhook.reader.journal import Integers
from smhook.reader.timeline import Timeline
from smhook.values.info import Kind
from smhook.values.names import NON_FINITE
from smhook.values.statistics import Array, Floats

COLUMNS = ("min", "max", "mean", "std", "l2")
OUTPUTS = (Kind.OUTPUT, Kind.PREDICTION)
UNREADABLE = (DamagedData, TensorUnavailableForStep)

#: By place in the timeline and tensor, a value for each of COLUMNS, or None.
Incidents = Mapping[int, Mapping[str, Sequence[float | None]]]


def read(
    timeline: Timeline, names: Sequence[str], columns: Sequence[str], places: Integers
) -> tuple[Floats, Array]:
    """Values by step, name and column, and which are known. Damage costs only its own steps."""
    mask = np.zeros(len(timeline.global_steps), bool)
    mask[places] = True
    shape = len(places), len(names), len(columns)
    values, known = np.zeros(shape), np.zeros(shape, bool)
    try:
        found, numbers, has = query.table(timeline, names, columns, mask, None)
        rows = places.searchsorted(found)
        values[rows], known[rows] = numbers, has[:, :, None]
    except UNREADABLE:
        for half in np.array_split(np.arange(len(places)), 2) if len(places) > 1 else ():
            values[half], known[half] = read(timeline, names, columns, places[half])
        return values, known
    # Tensors with only some of the statistics, one column at a time.
    slots = np.flatnonzero(~has.any(axis=0))
    for index, column in enumerate(columns if len(slots) and len(columns) > 1 else ()):
        some, has = read(timeline, [names[x] for x in slots.tolist()], [column], places)
        values[:, slots, index], known[:, slots, index] = some[:, :, 0], has[:, :, 0]
    return values, known


def incidents(timeline: Timeline) -> Incidents:
    """A first NaN seldom falls on a saved step, and its layer may be sound on all the others."""
    found: dict[int, dict[str, Sequence[float | None]]] = {}
    for note in timeline.notes(NON_FINITE):
        for place in np.flatnonzero(timeline.global_steps == note.global_step).tolist():
            seen = found.setdefault(place, {})
            for name, row in _seen_in(timeline, note.data):
                if name in timeline.infos and (row is None or name not in seen):
                    seen[name] = (
                        [np.nan] * len(COLUMNS) if row is None else [*map(row.get, COLUMNS)]
                    )
    return found


def _seen_in(
    timeline: Timeline, data: Mapping[str, Any]
) -> Iterator[tuple[Any, Mapping[str, float] | None]]:
    """Tensors with their statistics, or with None if they were not finite."""
    incident = data.get("incident") or {}
    model = incident.get("model")
    infos = [x for x in timeline.infos.values() if not (model and x.model) or x.model == model]
    outputs = {x.layer: x.name for x in reversed(infos) if x.layer and x.kind in OUTPUTS}
    for row in incident.get("layers", ()):
        yield outputs.get(row["layer"]), None if row["nans"] or row["infs"] else row
    yield data.get("tensor"), None
    if data.get("origin") == "forward":
        yield outputs.get(data.get("layer") or ""), None
