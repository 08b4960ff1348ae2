"""Rules about a state that must last before it counts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from smhook.capture.looks import WATCHFUL
from smhook.rules.context import is_extra_look, is_training, place_of
from smhook.rules.finding import Finding, Severity
from smhook.rules.rule import NetworkRule
from smhook.values.info import Kind
from smhook.values.step import Step

_FEWEST_LOOKS = 3
LONG_ENOUGH = 50  # steps


@dataclass(slots=True)
class Streak:
    name: str
    began: Step
    #: The telling number and the learning rate when it began, which is the finding's step.
    first_value: float
    rate: float
    #: The number at the latest look.
    value: float = math.nan
    looks: int = 0
    #: Those of them that prove little, since they may have come on successive steps.
    hasty_looks: int = 0
    steps: int = 0
    is_reported: bool = False


class PersistentRule(NetworkRule, ABC):
    """Reports a tensor that is suspect on `looks` saved training steps in a row.

    Three are enough if they span 50 steps, or are all that the run has. The finding names the
    first of them. Causes are given fewer `looks` than their effects, so that they lead. Until it
    is sure, it asks the job for more looks.
    """

    looks: ClassVar[int]

    def start(self) -> None:
        self.streaks: dict[str, Streak] = {}
        self._looks_so_far = 0
        #: Its later findings go beneath the first, and are not worth more looks.
        self._has_warned = False
        #: Whether the last step has been shown, so that `describe` has nothing to wait for.
        self.is_over = False

    @abstractmethod
    def suspects(self, step: Step) -> Mapping[str, float] | None:
        """The tensors that look wrong, with the telling number; None if the step cannot tell."""

    @abstractmethod
    def describe(self, streak: Streak) -> Finding | None:
        """The finding, or None to wait."""

    def finding_on(
        self, streak: Streak, message: str, advice: str, severity: Severity = "warning"
    ) -> Finding:
        """One at the streak's first step, on its tensor: for a probe, the one that was probed."""
        began, info = streak.began, streak.began.infos.get(streak.name)
        tensor = info.source if info and info.kind is Kind.PROBE else streak.name
        layer = info.layer if info else None
        return self.finding(began, message, advice, severity=severity, tensor=tensor, layer=layer)

    def looks_needed(self) -> int:
        return self.looks

    def is_plain(self, streak: Streak) -> bool:
        """Whether no healthy run passes through this state, so that successive steps prove it."""
        return False

    def observe(self, step: Step) -> Iterator[Finding]:
        suspects = self.suspects(step) if is_training(step) else None
        if suspects is None:
            return
        is_extra = is_extra_look(step)
        self._looks_so_far += 1
        needed = self.looks_needed()
        self.has_data = self._looks_so_far >= min(_FEWEST_LOOKS, needed)
        earlier, self.streaks = self.streaks, self._out_of_sight(step, suspects)
        if not suspects:
            return
        place, rate = place_of(step), self.context.learning_rate
        for name, value in suspects.items():
            streak = self.streaks[name] = earlier.get(name) or Streak(name, place, value, rate)
            streak.looks, streak.value = streak.looks + 1, value
            streak.steps = step.mode_step - streak.began.mode_step
            is_plain = self.is_plain(streak)
            streak.hasty_looks += is_extra and not is_plain
            if streak.looks - streak.hasty_looks >= needed or self._is_long(streak):
                yield from self._report(streak)
            if not (streak.is_reported or self._has_warned or self._is_long(streak)):
                left = LONG_ENOUGH - streak.steps
                wait = left if 0 < left < WATCHFUL else WATCHFUL
                self.context.look_again(step, 1 if is_plain and streak.looks < needed else wait)

    def _out_of_sight(self, step: Step, suspects: Mapping[str, float]) -> dict[str, Streak]:
        """The streaks that a look cannot end, as it has no tensor of their kind."""
        missing = [x for x in self.streaks if x not in suspects and x not in step.specs]
        kinds = {step.infos[name].kind for name in step.specs} if missing else set()
        infos = (step.infos[name] for name in missing if name in step.infos)
        return {x.name: self.streaks[x.name] for x in infos if x.kind not in kinds}

    def conclude(self) -> Iterator[Finding]:
        self.is_over = True
        for streak in self.streaks.values():
            is_throughout = streak.looks == self._looks_so_far >= _FEWEST_LOOKS
            if is_throughout or streak.looks - streak.hasty_looks >= self.looks_needed():
                yield from self._report(streak)
            elif self.has_data and not self._is_long(streak):
                self.skip_reason = (
                    f"no data: {streak.name} looks wrong from step {streak.began.mode_step} on, "
                    "and too few saved steps follow to be sure"
                )

    @staticmethod
    def _is_long(streak: Streak) -> bool:
        return streak.steps >= LONG_ENOUGH and streak.looks >= _FEWEST_LOOKS

    def _report(self, streak: Streak) -> Iterator[Finding]:
        finding = None if streak.is_reported else self.describe(streak)
        if finding is not None:
            streak.is_reported = True
            self._has_warned |= finding.severity != "info"
            yield finding
