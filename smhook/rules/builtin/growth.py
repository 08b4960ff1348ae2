"""Activations that run away behind a normalisation, where the loss does not show it yet."""

import math
from dataclasses import dataclass

from smhook.rules.builtin.attention import INSTABILITY
from smhook.rules.context import is_training, place_of
from smhook.rules.course import Course
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount
from smhook.rules.rule import NetworkRule
from smhook.rules.table import Table
from smhook.values.info import Kind
from smhook.values.statistics import Array
from smhook.values.step import Step

#: An output is worth more looks from this share of `threshold`, if it is so many times its first.
_WATCHED, _GROWN = 0.03, 10
_FEWEST_LOOKS = 3


@dataclass(kw_only=True, eq=False)
class ActivationGrowth(NetworkRule):
    """A layer's output is large, and grows ever faster while the model's own does not.

    Size alone says nothing: sound pretrained models have outputs in the thousands.
    """

    threshold: Amount = 100.0

    needs = "layers' outputs or their statistics on three training steps"
    explains = INSTABILITY

    def start(self) -> None:
        self._course = Course(self.context)
        #: The look since which each output has grown faster than the run's length.
        self._began: dict[str, Step] = {}
        self._first: dict[str, float] = {}
        self._looks = 0
        self._has_warned = False

    def observe(self, step: Step) -> Finding | None:
        if self._has_warned or not is_training(step):
            return None
        table, course = self.context.table(step), self._course
        inner = _sizes(table, table.layout.of(Kind.OUTPUT))
        if not inner:
            return None
        ends = [_sizes(table, table.layout.of(kind)) for kind in (Kind.BATCH, Kind.PREDICTION)]
        self._looks += 1
        self.has_data = self._looks >= _FEWEST_LOOKS
        course.add(step, inner | ends[0] | ends[1])
        large = {name: x for name, x in inner.items() if x >= _WATCHED * self.threshold}
        growing = {name: x for name, x in large.items() if course.outgrows_the_run(name, x)}
        earlier, place = self._began, place_of(step)
        self._began = {name: earlier.get(name, place) for name in growing}
        self.skip_reason = None
        self._first = self._first or inner
        has_grown = (x > _GROWN * self._first.get(name, x) for name, x in large.items())
        if course.is_solved or not (growing or any(has_grown)):
            return None
        course.keep_watch(step, bool(growing))
        # Larger inputs, or larger targets to reach, are a reason to grow.
        given, made = ([course.growth(*each) for each in end.items()] for end in ends)
        reason = max([*given, min(made, default=1.0)])
        for name, size in growing.items():
            is_hidden = reason < math.sqrt(course.growth(name, size))
            if is_hidden and size >= self.threshold and course.runs_away(name, size):
                self.skip_reason = f"no data: {name} is large and grows fast as the run ends"
                if name in earlier and course.is_steady:
                    self._has_warned = True
                    return self._describe(step, name, size)
        return None

    def _describe(self, step: Step, name: str, size: float) -> Finding:
        before = self._course.before
        return self.finding(
            self._began[name],
            f"The root mean square of {name} grew from {before.peaks[name]:.3g} at step "
            f"{before.step} to {size:.3g} at step {step.mode_step}, far faster than the model's "
            f"output, while the loss went from {before.loss:.3g} to {self.context.level:.3g}.",
            "Lower the learning rate or add weight decay. Where a normalisation follows, the loss "
            "does nothing to hold the size back.",
            tensor=name,
        )


def _sizes(table: Table, rows: Array) -> dict[str, float]:
    """In execution order. A lone number is a loss or a count."""
    sizes = table.rms[rows]
    return table.where(rows, (sizes < math.inf) & (table.size[rows] > 1), sizes)
