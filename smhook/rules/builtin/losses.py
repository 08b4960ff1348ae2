"""A loss that does not fall."""

import math
from dataclasses import dataclass

from smhook.model.info import Kind
from smhook.model.mode import Mode
from smhook.model.step import Step
from smhook.rules.context import place_of
from smhook.rules.curves import per_example
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount, Count, Names, Pattern
from smhook.rules.rule import Rule
from smhook.rules.series import Course, Series
from smhook.rules.table import is_chosen

_FEWEST_POINTS = 10
_FEWEST_STEPS = 50  # of minibatches; a booster's metric has no noise to wait out
_CRAWLING, _BARELY_MOVED = 3e-5, 0.15  # of the weights' size: in a step, and in all
_COULD_HIDE = 0.2  # with noise that could hide so large a fall, there is no verdict


@dataclass(kw_only=True, eq=False)
class LossNotDecreasing(Rule):
    """The loss is no lower than it began, or has settled at that of guessing."""

    collection_names: Names = ()
    tensor_regex: Pattern | None = None
    use_losses_collection: bool = True
    num_steps: Count = 200
    diff_percent: Amount = 2.0
    increase_threshold_percent: Amount = 5.0
    mode: Mode | None = None

    needs = "a training loss over 50 steps"
    reads = (Kind.LOSS, Kind.METRIC)
    explains = ("confusion", "overtraining")

    def start(self) -> None:
        self._series = Series()
        self._first: Step | None = None
        self._name: str | None = None
        self._last: Step | None = None
        self._due = 0
        self._is_plain = self.use_losses_collection and not (
            self.collection_names or self.tensor_regex or self.mode in (Mode.EVAL, Mode.PREDICT)
        )

    def observe(self, step: Step) -> Finding | None:
        value = self.context.training_loss if self._is_plain else self._chosen_value(step)
        if value is None:
            return None
        if self._first is None:
            self._first, self._due = place_of(step), step.mode_step + self.num_steps
        self._series.add(value)
        self._last = step
        if self.context.is_warming_up:
            self._due = max(self._due, step.mode_step + self.num_steps // 2)
        if step.mode_step < self._due:
            return None
        self._due = step.mode_step + max((step.mode_step - self._first.mode_step) // 4, 1)
        return self._judge(step, self._first)

    def conclude(self) -> Finding | None:
        first, last = self._first, self._last
        if first is None or last is None or self.context.is_warming_up:
            return None
        fewest = _FEWEST_POINTS if self.context.curves.are_metrics else _FEWEST_STEPS
        if last.mode_step - first.mode_step + 1 < min(fewest, self.num_steps):
            return None
        return self._judge(last, first)

    def _chosen_value(self, step: Step) -> float | None:
        if step.mode is not (self.mode or Mode.TRAIN) and Mode.GLOBAL not in (self.mode, step.mode):
            return None
        if self._name is None:
            choice = (self.collection_names, self.tensor_regex)
            chosen = [x for x in step.scalars if is_chosen(step.infos[x], *choice)]
            if self.use_losses_collection and not any(choice):
                chosen = [x for x in self.context.curves.choose(step) if x]
            self._name = next(iter(chosen), None)
        if self._name not in step.scalars or not math.isfinite(step.scalars[self._name]):
            return None
        return per_example(step, self._name)

    def _judge(self, step: Step, first: Step) -> Finding | None:
        context = self.context
        if self._series.count < min(_FEWEST_POINTS, self.num_steps + 1):
            return None
        self.has_data = True
        is_excused = context.is_a_game or context.looks_trained or context.beats_guessing
        fault = None if self._is_plain and is_excused else self._fault(Course(self._series))
        if fault is None:
            return None
        name = self._name or context.training_name
        return self.finding(
            step,
            f"After {step.mode_step - first.mode_step + 1} steps, {name} {fault}.",
            "Check that labels match their inputs, try a learning rate ten times higher and "
            "lower, and try to fit one batch.",
            tensor=name,
        )

    def _fault(self, course: Course) -> str | None:
        context, series, late = self.context, self._series, course.late.mean
        first, early = course.starts[0], course.starts[-1]
        least = self.diff_percent / 100
        # A model that moves at a sane pace, and has not got far yet, is merely slow.
        is_young = _CRAWLING < context.pace < _BARELY_MOVED / series.count
        is_young = is_young and series.count < self.num_steps and not course.has_risen
        has_travelled = not context.pace * series.count < 2 * _BARELY_MOVED
        if self._is_plain and has_travelled and self._is_guessing(course):
            classes = f"{math.exp(context.chance):.0f} classes"
            return f"has settled at {late:.3g}, which is that of guessing among {classes}"
        if late < min(1.5 * course.before.mean, -1e3 * max(abs(first.mean), 1)):
            return f"is {late:.3g} and falls without bound, as if its sign were wrong"
        if any(course.has_fallen_from(start, least) for start in course.starts):
            return None
        # Plain SGD is slow to leave its first plateau, but surely on its way.
        is_default = self._is_plain and self.diff_percent == LossNotDecreasing.diff_percent
        if is_default and not has_travelled and course.has_fallen_from(early, least / 4):
            return None
        if context.resumed and self._is_plain:
            return None
        if late - first.mean > self.increase_threshold_percent / 100 * abs(late):
            return f"has risen from {first.mean:.3g} to {late:.3g}"
        if is_young or early.mean - late + course.error(early) > _COULD_HIDE * abs(late):
            return None
        return f"is {late:.4g}, where it began at {early.mean:.4g}"

    def _is_guessing(self, course: Course) -> bool:
        # Wrong labels are slowly memorised, so the loss may creep down while accuracy stays.
        chance, is_inaccurate = self.context.chance, self.context.beats_guessing is False
        reach = min(0.03 * chance, 0.08 if is_inaccurate else 0.02)
        is_near = -reach < course.late.mean / chance - 1 < 0.04 and course.noise < 0.1 * chance
        is_falling = course.has_fallen_from(course.before, self.diff_percent / 100)
        return is_near and (is_inaccurate or not is_falling)
