"""Statistics by step and name, from whatever was saved and is still sound."""

from collections.abc import Sequence

import numpy as np

from smhook.exceptions import DamagedData, TensorUnavailableForStep
from smhook.reader import query
from smhook.reader.journal import Integers
from smhook.reader.timeline import Timeline
from smhook.values.statistics import Array, Floats

UNREADABLE = (DamagedData, TensorUnavailableForStep)


def read(
    timeline: Timeline,
    names: Sequence[str],
    columns: Sequence[str],
    places: Integers,
    worker: str | None = None,
) -> tuple[Floats, Array]:
    """Values by step, name and column, and which are known. Damage costs only its own steps."""
    mask = np.zeros(len(timeline.global_steps), bool)
    mask[places] = True
    shape = len(places), len(names), len(columns)
    values, known = np.zeros(shape), np.zeros(shape, bool)
    try:
        found, numbers, has = query.table(timeline, names, columns, mask, worker)
        rows = places.searchsorted(found)
        values[rows], known[rows] = numbers, has[:, :, None]
    except UNREADABLE:
        for half in np.array_split(np.arange(len(places)), 2) if len(places) > 1 else ():
            values[half], known[half] = read(timeline, names, columns, places[half], worker)
        return values, known
    # Tensors with only some of the statistics, one column at a time.
    slots = np.flatnonzero(~has.any(axis=0))
    for index, column in enumerate(columns if len(slots) and len(columns) > 1 else ()):
        some, has = read(timeline, [names[x] for x in slots.tolist()], [column], places, worker)
        values[:, slots, index], known[:, slots, index] = some[:, :, 0], has[:, :, 0]
    return values, known


def some_of(steps: Integers, most: int) -> Integers:
    """The first ten, the last ten, and the rest thinned evenly to about `most`."""
    rest = steps[10:-10]
    return np.union1d([*steps[:10], *steps[-10:]], rest[:: len(rest) // most + 1]).astype(np.int64)
