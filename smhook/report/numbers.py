"""The statistics that plots show, and those that a replay saw."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from smhook.reader.timeline import Timeline
from smhook.values.info import Kind
from smhook.values.names import NON_FINITE

COLUMNS = ("min", "max", "mean", "std", "l2")
OUTPUTS = (Kind.OUTPUT, Kind.PREDICTION)

#: By place in the timeline and tensor, a value for each of COLUMNS, or None.
Incidents = Mapping[int, Mapping[str, Sequence[float | None]]]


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
