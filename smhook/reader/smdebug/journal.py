"""One worker's saved steps as a journal."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from google.protobuf.message import DecodeError

from smhook.exceptions import DamagedData, TensorUnavailableForStep
from smhook.format.index import ROW
from smhook.format.records import MALFORMED, Detail, Layout
from smhook.reader.journal import Journal
from smhook.reader.smdebug import records
from smhook.reader.smdebug.records import Place
from smhook.reader.smdebug.steps import SavedStep
from smhook.storage import Store
from smhook.values.info import UNKNOWN_SHAPE, Spec
from smhook.values.statistics import Array
from smhook.values.step import Block

_ROWS_AT_ONCE = 32


class SmdebugJournal(Journal):
    """It never changes: when more steps arrive, in any order, a new one is made."""

    def __init__(self, store: Store, worker: str, steps: Mapping[int, SavedStep]) -> None:
        super().__init__(f"smdebug-{worker}", 0, worker)
        self._store = store
        self._steps = [steps[number] for number in sorted(steps)]
        numbers: dict[Layout, int] = {}
        self.rows = np.zeros(len(steps), ROW)
        self.rows["global_step"] = sorted(steps)
        self.rows["mode"] = [step.mode.value for step in self._steps]
        self.rows["mode_step"] = [step.mode_step for step in self._steps]
        self.rows["wall_time"] = [step.wall_time for step in self._steps]
        self.rows["layout"] = [numbers.setdefault(_layout(x), len(numbers)) for x in self._steps]
        self.layouts = dict(enumerate(numbers))
        counts = np.array([len(step.numbers) for step in self._steps], np.int64)
        self.scalar_starts = np.cumsum(counts) - counts
        self.scalars = np.array([x for step in self._steps for x, _ in step.numbers.values()])
        self.last_written = float(self.rows["wall_time"].max(initial=0))

    def details(self, rows: Sequence[int]) -> Iterator[Detail]:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            yield from self._read_details(rows[start : start + _ROWS_AT_ONCE])

    def tensor(self, row: int, name: str) -> Array:
        place = self._steps[row].whole[name]
        try:
            return records.parse(self._store.read(*place), name)
        except FileNotFoundError:
            url = self._store.url_of(place.path)
            raise TensorUnavailableForStep(f"{name} is gone: {url} was removed.") from None
        except MALFORMED as error:
            raise self._damaged(name, place, error) from None

    def _read_details(self, rows: Sequence[int]) -> Iterator[Detail]:
        unread = [step for row in rows if (step := self._steps[row]).detail is None]
        wanted = [_head(name, place) for step in unread for name, place in step.whole.items()]
        wanted += [x for step in unread for each in step.reductions.values() for x in each.values()]
        data = records.read_places(self._store, wanted)
        for row in rows:
            step = self._steps[row]
            step.detail = step.detail or self._detail(step, self.layout(row), data)
            yield step.detail

    def _detail(self, step: SavedStep, layout: Layout, data: Mapping[Place, memoryview]) -> Detail:
        specs = {
            name: Spec("unknown", step.shapes.get(name, UNKNOWN_SHAPE)) for name in layout.shaped
        }
        blocks = []
        try:
            for names, columns in layout.blocks:
                values = np.empty((len(names), len(columns)))
                for (row, column), _ in np.ndenumerate(values):
                    name = names[row]
                    place = step.reductions[name][columns[column]]
                    tag = f"smdebug/reductions/{columns[column]}/{name}"
                    number = records.parse(data[place], tag)
                    values[row, column] = number.item() if number.size == 1 else math.nan
                    specs[name] = specs[name]._replace(dtype=number.dtype.name)
                blocks.append(Block(names, columns, values))
            for name, place in step.whole.items():
                specs[name] = records.spec_of(data[_head(name, place)])
        except (*MALFORMED, DecodeError) as error:
            raise self._damaged(name, place, error) from None
        return Detail(blocks, [specs[name] for name in layout.shaped])

    def _damaged(self, name: str, place: Place, error: Exception) -> DamagedData:
        return DamagedData(f"{name}, in {place.describe(self._store)}, is damaged: {error}.")


def _head(name: str, place: Place) -> Place:
    return place._replace(end=min(place.end, place.start + records.head_bytes(name)))


def _layout(step: SavedStep) -> Layout:
    blocks: dict[tuple[tuple[str, ...], bool], list[str]] = {}
    for name in step.names:
        is_whole = name in step.whole or name in step.numbers
        if name in step.reductions or (name in step.shapes and not is_whole):
            # Statistics that follow from a size are worked out for a whole block, or not at all.
            key = tuple(step.reductions.get(name, ())), is_whole or name in step.shapes
            blocks.setdefault(key, []).append(name)
    return Layout(
        tuple(step.numbers),
        tuple(spec for _, spec in step.numbers.values()),
        tuple((tuple(names), columns) for (columns, _), names in blocks.items()),
        tuple(step.whole),
    )
