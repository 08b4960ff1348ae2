"""Readings of memory, and whether they rise steadily."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from smhook._messages import human_bytes
from smhook.format.records import MALFORMED
from smhook.model.mode import Mode
from smhook.profiler.reading import Place
from smhook.values.step import Note

#: By their keys in a note.
KINDS = {"process": "memory", "container": "container's memory", "device": "accelerator memory"}
LEAST_POINTS = 10
_MOST_POINTS, _RECENT_POINTS = 512, 128
_WARM_UP = 0.2
#: Where the stretches begin whose floors are compared: the quarters, and the very end.
_STARTS = (0.0, 0.25, 0.5, 0.75, 0.92)


class Point(NamedTuple):
    value: float
    step: int
    place: Place


class Trend(NamedTuple):
    first: Point
    last: Point
    #: Bytes for each global step.
    rate: float

    @property
    def growth(self) -> float:
        return self.last.value - self.first.value

    def __str__(self) -> str:
        ends = (f"{human_bytes(x.value)} at global step {x.step}" for x in (self.first, self.last))
        return f"by {human_bytes(self.rate)} a step, from {' to '.join(ends)}"


class Readings:
    """A series of any length. Of the older ones, only the lowest of each stretch is kept."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        #: The bytes that were left at the last reading.
        self.room = math.inf

    def add(self, value: float, place: Place, room: float = math.inf) -> None:
        points, self.room = self.points, room
        points.append(Point(value, place.global_step, place))
        if len(points) > _MOST_POINTS:
            old = points[:-_RECENT_POINTS]
            width = max(2 * (old[-1].step - old[0].step) / _MOST_POINTS, 1)
            stretches = itertools.groupby(old, key=lambda x: x.step // width)
            points[:-_RECENT_POINTS] = [min(each, key=_value) for _, each in stretches]

    def overall(self) -> Trend | None:
        """Through the whole run, once it has warmed up."""
        return next(self._trends([1 - _WARM_UP]), None)

    def latest(self) -> Trend | None:
        """The longest that lasts to the end, however late it began."""
        return next(self._trends((1 - _WARM_UP) / 2**n for n in range(20)), None)

    def _trends(self, shares: Iterable[float]) -> Iterator[Trend]:
        points = self.points
        for share in shares if points else ():
            start = points[-1].step - share * (points[-1].step - points[0].step)
            inside = [x for x in points if x.step >= start]
            if len(inside) > len(_STARTS) and (trend := _steady_rise(inside)):
                yield trend


def readings_in(notes: Iterable[Note]) -> dict[tuple[str, str], Readings]:
    """By worker and kind."""
    found: dict[tuple[str, str], Readings] = {}
    for note in notes:
        add_note(found, note)
    return found


def add_note(readings: dict[tuple[str, str], Readings], note: Note) -> None:
    data = note.data
    with contextlib.suppress(*MALFORMED):
        place = Place(int(data["global_step"]), Mode[data["mode"]], int(data["step"]), note.worker)
        for kind in (x for x in KINDS if x in data):
            used, room = map(int, data[kind])
            readings.setdefault((note.worker, kind), Readings()).add(used, place, max(room, 0))


def _steady_rise(points: Sequence[Point]) -> Trend | None:
    """The floor must rise through each stretch, so that neither one jump, nor a cache that fills,
    nor garbage that is collected now and then, is taken for a leak.
    """
    first, span = points[0].step, points[-1].step - points[0].step
    stretches = itertools.groupby(
        points, lambda x: sum(x.step - first >= span * y for y in _STARTS)
    )
    floors = [min(each, key=_value) for _, each in stretches]
    if len(floors) < len(_STARTS) - 1:
        return None
    rate = _slope(floors[0], floors[-1])
    is_steady = all(_slope(*pair) > rate / 2 for pair in itertools.pairwise(floors))
    return Trend(floors[0], points[-1], rate) if is_steady and rate > 0 else None


def _slope(before: Point, after: Point) -> float:
    return (after.value - before.value) / max(after.step - before.step, 1)


def _value(point: Point) -> float:
    return point.value
