"""Finding steps and series in a timeline."""

import heapq
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from smhook._messages import nearest
from smhook.exceptions import InvalidWorker
from smhook.format.records import Layout
from smhook.model import statistics
from smhook.model.statistics import Array, Floats
from smhook.model.step import Step
from smhook.reader.journal import Integers
from smhook.reader.shards import assemble
from smhook.reader.steps import read_steps
from smhook.reader.timeline import Timeline, View


def workers(timeline: Timeline) -> list[str]:
    names = {view.journal.worker for view in timeline.views if len(view.rows)}
    return sorted(names, key=lambda name: (len(name), name))


def views_of(timeline: Timeline, worker: str | None) -> list[View]:
    if worker is None:
        return timeline.views
    views = [view for view in timeline.views if view.journal.worker == worker]
    if not views:
        raise InvalidWorker(f"There is no worker {worker!r}. {nearest(worker, workers(timeline))}")
    return views


def is_sharded(timeline: Timeline, names: Sequence[str]) -> bool:
    chiefs = [group[0].infos for group in timeline.attempts.values()]
    return any(name in infos and infos[name].shard for infos in chiefs for name in names)


def rows_with(view: View, names: set[str]) -> Integers:
    layouts = view.journal.layouts
    numbers = [
        number
        for number in view.used_layouts
        if not names.isdisjoint((*layouts[number].scalars, *layouts[number].shaped))
    ]
    return np.flatnonzero(np.isin(view.rows["layout"], numbers))


def steps_with(timeline: Timeline, names: set[str], worker: str | None = None) -> Array:
    """A mask over the timeline's steps: those that hold any of the names."""
    mask = np.zeros(len(timeline.global_steps), bool)
    for view in views_of(timeline, worker):
        mask[timeline.global_steps.searchsorted(view.global_steps[rows_with(view, names)])] = True
    return mask


def names_in(view: View, rows: Sequence[int] | Array) -> set[str]:
    layouts = map(view.journal.layouts.__getitem__, np.unique(view.rows["layout"][rows]).tolist())
    return {name for layout in layouts for name in (*layout.scalars, *layout.shaped)}


def steps(timeline: Timeline, global_steps: Integers, worker: str | None) -> Iterator[Step]:
    """One worker's steps as stored; with no worker, the chief's, with shards put together."""
    views = views_of(timeline, worker)
    if worker is not None:
        return itertools.chain.from_iterable(read_steps(view, global_steps) for view in views)
    readers = []
    needs_all = is_sharded(timeline, list(timeline.infos))
    for view in views:
        readers.append(read_steps(view, global_steps))
        if not needs_all:
            global_steps = global_steps[~np.isin(global_steps, view.global_steps)]
    merged = heapq.merge(*readers, key=lambda step: step.global_step)
    groups = itertools.groupby(merged, key=lambda step: step.global_step)
    return (assemble(list(group)) for _, group in groups)


def table(
    timeline: Timeline,
    names: Sequence[str],
    columns: Sequence[str],
    mask: Array,
    worker: str | None,
) -> tuple[Integers, Floats, Array]:
    """Statistics at the masked steps that have any: their places, values, and which are known.

    Values are indexed by step, name and column, and are NaN where unknown.
    """
    views = views_of(timeline, worker)
    holding = {view: rows_with(view, set(names)) for view in views}
    held = np.zeros_like(mask)
    for view, rows in holding.items():
        held[timeline.global_steps.searchsorted(view.global_steps[rows])] = True
    places = np.flatnonzero(mask & held)
    wanted = timeline.global_steps[places]
    result = _Table(wanted, names, columns)
    if worker is None and is_sharded(timeline, names):
        for step in steps(timeline, wanted, None):
            result.add_step(step)
    else:
        for view, rows in holding.items():
            unfilled = wanted[~result.known.any(axis=1)]
            result.add_rows(view, rows[np.isin(view.global_steps[rows], unfilled)])
    kept = result.known.any(axis=1)
    if kept.all():
        return places, result.values, result.known
    return places[kept], result.values[kept], result.known[kept]


class _Table:
    """Fills a table layout by layout, so that a long run costs little Python for each step."""

    def __init__(
        self, global_steps: Integers, names: Sequence[str], columns: Sequence[str]
    ) -> None:
        self.values = np.full((len(global_steps), len(names), len(columns)), np.nan)
        self.known = np.zeros((len(global_steps), len(names)), bool)
        self._global_steps = global_steps
        self._names = names
        self._slots = {name: slot for slot, name in enumerate(names)}
        self._columns = columns

    def add_step(self, step: Step) -> None:
        found, values = step.table(self._names, self._columns)
        at = self._global_steps.searchsorted(step.global_step), [self._slots[x] for x in found]
        self.values[at], self.known[at] = values, True

    def add_rows(self, view: View, rows: Integers) -> None:
        numbers = view.rows["layout"][rows]
        with_blocks, slow = [], []
        for number in np.unique(numbers).tolist():
            layout = view.journal.layouts[number]
            self._add_scalars(view, layout, rows[numbers == number])
            measured = {x for names, _ in layout.blocks for x in names if x in self._slots}
            if measured:
                with_blocks.append(number)
            if any(name in self._slots for name in layout.whole) or measured:
                slow.append(number)
        self._add_blocks(view, rows[np.isin(numbers, with_blocks)])
        # What needs a shape or a whole tensor goes the slow way.
        for number in slow:
            layout = view.journal.layouts[number]
            slots = [self._slots[name] for name in layout.shaped if name in self._slots]
            global_steps = view.global_steps[rows[numbers == number]]
            filled = self.known[self._global_steps.searchsorted(global_steps)][:, slots].all(axis=1)
            for step in read_steps(view, global_steps[~filled]):
                self.add_step(step)

    def _add_scalars(self, view: View, layout: Layout, rows: Integers) -> None:
        places = self._global_steps.searchsorted(view.global_steps[rows])
        starts = view.journal.scalar_starts[rows]
        for offset, name in enumerate(layout.scalars):
            if name in self._slots:
                values = view.journal.scalars[starts + offset]
                self._fill((places, self._slots[name]), statistics.of_numbers(values))

    def _add_blocks(self, view: View, rows: Integers) -> None:
        picks: dict[tuple[int, int], tuple[Array, Array]] = {}
        places = self._global_steps.searchsorted(view.global_steps[rows]).tolist()
        numbers = view.rows["layout"][rows].tolist()
        details = view.journal.details(rows.tolist())
        for place, number, detail in zip(places, numbers, details, strict=True):
            for index, block in enumerate(detail.blocks):
                if (number, index) not in picks:
                    pairs = [
                        (i, self._slots[x]) for i, x in enumerate(block.names) if x in self._slots
                    ]
                    sources, slots = np.array(pairs, int).reshape(-1, 2).T
                    picks[number, index] = sources, slots
                sources, slots = picks[number, index]
                if len(slots):
                    known = dict(zip(block.columns, block.values[sources].T, strict=True))
                    self._fill((place, slots), known)

    def _fill(self, at: tuple[Array | int, Array | int], known: dict[str, Array]) -> None:
        derived = [statistics.derive(column, known) for column in self._columns]
        if all(values is not None for values in derived):
            self.values[at], self.known[at] = np.array(derived).T, True
