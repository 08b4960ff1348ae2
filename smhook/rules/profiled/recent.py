"""The bases of the profiler's rules, and of those that judge the times of recent steps."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from smhook.config import checks
from smhook.model.mode import Mode
from smhook.profiler.reading import Timing, Timings
from smhook.rules.finding import Finding
from smhook.rules.parameters import Count
from smhook.rules.rule import Rule
from smhook.values.info import Kind
from smhook.values.statistics import Floats
from smhook.values.step import Step

#: The rules' `needs` end with this.
FROM_PROFILE = "recorded with profile=True"


class ProfileRule(Rule):
    reads = (Kind.TIMING,)
    all_workers = True


@dataclass
class RecentSteps(ProfileRule):
    """Judges each worker's last `window` steps whenever that many have passed, and at the end.

    A job is judged by its training steps, or, if it has none, by the others. Steps that say
    nothing of its usual pace are left out: the first, and those in a profiling window.
    """

    least_steps: ClassVar[int] = 4

    window: Count = 500

    def __post_init__(self) -> None:
        checks.whole_number(f"{self.name}.window", self.window, self.least_steps)

    def start(self) -> None:
        self._timings = Timings()
        self._recent: dict[str, deque[Timing]] = {}
        self._counts: Counter[str] = Counter()
        self._trains = False

    def observe(self, step: Step) -> Iterator[Finding]:
        for timing in self._timings.add(step):
            worker, is_training = timing.place.worker, timing.place.mode is Mode.TRAIN
            if is_training and not self._trains:
                self._trains, self._recent = True, {}
            if is_training is not self._trains:
                continue
            if worker not in self._recent:
                self._recent[worker], self._counts[worker] = deque(maxlen=self.window), 0
            elif not timing.in_window:
                if self._counts[worker] == self.window:
                    self._counts.clear()
                    yield from self.conclude()
                self._recent[worker].append(timing)
                self._counts[worker] += 1

    def conclude(self) -> Iterable[Finding]:
        recent = {
            worker: list(timings)
            for worker, timings in self._recent.items()
            if len(timings) >= self.least_steps
        }
        return list(self.judge(recent)) if recent else []

    def judge(self, recent: Mapping[str, Sequence[Timing]]) -> Iterable[Finding]:
        """The findings, the worst first."""
        raise NotImplementedError


def seconds_of(timings: Sequence[Timing]) -> Floats:
    """A row for each step: its phases, and last the part of `other` just before the update."""
    return np.array([timing.seconds for timing in timings])
