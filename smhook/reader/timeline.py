"""One step axis over all workers and attempts of a training."""

import functools
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from smhook.cluster.process import is_alive
from smhook.model.mode import Mode
from smhook.reader.alignment import Postponed, aligned
from smhook.reader.journal import Header, Integers, Journal
from smhook.values.info import TensorInfo
from smhook.values.position import Position
from smhook.values.statistics import Array
from smhook.values.step import Note

#: The first global step to show and the first not to; None for no limit.
Window = tuple[int | None, int | None]

_NEVER = 2**62
#: A job on another machine that wrote nothing for this long is no longer called running.
_SILENT_SECS = 1800


class View:
    """The rows of one journal that no later attempt has superseded."""

    def __init__(self, journal: Journal, superseded_from: int) -> None:
        self.journal = journal
        self.superseded_from = superseded_from
        steps = journal.rows["global_step"]
        self.global_steps: Integers = np.ascontiguousarray(steps[steps < superseded_from])
        self.rows: Array = journal.rows[: len(self.global_steps)]

    def rows_at(self, global_step: int) -> range:
        return range(*self.global_steps.searchsorted([global_step, global_step + 1]).tolist())

    @functools.cached_property
    def used_layouts(self) -> list[int]:
        return list(np.unique(self.rows["layout"]).tolist())

    @functools.cached_property
    def evicted(self) -> Array:
        """Which rows have lost their whole tensors to `max_bytes`."""
        return self.journal.evicted()[: len(self.rows)]

    @functools.cached_property
    def notes(self) -> list[Note]:
        return [x for x in self.journal.notes if (x.global_step or 0) < self.superseded_from]


@dataclass(frozen=True)
class AttemptInfo:
    number: int
    first_step: int
    world_size: int
    #: "running", "finished", "exception", "signal", "stopped", or "unknown" if it just vanished.
    status: str
    detail: str | None
    framework: str
    started: float
    last_written: float
    training: int = 0


class Timeline:
    def __init__(
        self,
        journals: Sequence[Journal],
        only_attempt: int | None,
        window: Window | None = None,
        *,
        chief_alone: bool = False,
    ) -> None:
        """With `chief_alone`, the other workers were not read, and no step waits for them."""
        #: The journals of each attempt, the chief's first.
        self.attempts: dict[int, list[Journal]] = {}
        for journal in sorted(journals, key=_order):
            if journal.header is not None or len(journal.rows):
                self.attempts.setdefault(journal.attempt, []).append(journal)
        self._make_room_for_late_steps()
        for group in self.attempts.values():
            group[1:] = [aligned(journal, group[0]) for journal in group[1:]]
        self.views: list[View] = []
        superseded_from = _NEVER
        for number, group in reversed(self.attempts.items()):
            if only_attempt in (None, number):
                self.views[:0] = [View(journal, superseded_from) for journal in group]
                superseded_from = min(superseded_from, _header(group).start.global_step)
        self.latest = self.attempts[self.views[-1].journal.attempt] if self.views else []
        passed = {n: x[0].passed if chief_alone else _passed(x) for n, x in self.attempts.items()}
        self.global_steps, self.modes, self.mode_steps, self.complete = self._steps(passed)
        first, end = window or (None, None)
        self._listed = (self.global_steps >= (first or 0)) & (
            self.global_steps < (_NEVER if end is None else end)
        )
        #: Every step before this one is either complete or will never be saved.
        self.passed = passed[self.latest[0].attempt] if self.latest else 0

    def _make_room_for_late_steps(self) -> None:
        """An attempt that carried on repeats no step, even if more of the last one arrive later."""
        by = Position()
        for before, group in itertools.pairwise(self.attempts.values()):
            if _header(group).carries_on:
                by = Timeline(before, None).position.lead_over(_header(group).start)
            if by.global_step:
                group[:] = [Postponed(journal, by) for journal in group]

    def _steps(self, passed: dict[int, int]) -> tuple[Integers, Array, Integers, Array]:
        if not self.views:
            empty = np.empty(0, np.int64)
            return empty, empty, empty, empty.astype(bool)
        # Most workers have saved the very steps that the one before them has.
        views = self.views[:1] + [
            view
            for before, view in itertools.pairwise(self.views)
            if not np.array_equal(before.global_steps, view.global_steps)
        ]
        steps, first = np.unique(
            np.concatenate([view.global_steps for view in views]), return_index=True
        )
        complete = [view.global_steps < passed[view.journal.attempt] for view in views]
        return (
            steps,
            np.concatenate([view.rows["mode"] for view in views])[first],
            np.concatenate([view.rows["mode_step"] for view in views])[first],
            np.concatenate(complete)[first],
        )

    @functools.cached_property
    def infos(self) -> dict[str, TensorInfo]:
        """The tensors that some visible step holds, as the newest chief describes them."""
        infos: dict[str, TensorInfo] = {}
        for view in sorted(self.views, key=lambda view: -view.journal.attempt):
            for layout in map(view.journal.layouts.__getitem__, view.used_layouts):
                for name in layout.names:
                    infos.setdefault(name, view.journal.infos[name])
        return infos

    @functools.cached_property
    def _by_mode(self) -> dict[Mode, tuple[Integers, Integers]]:
        by_mode = {Mode.GLOBAL: (self.global_steps, np.arange(len(self.global_steps)))}
        for mode in (Mode.TRAIN, Mode.EVAL, Mode.PREDICT):
            places = np.flatnonzero(self.modes == mode.value)
            places = places[np.argsort(self.mode_steps[places], kind="stable")]
            by_mode[mode] = (self.mode_steps[places], places)
        return by_mode

    def notes(self, kind: str | None) -> list[Note]:
        notes = [x for view in self.views for x in view.notes if kind in (None, x.kind)]
        return sorted(notes, key=lambda note: note.wall_time)

    def place_of(self, step: int, mode: Mode) -> int | None:
        """Where a step, numbered within `mode`, is in this timeline's arrays."""
        steps, places = self._by_mode[mode]
        after = int(steps.searchsorted(step, "right"))
        return int(places[after - 1]) if after and steps[after - 1] == step else None

    def in_mode(self, mode: Mode, incomplete_too: bool = False) -> Array:
        """A mask over the steps."""
        mask: Array = self._listed if incomplete_too else self._listed & self.complete
        return mask if mode is Mode.GLOBAL else mask & (self.modes == mode.value)

    def numbers(self, mode: Mode) -> Integers:
        return self.global_steps if mode is Mode.GLOBAL else self.mode_steps

    def state_is_final(self, step: int, mode: Mode) -> bool:
        """Whether the step is complete, or was passed without being saved."""
        place = self.place_of(step, mode)
        if place is not None:
            return bool(self.complete[place])
        return step < (self.passed if mode is Mode.GLOBAL else self.position.mode_steps[mode])

    @functools.cached_property
    def position(self) -> Position:
        """Just after the last step that every worker committed."""
        if not self.latest:
            return Position()
        known = [_header(self.latest).start]
        known += [x.progress for x in self.latest if x.progress.global_step <= self.passed]
        counts = {mode: max(position.mode_steps[mode] for position in known) for mode in Mode}
        for mode in Mode:
            saved = self.mode_steps[self.complete & (self.modes == mode.value)]
            counts[mode] = max(counts[mode], int(saved.max(initial=-1)) + 1)
        return Position(self.passed, counts)

    def has_ended(self) -> bool:
        """Whether it is certain that the latest attempt shown will write nothing more."""
        if not self.latest:
            return False
        if self.latest is not self.attempts[max(self.attempts)]:
            return True
        return _all_began(self.latest) and all(
            x.ending or _is_alive(x) is False for x in self.latest
        )

    def has_failed(self) -> bool:
        """Whether some worker of the latest attempt shown is known to have been cut short."""
        return any(
            x.ending.outcome != "finished" if x.ending else _is_alive(x) is False
            for x in self.latest
        )

    def describe(self, number: int) -> AttemptInfo:
        group = self.attempts[number]
        header, last_written = _header(group), max(x.last_written for x in group)
        is_recent = number == max(self.attempts) and time.time() - last_written < _SILENT_SECS
        alive = [_is_alive(x) for x in group if x.ending is None]
        status, detail = "unknown" if alive else "finished", None
        if (cause := first_to_fail(group)) and cause.ending:
            status, detail = cause.ending.outcome, cause.ending.detail
        elif any(is_recent if each is None else each for each in alive):
            status = "running"
        elif any(x.kind == "signal" for each in group if not each.ending for x in each.notes):
            status, detail = "signal", "SIGTERM"  # and the script's handler left no time to say so
        return AttemptInfo(
            *(number, header.start.global_step, header.world_size, status, detail),
            *(str(header.framework.get("name", "")), header.wall_time, last_written),
        )


def first_to_fail(group: Sequence[Journal]) -> Journal | None:
    """When one rank fails, its peers raise soon after, or its launcher sends them a signal."""
    failed = {x: x.ending for x in group if x.ending and x.ending.outcome != "finished"}
    return min(
        failed, key=lambda x: (failed[x].outcome == "signal", failed[x].wall_time), default=None
    )


def _order(journal: Journal) -> tuple[int, bool, int, str]:
    is_chief = journal.header is not None and journal.header.chief == journal.worker
    return journal.attempt, not is_chief, len(journal.worker), journal.worker


def _header(group: Sequence[Journal]) -> Header:
    return next((journal.header for journal in group if journal.header), Header())


def _is_alive(journal: Journal) -> bool | None:
    return None if journal.header is None else is_alive(journal.header.process)


def _expected_count(group: Sequence[Journal]) -> int:
    header = _header(group)
    is_sharded = any(info.shard for info in group[0].infos.values())
    return header.world_size if header.all_workers or is_sharded else 1


def _awaited(group: Sequence[Journal]) -> Sequence[Journal]:
    """The journals that a step must be in to be complete. Others hold only notes and timings."""
    if _expected_count(group) > 1:
        return group
    chief = _header(group).chief
    return [journal for journal in group if journal.worker == chief]


def _all_began(group: Sequence[Journal]) -> bool:
    return len({journal.worker for journal in _awaited(group)}) >= max(_expected_count(group), 1)


def _passed(group: Sequence[Journal]) -> int:
    if not _all_began(group):
        return _header(group).start.global_step
    awaited = _awaited(group)
    unfinished = [x.passed for x in awaited if not x.ending or x.ending.outcome != "finished"]
    return min(unfinished, default=max(x.passed for x in awaited))
