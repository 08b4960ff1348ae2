"""Finding steps and series in a timeline."""

import heapq
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from smhook._messages import nearest
from smhook.exceptions import DamagedData, InvalidWorker
from smhook.format.records import Layout
from smhook.reader.journal import Integers
from smhook.reader.listing import Listing
from smhook.reader.shards import assemble
from smhook.reader.steps import read_steps
from smhook.reader.timeline import Timeline, View
from smhook.values import statistics
from smhook.values.statistics import Array, Floats
from smhook.values.step import Step

_MOST_RECORDS_HELD = 16384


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


def rows_with(view: View, names: set[str], listing: Listing | None = None) -> Integers:
    """The rows that hold any of the names, apart from whole tensors that were evicted."""
    as_numbers, as_tensors = [], []
    for number in view.used_layouts:
        layout = listing.layout(view, number) if listing else view.journal.layouts[number]
        measured = (name for block, _ in layout.blocks for name in block)
        if not (names.isdisjoint(layout.scalars) and names.isdisjoint(measured)):
            as_numbers.append(number)
        elif not names.isdisjoint(layout.whole):
            as_tensors.append(number)
    holds = np.isin(view.rows["layout"], as_numbers)
    if as_tensors:
        holds |= np.isin(view.rows["layout"], as_tensors) & ~view.evicted
    return np.flatnonzero(holds)


def steps_with(
    timeline: Timeline, names: set[str], worker: str | None = None, listing: Listing | None = None
) -> Array:
    """A mask over the timeline's steps: those that hold any of the names, or show them."""
    mask = np.zeros(len(timeline.global_steps), bool)
    for view in views_of(timeline, worker):
        rows = rows_with(view, names, listing)
        mask[timeline.global_steps.searchsorted(view.global_steps[rows])] = True
    return mask


def names_in(view: View, rows: Sequence[int] | Array, listing: Listing | None = None) -> set[str]:
    numbers = np.unique(view.rows["layout"][rows]).tolist()
    layouts = (listing.layout(view, x) if listing else view.journal.layouts[x] for x in numbers)
    return {name for layout in layouts for name in layout.names}


def steps(timeline: Timeline, global_steps: Integers, worker: str | None) -> Iterator[Step]:
    """One worker's steps as stored; with no worker, the chief's, with shards put together.

    A step whose record is damaged is passed over with a warning, unless it alone is asked for.
    """
    views = views_of(timeline, worker)
    read = read_steps if len(global_steps) == 1 else _sound_steps
    if worker is not None:
        return itertools.chain.from_iterable(read(view, global_steps) for view in views)
    if is_sharded(timeline, list(timeline.infos)):
        # Each worker's records are held while a batch is put together.
        size = max(16, _MOST_RECORDS_HELD // len(views))
        batches = (global_steps[at : at + size] for at in range(0, len(global_steps), size))
        return itertools.chain.from_iterable(
            _assembled([read(view, batch) for view in views]) for batch in batches
        )
    readers = []
    for view in views:
        if len(global_steps):
            readers.append(read(view, global_steps))
            global_steps = global_steps[~_among(global_steps, view.global_steps)]
    return _assembled(readers)


def _assembled(readers: Sequence[Iterator[Step]]) -> Iterator[Step]:
    merged = heapq.merge(*readers, key=lambda step: step.global_step)
    groups = itertools.groupby(merged, key=lambda step: step.global_step)
    return (assemble(list(group)) for _, group in groups)


def _sound_steps(view: View, global_steps: Integers) -> Iterator[Step]:
    last = -1
    try:
        for step in read_steps(view, global_steps):
            last = step.global_step
            yield step
    except DamagedData:
        rest = global_steps[global_steps > last]
        damaged = view.journal.damaged(np.flatnonzero(_among(view.global_steps, rest)).tolist())
        yield from read_steps(view, rest[~_among(rest, view.global_steps[damaged])])


def _among(steps: Integers, ascending: Integers) -> Array:
    """As np.isin, which would sort both."""
    if not len(ascending):
        return np.zeros(len(steps), bool)
    places = ascending.searchsorted(steps).clip(max=len(ascending) - 1)
    return np.asarray(ascending[places] == steps)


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
            if len(unfilled):
                result.add_rows(view, rows[_among(view.global_steps[rows], unfilled)])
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
        if not len(rows):
            return
        journal, numbers = view.journal, view.rows["layout"][rows]
        order = np.argsort(numbers, kind="stable")
        groups = np.split(rows[order], np.flatnonzero(np.diff(numbers[order])) + 1)
        layouts = [(journal.layout(group[0]), group) for group in groups]
        measured = []
        for layout, group in layouts:
            self._add_scalars(view, layout, group)
            if any(name in self._slots for names, _ in layout.blocks for name in names):
                measured.append(group)
        if measured:
            for group, values in journal.statistics(np.sort(np.concatenate(measured))):
                self._add_blocks(view, journal.layout(group[0]), group, values)
        # What needs a shape or a whole tensor goes the slow way, as does a step in several rows.
        steps = view.global_steps[rows]
        slow = [steps[1:][steps[1:] == steps[:-1]]]
        for layout, group in layouts:
            if slots := [self._slots[name] for name in layout.shaped if name in self._slots]:
                filled = self.known[self._places(view, group)[:, np.newaxis], slots].all(axis=1)
                slow.append(view.global_steps[group[~filled]])
        for step in _sound_steps(view, np.unique(np.concatenate(slow))):
            self.add_step(step)

    def _places(self, view: View, rows: Integers) -> Integers:
        return self._global_steps.searchsorted(view.global_steps[rows])

    def _add_scalars(self, view: View, layout: Layout, rows: Integers) -> None:
        sources, slots = self._picks(layout.scalars)
        if slots:
            values = view.journal.scalars[view.journal.scalar_starts[rows, np.newaxis] + sources]
            known = statistics.of_numbers(values.ravel())
            self._fill(self._places(view, rows), slots, known)

    def _add_blocks(self, view: View, layout: Layout, rows: Integers, values: Floats) -> None:
        places, start = self._places(view, rows), 0
        for names, columns in layout.blocks:
            sources, slots = self._picks(names)
            if slots:
                firsts = start + np.array(sources) * len(columns)
                known = {name: values[:, firsts + at].ravel() for at, name in enumerate(columns)}
                self._fill(places, slots, known)
            start += len(names) * len(columns)

    def _picks(self, names: Sequence[str]) -> tuple[list[int], list[int]]:
        """Where the wanted names are among these, and where in the table."""
        sources = [place for place, name in enumerate(names) if name in self._slots]
        return sources, [self._slots[names[place]] for place in sources]

    def _fill(self, places: Integers, slots: list[int], known: dict[str, Array]) -> None:
        derived = [statistics.derive(column, known) for column in self._columns]
        if all(values is not None for values in derived):
            at = places[:, np.newaxis], slots
            shape = len(places), len(slots), len(derived)
            self.values[at], self.known[at] = np.array(derived).T.reshape(shape), True
