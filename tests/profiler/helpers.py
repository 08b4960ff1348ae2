"""A loop without a framework, which marks its phases as an adapter would."""

import numpy as np
import pytest

import smhook
from smhook.profiler.listener import Profiler
from smhook.profiler.phases import Phase
from smhook.rules import check
from smhook.rules.profiled import RULES
from smhook.values.info import Kind

BALANCED = {"data_wait": 1, "forward": 10, "backward": 20, "optimizer": 4}


class Loop:
    def __init__(self, out_dir, clock=None, **arguments):
        self.hook = smhook.BaseHook(out_dir, **{"profile": True, "strict": True, **arguments})
        self.recorder = self.hook.recorder
        self.profiler = self.recorder.listeners.find(Profiler)
        self._clock = clock

    def spend(self, phase, milliseconds):
        self.profiler.enter(Phase[phase.upper()])
        if self._clock:
            self._clock.sleep(milliseconds)
        self.profiler.enter(Phase.OTHER)

    def step(self, mode=smhook.modes.TRAIN, **milliseconds):
        """As in PyTorch, the batch comes before the step begins, and the step is left open."""
        phases = BALANCED | milliseconds
        if wait := phases.pop("data_wait"):
            self.spend("data_wait", wait)
        self.recorder.begin_step(mode)
        after = phases.pop("other", 0)
        for phase, length in phases.items():
            self.spend(phase, length)
        self.recorder.finish_step()
        self.spend("other", after)

    def run(self, steps, **milliseconds):
        for _ in range(steps):
            self.step(**milliseconds)
        return self

    def plant(self, name, value):
        """Put a made-up reading in the open step."""
        self.recorder.step.capture([self.recorder.declare(name, Kind.TIMING)], [np.array(value)])

    def close(self):
        self.hook.close()
        return smhook.create_trial(self.hook.out_dir)


def milliseconds(trial, phase):
    values = trial.tensor(f"profile/{phase}").values().values()
    return pytest.approx([1000 * float(value) for value in values], abs=1e-6)


def findings(trial, rules=RULES):
    """By rule, consequences included."""
    found = check(trial, rules).findings
    return {each.rule: each for top in found for each in (top, *top.consequences)}


def windows(trial):
    notes = trial.notes("profile_window")
    return [(x.data["section"], x.data["first_step"], x.data["last_step"]) for x in notes]
