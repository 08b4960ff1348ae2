"""Rows of journals as Step objects."""

import functools
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from smhook.format.records import TIMESTAMP
from smhook.model.mode import Mode
from smhook.reader.journal import Integers
from smhook.reader.timeline import View
from smhook.values.statistics import Array
from smhook.values.step import Note, Step

_BATCH = 4096


class LazyTensors(Mapping[str, Array]):
    """Whole tensors, each read from the store when it is asked for."""

    def __init__(self) -> None:
        self.loaders: dict[str, Callable[[], Array]] = {}

    def __getitem__(self, name: str) -> Array:
        return self.loaders[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self.loaders)

    def __len__(self) -> int:
        return len(self.loaders)


def without(step: Step, names: Container[str]) -> Step:
    """A copy of the step that lacks these tensors. Its `tensors` is a new LazyTensors."""
    tensors = LazyTensors()
    for name in step.tensors:
        if name not in names:
            tensors.loaders[name] = functools.partial(step.tensors.__getitem__, name)
    return replace(
        step,
        specs={name: spec for name, spec in step.specs.items() if name not in names},
        scalars={name: value for name, value in step.scalars.items() if name not in names},
        blocks=[block.without(names) for block in step.blocks],
        tensors=tensors,
    )


def read_steps(view: View, global_steps: Integers) -> Iterator[Step]:
    """Those of the ascending `global_steps` that this view has."""
    notes: dict[int | None, list[Note]] = {}
    for note in view.notes:
        notes.setdefault(note.global_step, []).append(note)
    for batch in range(0, len(global_steps), _BATCH):
        wanted = global_steps[batch : batch + _BATCH]
        first, last = view.global_steps.searchsorted([wanted[0], wanted[-1] + 1]).tolist()
        rows = first + np.flatnonzero(np.isin(view.global_steps[first:last], wanted))
        for step in _read_rows(view, rows.tolist()):
            step.notes = notes.get(step.global_step, [])
            yield step


def _read_rows(view: View, rows: Sequence[int]) -> Iterator[Step]:
    journal, table = view.journal, view.rows[rows]
    columns = (table[name].tolist() for name in ("mode", "mode_step", "wall_time", "layout"))
    details = journal.details(rows)
    starts = journal.scalar_starts[rows].tolist()
    parts = zip(view.global_steps[rows].tolist(), rows, starts, *columns, strict=True)
    for global_step, group in itertools.groupby(parts, key=lambda part: part[0]):
        tensors = LazyTensors()
        step = Step(global_step, Mode.GLOBAL, 0, 0.0, journal.worker, journal.attempt)
        step.infos, step.tensors = journal.infos, tensors
        for _, row, start, mode, mode_step, wall_time, number in group:
            layout, detail = journal.layouts[number], next(details)
            step.mode, step.mode_step, step.wall_time = Mode(mode), mode_step, wall_time
            values = journal.scalars[start : start + len(layout.scalars)].tolist()
            step.scalars.update(zip(layout.scalars, values, strict=True))
            step.specs.update(zip(layout.scalars, layout.scalar_specs, strict=True))
            if detail.specs:
                step.specs.update(zip(layout.shaped, detail.specs, strict=True))
            for block in detail.blocks:
                if block.columns == TIMESTAMP:
                    step.timestamps.update(
                        zip(block.names, block.values[:, 0].tolist(), strict=True)
                    )
                else:
                    step.blocks.append(block)
            asked = layout.asked
            step.asked = None if asked is None else (step.asked or {}) | dict(asked)
            for name in () if journal.is_evicted(row) else layout.whole:
                tensors.loaders[name] = functools.partial(journal.tensor, row, name)
        yield step
