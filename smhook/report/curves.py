"""Scalars over steps: the charts of a report, and their rows in its tensor table."""

from collections.abc import Iterator, Sequence
from typing import Any

from smhook.model.mode import Mode
from smhook.reader import query
from smhook.reader.timeline import Timeline
from smhook.report.thinning import pack, points_to_keep

_NUMBERS_AT_ONCE = 8_000_000


def scalar_names(timeline: Timeline) -> set[str]:
    return {
        name
        for view in timeline.views
        for number in view.used_layouts
        for name in view.journal.layouts[number].scalars
    }


def curves(timeline: Timeline, names: Sequence[str], points: int) -> Iterator[dict[str, Any]]:
    """A thinned curve for each name and mode, over global steps and the mode's own.

    A tensor with several values gives its mean.
    """
    at_once = max(1, _NUMBERS_AT_ONCE // max(len(timeline.global_steps), 1))
    for first in range(0, len(names), at_once):
        some = names[first : first + at_once]
        places, values, known = query.table(
            timeline, some, ["mean"], timeline.in_mode(Mode.GLOBAL), None
        )
        for mode in Mode:
            in_mode = timeline.modes[places] == mode.value
            for slot, name in enumerate(some if in_mode.any() else ()):
                has = in_mode & known[:, slot]
                if has.any():
                    kept = points_to_keep(values[has, slot, 0], points)
                    at = places[has][kept]
                    yield {
                        "name": name,
                        "mode": mode.name,
                        "global_steps": timeline.global_steps[at].tolist(),
                        "steps": timeline.mode_steps[at].tolist(),
                        "values": pack(values[has, slot, 0][kept]),
                    }
