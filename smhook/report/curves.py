"""Scalars over steps: the charts of a report, and their rows in its tensor table."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from smhook.model.mode import Mode
from smhook.reader import tables
from smhook.reader.journal import Integers
from smhook.reader.timeline import Timeline
from smhook.report.axis import Axis, firsts, means
from smhook.report.thinning import pack, points_to_keep
from smhook.values.info import Kind, TensorInfo
from smhook.values.statistics import Floats

CHARTED = (Kind.LOSS, Kind.METRIC, Kind.SIGNAL, Kind.SCALAR)
_NUMBERS_AT_ONCE = 4_000_000


def scalar_names(timeline: Timeline) -> set[str]:
    return {
        name
        for view in timeline.views
        for number in view.used_layouts
        for name in view.journal.layouts[number].scalars
    }


def charts(infos: Sequence[TensorInfo]) -> Iterator[dict[str, Any]]:
    """Losses share a chart, as do one metric's values on several data sets."""
    groups: dict[str, list[str]] = {}
    for info in sorted(infos, key=lambda x: (*CHARTED, Kind.PROBE).index(x.kind)):
        title = {Kind.LOSS: "Loss", Kind.PROBE: "Tree depth"}.get(info.kind, info.name)
        if info.kind is Kind.METRIC:
            title = info.name.partition("-")[2] or info.name
        groups.setdefault(title, []).append(info.name)
    for title, names in groups.items():
        yield {"title": title, "names": names}


def curves(axis: Axis, names: Sequence[str], points: int) -> Iterator[dict[str, Any]]:
    for name, mode, steps, values in points_of(axis, names, points):
        yield {"name": name, "mode": mode.name, "steps": steps.tolist(), "values": pack(values)}


def points_of(
    axis: Axis, names: Sequence[str], points: int, statistic: str = "mean"
) -> Iterator[tuple[str, Mode, Integers, Floats]]:
    """A thinned curve for each name and mode. An evaluation gives the mean of its steps."""
    for mode in axis.modes:
        places = np.flatnonzero(axis.in_mode(mode))
        starts = firsts(axis.steps[places])
        steps = axis.steps[places[starts]]
        at_once = max(1, _NUMBERS_AT_ONCE // max(len(places), 1))
        for first in range(0, len(names), at_once):
            some = names[first : first + at_once]
            values, known = means(*tables.read(axis.timeline, some, [statistic], places), starts)
            for name, curve, has in zip(some, values.T[0], known.T[0], strict=True):
                if has.any():
                    kept = np.flatnonzero(has)[points_to_keep(curve[has], points)]
                    yield name, mode, steps[kept], curve[kept]
