"""Ranks that stand still: where each is, and which of them the others wait for."""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from smhook.model.mode import Mode
from smhook.profiler.reading import duration
from smhook.reader.stalls import Stall
from smhook.rules.finding import Finding, Severity

PHASES = {
    "loader": "in its data loader",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "in the update",
}
_MOST_RANKS_NAMED, _MOST_GROUPS_TOLD, _MOST_RANKS = 4, 4, 1 << 20


def some_of(workers: Sequence[str]) -> str:
    more = len(workers) - _MOST_RANKS_NAMED
    return ", ".join(workers[:_MOST_RANKS_NAMED]) + f" and {more} more" * (more > 0)


@dataclass
class Group:
    """Ranks at one place. The first speaks for them."""

    stalls: list[Stall]
    is_suspect: bool = False

    @property
    def first(self) -> Stall:
        return self.stalls[0]

    @property
    def names(self) -> str:
        return some_of([x.worker for x in self.stalls])

    def __str__(self) -> str:
        first, is_one = self.first, len(self.stalls) == 1
        verb = ("waits" if is_one else "wait") if first.waits else ("is" if is_one else "are")
        doing = {"busy": " busy", "paused": " paused"}.get(first.activity, "") * (not first.waits)
        phase = f" {PHASES[first.phase]}" if first.phase in PHASES else ""
        line = f"{',' * bool(phase)} in {first.line}" if first.line else " outside Python"
        if first.has_left_loop:
            step = f", past the training loop, after {first.trained} steps"
        elif first.is_in_step:
            step = f", during {first.mode} step {first.step}"
        else:
            step = f", and never began step {first.trained}" * (first.phase in (None, "loader"))
        collective = "".join(f" ({x})" for x in first.collectives[:1] if first.waits)
        return f"{self.names} {verb}{doing}{phase}{line}{step}{collective}"


class Hang:
    """What the ranks of one attempt have stored. It may yet prove to be a pause."""

    def __init__(self, stalls: Sequence[Stall]) -> None:
        self.stalls = stalls
        #: Since when no rank has moved on.
        self.since = max(x.since for x in stalls)
        heard, ranks = {x.rank for x in stalls}, range(min(stalls[0].world_size, _MOST_RANKS))
        #: Those that stored nothing.
        self.silent = [f"worker_{rank}" for rank in ranks if rank not in heard]
        self.waiting = [x for x in stalls if x.waits]
        by_place: dict[object, Group] = {}
        for x in stalls:
            place = (x.waits, x.activity * (not x.waits), _progress(x), x.phase, x.line)
            by_place.setdefault(place, Group([])).stalls.append(x)
        for group in self._suspects(list(by_place.values())):
            group.is_suspect = True
        #: The suspects first, and of those the furthest behind.
        self.groups = sorted(
            by_place.values(), key=lambda x: (not x.is_suspect, _progress(x.first), len(x.stalls))
        )
        self.suspects = [x for group in self.groups if group.is_suspect for x in group.stalls]

    @property
    def awaited(self) -> list[str]:
        """The workers that others wait for, if that can be told."""
        return ([x.worker for x in self.suspects] or self.silent) if self.waiting else []

    def finding(self, rule: str, severity: Severity, opening: str, ending: str = "") -> Finding:
        """It is at the step that the furthest rank is in, or has last finished."""
        at = max(self.stalls, key=_progress)
        worker = (self.awaited or [self.groups[0].first.worker])[0]
        place = (Mode[at.mode], at.step, at.global_step, worker, None, None)
        message = " ".join(filter(None, [opening, *self._sentences(), ending]))
        return Finding(rule, severity, *place, message, self._advice())

    def _suspects(self, groups: list[Group]) -> Iterable[Group]:
        """Those that do not wait. If all do, those that are behind, or else the odd ones out."""
        if free := [x for x in groups if not x.first.waits]:
            return free
        if self.silent:
            return []
        behind, fewest = min(_progress(x.first) for x in groups), min(len(x.stalls) for x in groups)
        laggards = [x for x in groups if _progress(x.first) == behind]
        for odd in (laggards, [x for x in groups if len(x.stalls) == fewest]):
            if len(odd) < len(groups):
                return odd
        return []

    def _sentences(self) -> Iterable[str]:
        done, usual = min(x.trained for x in self.stalls), self.stalls[0].usual
        clock = time.strftime("%H:%M:%S UTC", time.gmtime(min(max(self.since, 0), 1e10)))
        last = f"since step {done - 1}, at {clock}" if done else f"at all, since {clock}"
        pace = f"; one usually takes {duration(usual)}" if usual else ""
        yield f"No training step has ended {last}{pace}."
        if awaited := self.awaited:
            yield f"The others wait for {some_of(awaited)}."
        elif self.waiting:
            yield "Every rank waits in a collective."
        yield from (f"{group}." for group in itertools.islice(self.groups, _MOST_GROUPS_TOLD))
        if rest := [x.worker for group in self.groups[_MOST_GROUPS_TOLD:] for x in group.stalls]:
            yield f"Elsewhere: {some_of(rest)}."
        if self.silent:
            yield f"No stack came from {some_of(self.silent)}."

    def _advice(self) -> str:
        if self.waiting and not self.suspects and self.silent:
            return (
                "A rank stores no stack if it is gone, is frozen, has no hook or is still taking "
                "steps. Look at its machine and its log; `py-spy dump` shows where it is."
            )
        suspect = self.groups[0].first
        is_early = suspect.has_left_loop and not all(x.has_left_loop for x in self.waiting)
        if suspect.waits or is_early:
            return (
                "See that all ranks have as many batches, and call the same collectives in the "
                "same order. If they do, look at the network."
            )
        if self.waiting and suspect.activity != "idle":
            return "If that work needs so long, give the process group a longer timeout."
        return "Look at what that line waits for: a mount, a socket, a lock or a loader's worker."


def _progress(stall: Stall) -> tuple[int, bool]:
    return stall.trained, stall.is_in_step
