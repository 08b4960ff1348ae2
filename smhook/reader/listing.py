"""Which of a timeline's steps and names a trial shows.

A script that reads back its own selection expects every step and name to be one that it asked
for. So what `health` adds beside a selection is left out, unless `with_health` is set.
"""

import functools

import numpy as np

from smhook.format.records import Layout
from smhook.reader.timeline import Timeline, View
from smhook.values.statistics import Array

HEALTH_HINT = "trial.with_health() shows what `health` stored beside the selection."


class Listing:
    def __init__(self, timeline: Timeline, with_health: bool) -> None:
        self.timeline = timeline
        self._with_health = with_health
        self._layouts: dict[tuple[View, int], Layout] = {}

    def layout(self, view: View, number: int) -> Layout:
        """The names that are shown of a layout. It does not tell where they are in a record."""
        layout = view.journal.layouts[number]
        if self._with_health or layout.asked is None:
            return layout
        if (view, number) not in self._layouts:
            self._layouts[view, number] = _asked_part(layout, dict(layout.asked))
        return self._layouts[view, number]

    @functools.cached_property
    def names(self) -> set[str]:
        views = self.timeline.views
        layouts = (self.layout(view, number) for view in views for number in view.used_layouts)
        return {name for layout in layouts for name in layout.names}

    @functools.cached_property
    def steps(self) -> Array:
        """A mask over the timeline's steps."""
        every, views = self.timeline.global_steps, self.timeline.views
        left_out = [
            [x for x in view.used_layouts if view.journal.layouts[x].asked == ()] for view in views
        ]
        if self._with_health or not any(left_out):
            return np.ones(len(every), bool)
        mask = np.zeros(len(every), bool)
        for view, numbers in zip(views, left_out, strict=True):
            shown = view.global_steps[~np.isin(view.rows["layout"], numbers)]
            mask[every.searchsorted(shown)] = True
        return mask


def _asked_part(layout: Layout, asked: dict[str, tuple[str, ...] | None]) -> Layout:
    measured = (name for names, _ in layout.blocks for name in names)
    return layout._replace(
        scalars=tuple(name for name in layout.scalars if name in asked),
        blocks=((tuple(name for name in measured if asked.get(name) is not None), ()),),
        whole=tuple(name for name in layout.whole if name in asked),
    )
