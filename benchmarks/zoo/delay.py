"""How long a fault that begins in mid-run goes unnamed, and how many looks a run takes."""

from pathlib import Path

import smhook
from smhook.rules import Rule, check

_SETTLED = 25  # steps


class Clock(Rule):
    """Knows the last step of training that the rules have been shown."""

    now = 0

    def observe(self, step):
        if step.mode is smhook.modes.TRAIN:
            self.now = step.mode_step


def found_at(run: Path, rule: str, layer: str | None) -> int | None:
    """The step after which the rule first has its finding. It runs alone, so none hides it."""
    clock, steps = Clock(), []

    def note(finding):
        is_there = any(layer in (None, x.layer) for x in (finding, *finding.consequences))
        if finding.severity != "info" and is_there:
            steps.append(clock.now)

    check(run, [clock, rule], on_finding=note)
    return min(steps, default=None)


def later_looks(run: Path) -> tuple[int, int]:
    """Of the training's steps after its start: how many have statistics, and how many there are."""
    steps = smhook.create_trial(run).iter_steps()
    later = [x for x in steps if x.mode is smhook.modes.TRAIN and x.mode_step > _SETTLED]
    return sum(bool(step.blocks) for step in later), len(later)
