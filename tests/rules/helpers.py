"""Made-up runs, written through a real hook."""

from typing import NamedTuple

import numpy as np

import smhook
from benchmarks.zoo.case import is_right
from smhook.probes import Probes
from smhook.rules import check
from smhook.values.info import Kind

TRAIN, EVAL = smhook.modes.TRAIN, smhook.modes.EVAL
LAYERS = ("fc1", "fc2", "fc3")
#: The schedule of `health` in earlier releases.
EVERY_25 = smhook.SaveConfig(save_interval=25, save_steps=range(10))


class Run:
    """A hook with a three-layer network's tensors, all healthy unless a step says otherwise."""

    def __init__(self, out_dir, **arguments):
        self.out_dir = out_dir
        self.live = []
        self.still = {}
        self.hook = smhook.BaseHook(out_dir, **{"on_finding": self.live.append, **arguments})
        self.recorder = self.hook.recorder
        self.probes = Probes(self.recorder)
        self.random = np.random.default_rng(0)

    def begin(self, loss=None, mode=TRAIN, **signals):
        step = self.recorder.begin_step(mode)
        if loss is not None:
            step.scalar(self.recorder.declare("loss", Kind.LOSS), float(loss))
        for name, value in signals.items():
            step.scalar(self.recorder.declare(name, Kind.SIGNAL), float(value))
        return step

    def losses(self, values, mode=TRAIN):
        for value in values:
            self.begin(value, mode)
        return self

    def put(self, step, name, kind, value, **details):
        step.capture([self.recorder.declare(name, kind, **details)], [np.asarray(value)])

    def normal(self, scale, shape=(16, 16)):
        return self.random.normal(0, scale, shape).astype(np.float32)

    def network(self, step, weights=0.25, gradients=1e-2, updates=1e-3):
        """Each argument is a deviation or an array, or a tuple of those by layer."""
        for order, layer in enumerate(LAYERS):
            name = f"Net_{layer}.weight"
            place = {"layer": layer, "layer_type": "Linear", "order": order}
            for prefix, kind, given in (
                ("", Kind.WEIGHT, weights),
                ("gradient/", Kind.GRADIENT, gradients),
                ("update/", Kind.UPDATE, updates),
            ):
                value = given[order] if isinstance(given, tuple) else given
                update = updates[order] if isinstance(updates, tuple) else updates
                if kind is Kind.WEIGHT and update == 0 and np.isscalar(value):
                    value = self.still.setdefault(name, self.normal(value))
                if value is not None:
                    value = value if isinstance(value, np.ndarray) else self.normal(value)
                    self.put(step, prefix + name, kind, value, **place)

    def train(self, steps, loss=2.0, **tensors):
        for number in range(steps):
            self.network(self.begin(loss(number) if callable(loss) else loss), **tensors)
        return self

    def finish(self):
        """The verdicts afterwards, which must be those that the job reached itself."""
        self.hook.close()
        result = check(self.out_dir, self.recorder.settings.rules)
        live, afterwards = sorted(map(str, self.live)), sorted(map(str, result.findings))
        assert live == afterwards, (live, afterwards)
        return result

    def found(self):
        return [Found(x.rule, x.layer, x.step) for x in self.finish().findings]


class Found(NamedTuple):
    rule: str
    layer: str | None
    step: int


def saving(*collections, every=1):
    save_config = smhook.SaveConfig(save_interval=every)
    return {"include_collections": collections, "save_config": save_config, "health": False}


def falling(steps, noise=0.05, seed=0):
    """A healthy loss, which converges."""
    jitter = np.random.default_rng(seed).lognormal(0, noise, steps)
    return (0.1 + 2.2 * np.exp(-np.arange(steps) / 30)) * jitter


def skipped(result):
    return {each.rule: each.reason for each in result.skipped}


def assert_verdict(cases, name, out_dir):
    """Train a case of the zoo, and check that it gets its one finding, or none."""
    (case,) = [each for each in cases if each.name == name]
    case.run(out_dir, seed=0)
    result = check(out_dir)
    serious = [str(finding) for finding in result.findings if finding.severity != "info"]
    assert is_right(result, case.rule, case.layer) and len(serious) <= 1, serious
