"""Renumbering a journal: a worker's steps on the chief's axis, an attempt's after late ones.

Global steps count all modes, so they drift apart when, say, only the chief evaluates. A step's
mode and its number within that mode mean the same on every worker.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from smhook.format.records import Detail
from smhook.model.mode import Mode
from smhook.reader.journal import Integers, Journal
from smhook.values.position import Position
from smhook.values.statistics import Array, Floats
from smhook.values.step import Note


def aligned(journal: Journal, chief: Journal) -> Journal:
    """The journal itself, unless it numbers some step differently from the chief."""
    own, lead = journal.rows, chief.rows
    shared = min(len(own), len(lead))
    columns = ("global_step", "mode", "mode_step")
    if all(np.array_equal(own[name][:shared], lead[name][:shared]) for name in columns):
        return journal
    numbers, is_matched = _on_axis_of(chief, own)
    at = lead["global_step"].searchsorted(own["global_step"]).clip(max=len(lead) - 1)
    is_taken = lead["global_step"][at] == own["global_step"]
    if not np.where(is_matched, numbers != own["global_step"], is_taken).any():
        return journal
    return _Aligned(journal, numbers, is_matched)


def _on_axis_of(chief: Journal, rows: Array) -> tuple[Integers, Array]:
    """Each row's global step as the chief counts, and whether the chief saved that step too."""
    taken = np.unique(chief.rows["global_step"])
    free_before = taken - np.arange(len(taken))
    start = chief.header.start if chief.header else chief.progress
    numbers = np.full(len(rows), -1, np.int64)
    is_matched = np.zeros(len(rows), bool)
    for mode in Mode:
        saved = chief.rows[chief.rows["mode"] == mode.value]
        # The step before the attempt's first serves as an anchor too.
        anchor_steps = np.append(start.mode_steps[mode] - 1, saved["mode_step"])
        anchors = np.append(start.global_step - 1, saved["global_step"])
        reached = max(chief.progress.mode_steps[mode], anchor_steps[-1] + 1)
        steps = rows["mode_step"]
        places = np.flatnonzero((rows["mode"] == mode.value) & (anchor_steps[0] < steps))
        places = places[steps[places] < reached]
        before = anchor_steps.searchsorted(steps[places], "right") - 1
        distance, anchor = steps[places] - anchor_steps[before], anchors[before]
        # A step that the chief ran without saving gets one of the numbers that it left free.
        nth_free = anchor - taken.searchsorted(anchor, "right") + distance
        free = nth_free + free_before.searchsorted(nth_free, "right")
        numbers[places] = np.where(distance == 0, anchor, free)
        is_matched[places] = distance == 0
    # What the chief has not run, or not yet, comes after all that it has.
    beyond = np.flatnonzero(numbers < 0)
    order = np.unique(rows["global_step"][beyond], return_inverse=True)[1]
    numbers[beyond] = max(chief.passed, int(numbers.max()) + 1) + order
    return numbers, is_matched


class _Renumbered(Journal):
    """A copy of a journal's rows, in this order, whose numbers may be changed."""

    def __init__(self, journal: Journal, order: Integers) -> None:
        vars(self).update(vars(journal))
        self._journal, self._order = journal, order
        self.rows = journal.rows[order]
        self.scalar_starts = journal.scalar_starts[order]

    def details(self, rows: Sequence[int]) -> Iterator[Detail]:
        return self._journal.details(self._order[rows].tolist())

    def statistics(self, rows: Integers) -> Iterator[tuple[Integers, Floats]]:
        renumbered = np.argsort(self._order)
        for own, values in self._journal.statistics(self._order[rows]):
            yield renumbered[own], values

    def tensor(self, row: int, name: str) -> Array:
        return self._journal.tensor(int(self._order[row]), name)

    def evicted(self) -> Array:
        return self._journal.evicted()[self._order]

    def is_evicted(self, row: int) -> bool:
        return self._journal.is_evicted(int(self._order[row]))

    def attachment(self, name: str) -> bytes:
        return self._journal.attachment(name)


class Postponed(_Renumbered):
    """A journal with all its steps later by these counts."""

    def __init__(self, journal: Journal, by: Position) -> None:
        super().__init__(journal, np.arange(len(journal.rows)))
        self.rows["global_step"] += by.global_step
        for mode, count in by.mode_steps.items():
            self.rows["mode_step"][self.rows["mode"] == mode.value] += count
        self.progress = journal.progress + by
        self.header = journal.header and replace(journal.header, start=journal.header.start + by)
        self.notes = [
            x if x.global_step is None else replace(x, global_step=x.global_step + by.global_step)
            for x in journal.notes
        ]


class _Aligned(_Renumbered):
    def __init__(self, journal: Journal, numbers: Integers, is_matched: Array) -> None:
        super().__init__(journal, np.argsort(numbers, kind="stable"))
        self.rows["global_step"] = numbers[self._order]
        own = journal.rows["global_step"]
        shifts = numbers - own
        self.notes = [_shifted(note, own, shifts) for note in journal.notes]
        in_training = np.flatnonzero(is_matched & (journal.rows["mode"] == Mode.TRAIN.value))
        shift = int(shifts[in_training[-1]]) if len(in_training) else 0
        self._passed = max(0, journal.passed + shift)
        if journal.ending is not None and journal.ending.outcome == "finished":
            self._passed = max(self._passed, int(numbers.max()) + 1)
        self.progress = replace(journal.progress, global_step=journal.progress.global_step + shift)

    @property
    def passed(self) -> int:
        return self._passed


def _shifted(note: Note, steps: Integers, shifts: Integers) -> Note:
    """A note moves as the last step saved before it does."""
    if note.global_step is None or note.global_step < steps[0]:
        return note
    shift = int(shifts[steps.searchsorted(note.global_step, "right") - 1])
    return replace(note, global_step=note.global_step + shift)
