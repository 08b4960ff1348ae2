"""A loss that does not fall."""

import math
from dataclasses import dataclass

from smhook.capture.open_step import OpenStep
from smhook.model.mode import Mode
from smhook.rules.context import place_of, turns_to_another_task
from smhook.rules.curves import per_example
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount, Count
from smhook.rules.probe import FedProbe
from smhook.rules.rule import SelectingRule
from smhook.rules.series import Course, Series
from smhook.values import names
from smhook.values.step import Step

_FEWEST_POINTS = 10
_FEWEST_STEPS = 50  # of minibatches; a booster's metric has no noise to wait out
_CRAWLING, _BARELY_MOVED = 3e-5, 0.15  # of the weights' size: in a step, and in all
_COULD_HIDE = 0.2  # with noise that could hide so large a fall, there is no verdict
#: How many times its first size a loss that began below 0, or any loss, falls if it has no bound.
_RUNAWAY, _ANY_RUNAWAY = 20, 1000
_FEWEST_ROUNDS, _FEW_ROWS = 5, 4
_FAR = 10  # times its first value: a metric that has only risen so far is judged at once
_MOST_PARTS = 8.5
_LIKELY = 1.5  # standard errors
_CREEP = 0.035  # of the loss of guessing
_LEAVING = "no data: the loss may only just be leaving that of guessing"
_TRAINED = "the model is trained already, so its loss need not fall"


class MovingLossProbe(FedProbe):
    """Why the loss need not fall. With None it has a fixed teacher or sum, which may change."""

    def __call__(self, step: OpenStep, cause: names.Motion | None) -> None:
        self.note_change(step, names.MOVING_LOSS, cause=cause)


@dataclass(kw_only=True, eq=False)
class LossNotDecreasing(SelectingRule):
    """The loss is no lower than it began, stays at that of guessing, or falls without bound."""

    use_losses_collection: bool = True
    num_steps: Count = 200
    diff_percent: Amount = 2.0
    increase_threshold_percent: Amount = 5.0
    mode: Mode | None = None

    needs = "a training loss over 50 steps"
    explains = ("confusion", "overtraining")

    def start(self) -> None:
        self._series = Series()
        self._first: Step | None = None
        self._name: str | None = None
        self._last: Step | None = None
        self._due = 0
        #: The latest of a booster's rounds while none has lowered its metric, and their count.
        self._rising: tuple[Step | None, int] = (None, 0)
        self._latest = math.nan
        self._is_plain = self.use_losses_collection and not (
            self.is_narrowed or self.mode in (Mode.EVAL, Mode.PREDICT)
        )

    def observe(self, step: Step) -> Finding | None:
        if self._is_plain and self.context.steady_rise:
            self._rising = (place_of(step), self._rising[1] + 1)
            if finding := self._judge_rise(_FAR):
                return finding
        value = self.context.training_loss if self._is_plain else self._chosen_value(step)
        if value is None:
            return None
        if self._first is None or (step.notes and turns_to_another_task(step)):
            self._series = Series()
            self._first, self._due = place_of(step), step.mode_step + self.num_steps
        self._series.add(value)
        self._last, self._latest = step, value
        if self.context.is_warming_up:
            self._due = max(self._due, step.mode_step + self.num_steps // 2)
        if step.mode_step < self._due or self._has_seen_too_few():
            return None
        self._due = step.mode_step + max((step.mode_step - self._first.mode_step) // 4, 1)
        return self._judge(step, self._first)

    def conclude(self) -> Finding | None:
        first, last = self._first, self._last
        return self._judge_rise(1.15) if first is None or last is None else self._judge(last, first)

    def _has_seen_too_few(self) -> bool:
        """A classifier that gets an example or two at a time needs more steps."""
        context = self.context
        is_classifier = self._is_plain and context.chance < math.log(100)
        examples = self._series.count * context.batch_rows
        return is_classifier and examples < _FEW_ROWS * self.num_steps

    def _judge_rise(self, least: float) -> Finding | None:
        """If it is over `least` times its first value. Class weights raise it only a little."""
        context, (step, rounds) = self.context, self._rising
        name = context.training_name or context.validation_name or ""
        if step is None or context.steady_rise is None or rounds < _FEWEST_ROUNDS:
            return None
        first, latest = context.steady_rise
        if latest <= least * first or (least == _FAR and "logloss" in name and latest < 1):
            return None
        return self.finding(
            step,
            f"{name} has risen from {first:.3g} to {latest:.3g}, and none of {rounds} rounds "
            "lowered it. The trees add error, as if the objective's gradient had the wrong sign.",
            "A custom objective returns the loss's derivative, such as prediction - label, and a "
            "positive hessian. Otherwise check that the metric suits the objective, and the rate.",
            tensor=name,
        )

    def _chosen_value(self, step: Step) -> float | None:
        if step.mode is not (self.mode or Mode.TRAIN) and Mode.GLOBAL not in (self.mode, step.mode):
            return None
        if self._name is None:
            chosen = [x for x in step.scalars if self.is_chosen(step.infos[x])]
            if self.use_losses_collection and not self.is_narrowed:
                chosen = [x for x in self.context.curves.choose(step) if x]
            self._name = next(iter(chosen), None)
        if self._name not in step.scalars or not math.isfinite(step.scalars[self._name]):
            return None
        return per_example(step, self._name)

    def _judge(self, step: Step, first: Step) -> Finding | None:
        context = self.context
        if self._series.count < min(_FEWEST_POINTS, self.num_steps + 1):
            return None
        course, steps = Course(self._series), step.mode_step - first.mode_step + 1
        fewest = _FEWEST_POINTS if context.curves.are_metrics else _FEWEST_STEPS
        self.skip_reason = fault = None
        if self._is_plain and context.loss_moves:
            self.skip_reason = context.loss_moves
        elif self._runs_away(course):
            fault = f"has gone from {course.starts[0].mean:.3g} to {self._latest:.3g} and falls "
            fault += "without bound, as if its sign were wrong"
        elif context.is_warming_up:
            self.skip_reason = "the learning rate is still warming up"
        elif steps >= min(fewest, self.num_steps):
            self.has_data, fault = True, self._fault(course)
        if fault is None:
            return None
        if self._is_plain and (finding := self._judge_rise(1.05)):
            return finding
        name = self._name or context.training_name
        advice = context.worded(
            "Check the sign of each term of the loss, and the order and range of its arguments."
            if self._runs_away(course)
            else "Check that targets match their inputs, try a learning rate ten times higher and "
            "lower, and try to fit one batch.",
            trees="Check that labels match their rows and the metric, and the learning rate. In a "
            "custom objective, check the sign of the gradient.",
        )
        return self.finding(step, f"After {steps} steps, {name} {fault}.", advice, tensor=name)

    def _runs_away(self, course: Course) -> bool:
        """A likelihood may go far below 0 too, but it starts above, or slows as it converges."""
        late, before, early = course.late.mean, course.before.mean, course.starts[-1].mean
        if late < min(1.5 * before, -_ANY_RUNAWAY * max(abs(course.starts[0].mean), 1)):
            return True
        # A cross-entropy with its sign flipped is below 0 throughout, and never learns to predict.
        is_negated = self.context.beats_guessing is False and self.context.peak_loss < 0
        if is_negated and course.has_fallen_from(course.starts[-1], 0.1):
            return True
        return self._is_far_below_zero(course) and before - late > 0.75 * (early - late) / 3 > 0

    def _is_far_below_zero(self, course: Course) -> bool:
        first = course.starts[0].mean
        return first < 0 and course.late.mean < _RUNAWAY * min(first, -1)

    def _fault(self, course: Course) -> str | None:
        """What is wrong. If that cannot be told, `skip_reason` says why."""
        context, series, late = self.context, self._series, course.late.mean
        first, early = course.starts[0], course.starts[-1]
        # A booster's metric covers all the data, so no noise and no accuracy excuses such a rise.
        if self._is_plain and context.curves.are_metrics and late > 2 * context.first_loss > 0:
            return f"has risen from {context.first_loss:.3g} to {late:.3g}"
        # At a huge rate a classifier may still beat guessing, and its loss fall from its peak.
        usual = max(context.chance, context.first_loss)
        is_far_above = late > 3 * usual and late - usual > 3 * course.error(first)
        if self._is_plain and is_far_above and usual < _MOST_PARTS * context.chance:
            return f"has risen from {context.first_loss:.3g} to {late:.3g}, far above guessing"
        least = self.diff_percent / 100
        is_trained = self._is_plain and (context.looks_trained or context.beats_guessing)
        has_travelled = not context.pace * series.count < 2 * _BARELY_MOVED
        if self._is_plain and not is_trained and self._is_guessing(course, has_travelled):
            classes = f"{math.exp(context.chance):.0f} classes"
            return f"has settled at {late:.3g}, which is that of guessing among {classes}"
        if self._is_far_below_zero(course) and course.has_fallen_from(course.before, 0.05):
            self.skip_reason = "the loss is far below 0 and still falling, so it may have no bound"
        if any(course.has_fallen_from(start, least) for start in course.starts):
            return None
        # Plain SGD is slow to leave its first plateau, but surely on its way.
        if self._is_plain and not has_travelled and course.has_fallen_from(early, least / 4):
            return None
        # A model that moves at a sane pace, and has not got far yet, is merely slow.
        is_young = _CRAWLING < context.pace < _BARELY_MOVED / series.count
        may_fall = early.mean - late > max(_LIKELY * course.error(early), least * abs(late))
        if is_trained:
            self.skip_reason = _TRAINED
        elif context.resumed and self._is_plain:
            self.skip_reason = "training began before this attempt, and may have converged"
        elif late - first.mean > self.increase_threshold_percent / 100 * abs(late):
            return f"has risen from {first.mean:.3g} to {late:.3g}"
        elif is_young and series.count < self.num_steps and not course.has_risen:
            self.skip_reason = "no data: the weights have moved too little for the loss to fall"
        elif course.fall + course.error(early) > _COULD_HIDE * abs(late) or may_fall:
            self.skip_reason = "no data: the loss is too noisy to tell whether it falls"
        else:
            return f"is {late:.4g}, where it began at {early.mean:.4g}"
        return None

    def _is_guessing(self, course: Course, has_travelled: bool) -> bool:
        chance, is_inaccurate = self.context.chance, self.context.beats_guessing is False
        late, early = course.late.mean, course.starts[-1]
        # Wrong labels are slowly memorised, so the loss may creep down while accuracy stays.
        reach = min(0.03 * chance, 0.08 if is_inaccurate else 0.02)
        if is_inaccurate and 1.5 < early.mean / chance < _MOST_PARTS:
            parts = round(late / chance)  # micro-batches' losses may be added up
            chance *= parts if parts == round(early.mean / chance) else 1
        noise = course.noise * min(self.context.batch_rows / _FEW_ROWS, 1) ** 0.5
        if not (-reach < late / chance - 1 < 0.04 and noise < 0.1 * chance):
            return False
        # Accuracy lags the loss, so it cannot overrule a fall that is more than that creep.
        is_leaving = course.has_fallen_from(course.before, self.diff_percent / 100)
        is_leaving |= course.has_fallen_from(early._replace(mean=min(early.mean, chance)), _CREEP)
        if not has_travelled:
            # A fine-tune never moves far. It differs from a slow start in that no fall goes on.
            fall, doubt = early.mean - late, _LIKELY * course.error(early)
            if course.before.mean - late > fall / 6 and fall > doubt:
                if not course.has_fallen_from(early, 0):
                    self.skip_reason = _LEAVING
                return False
            if not (is_inaccurate or all(abs(x.mean / chance - 1) < 0.1 for x in course.starts)):
                return False
            is_leaving |= late - doubt < (1 - reach) * chance  # noise may hide that it has left
        if is_leaving:
            self.skip_reason = _LEAVING
        return not is_leaving
