"""The course of the training loss."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from smhook.model.info import Kind
from smhook.model.mode import Mode
from smhook.model.step import Step
from smhook.probes import names
from smhook.rules.context import RateJump, place_of
from smhook.rules.curves import per_example
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount, Count, Names, Pattern
from smhook.rules.rule import Rule
from smhook.rules.table import is_chosen

_MOST_POINTS = 512
_FEWEST_POINTS = 10
_FEWEST_STEPS = 50  # of minibatches; a booster's metric has no noise to wait out
_SURE = 3.0  # standard errors


class _Series:
    """A series of any length in bounded memory: neighbours are averaged as it grows."""

    def __init__(self) -> None:
        self.first: list[float] = []
        self.points: list[float] = []
        self.count = 0
        self.width = 1
        self._sum = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        if self.count <= 16:
            self.first.append(value)
        self._sum += value
        if self.count % self.width == 0:
            points = self.points
            points.append(self._sum / self.width)
            self._sum = 0.0
            if len(points) == _MOST_POINTS:
                self.points = [(a + b) / 2 for a, b in zip(points[::2], points[1::2], strict=True)]
                self.width *= 2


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
        self._series = _Series()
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
        series, context = self._series, self.context
        if series.count < min(_FEWEST_POINTS, self.num_steps + 1, 3 + self.num_steps // 30):
            return None
        self.has_data = True
        if self._is_plain and (
            context.is_a_game or context.looks_trained or context.beats_guessing
        ):
            return None
        points = np.array(series.points)
        span = max(len(points) // 4, 1)
        late, before = points[-span:].mean(), points[-2 * span : -span].mean()
        # The noise of one step, from differences, which a trend does not inflate.
        noise = math.sqrt(np.square(np.diff(points[-2 * span :])).mean() / 2 * series.width)
        count = span * series.width
        starts = [
            (np.mean(series.first[:n]), len(series.first[:n])) for n in (1, 4, 16) if n < count
        ]
        starts.append((points[:span].mean(), count))

        def has_fallen(start: Any, size: int) -> bool:
            error = noise * math.sqrt(1 / size + 1 / count)
            return bool(start - late > max(self.diff_percent / 100 * abs(start), _SURE * error))

        name = self._name or context.training_name
        where = f"after {step.mode_step - first.mode_step + 1} steps"
        # Wrong labels are slowly memorised, so the loss may creep down while accuracy stays.
        reach = min(0.03 * context.chance, 0.08 if context.beats_guessing is False else 0.02)
        is_creeping = context.beats_guessing is False or not has_fallen(before, count)
        is_guessing = -reach < late / context.chance - 1 < 0.04 and noise < 0.1 * late
        if is_guessing and is_creeping and self._is_plain:
            guess = f"that of guessing among {math.exp(context.chance):.0f} classes"
            message = f"{name} has settled at {late:.3g} {where}, which is {guess}."
        elif late < min(1.5 * before, -1e3 * max(abs(series.first[0]), 1)):
            message = f"{name} falls without bound, to {late:.3g} {where}: is its sign wrong?"
        elif any(has_fallen(*start) for start in starts) or (context.resumed and self._is_plain):
            return None
        elif late - starts[0][0] > max(self.increase_threshold_percent / 100 * abs(late), 0):
            message = f"{name} has risen from {starts[0][0]:.3g} to {late:.3g} {where}."
        elif starts[-1][0] - late + noise * math.sqrt(2 / count) > 0.2 * abs(late):
            return None  # so noisy that a real fall could be hidden
        else:
            message = f"{name} began at {starts[-1][0]:.4g} and is {late:.4g} {where}."
        advice = "Check that labels match their inputs, try a learning rate ten times higher and "
        return self.finding(step, message, advice + "lower, and try to fit one batch.", tensor=name)


@dataclass(kw_only=True, eq=False)
class LossSpike(Rule):
    """The loss jumps far beyond its usual noise, and undoes much of the training."""

    threshold: Amount = 3.0
    min_steps: Count = 16

    needs = "a training loss over 16 steps"
    reads = (Kind.LOSS, Kind.METRIC)
    explains = (
        *("weight_update_ratio", "dead_relu", "saturated_activation", "vanishing_gradient"),
        *("all_zero", "loss_not_decreasing", "overtraining", "confusion"),
    )

    #: A spike can take some steps to build, so the latest are kept out of what is usual. It is
    #: reported as many steps later, once it is clear that it did not end in a NaN.
    _LAG = 6
    _FORGET = 0.995

    def start(self) -> None:
        self._recent: deque[float] = deque()
        self._count = 0
        self._level = self._rise = self._jitter = self._left = self._norm = 0.0
        self._spike: tuple[Step, float, float, str] | None = None
        self._peak = 0.0
        self._report_at = 0

    def observe(self, step: Step) -> Finding | None:
        loss = self.context.training_loss
        if loss is None:
            return None
        self._count += 1
        self._recent.append(loss)
        if self._count == 1:
            self._level = self._left = loss
        elif self._count > self._LAG:
            before, self._left = self._left, self._recent.popleft()
            rise = self._left - self._level
            self._level += 0.25 * rise
            self._jitter += 0.1 * (abs(self._left - before) - self._jitter)
            self._rise = max(rise, self._rise * self._FORGET, self._jitter)
        if self._spike is not None:
            self._peak = max(self._peak, loss)
            return self.conclude() if self._count >= self._report_at else None
        if self._count >= self.min_steps:
            self.has_data = True
            if loss - self._level > self.threshold * self._rise and self._is_large(step, loss):
                self._spike = (place_of(step), self._level, self._rise, self._circumstances(step))
                self._peak, self._report_at = loss, self._count + self._LAG
        self._norm = step.scalars.get(names.GRADIENT_NORM, 0.0)
        return None

    def _rate_jump(self, step: Step) -> RateJump | None:
        jump = self.context.rate_jump
        return jump if jump and step.mode_step - jump.step <= 4 * self._LAG else None

    def _circumstances(self, step: Step) -> str:
        text = ""
        if (norm := step.scalars.get(names.GRADIENT_NORM)) is not None:
            text += f" The gradient norm went from {self._norm:.3g} to {norm:.3g}."
        if jump := self._rate_jump(step):
            text += f" At step {jump.step} the learning rate had jumped from {jump.before:.2g} to "
            text += f"{jump.after:.2g}."
        return text

    def _is_large(self, step: Step, loss: float) -> bool:
        """One hard example can multiply a small loss, so measure against the untrained one."""
        context, level = self.context, self._level
        untrained, jump = context.untrained_loss, loss - level
        if jump < 0.5 * abs(level):
            return False
        is_smooth = self._rise < 0.25 * abs(level) and jump > 10 * self._jitter
        rate_jump = self._rate_jump(step)
        if is_smooth and not context.is_a_game and not (rate_jump and rate_jump.is_restart):
            return jump > 0.3 * abs(untrained - level)
        return jump > 1.25 * untrained

    def conclude(self) -> Finding | None:
        if self._spike is None:
            return None
        (step, level, rise, change), self._spike = self._spike, None
        name = self.context.training_name
        return self.finding(
            step,
            f"{name} jumped from about {level:.3g} to {self._peak:.3g}; before, it rose by at "
            f"most {rise:.2g}.{change}",
            "Look at this step's batch and learning rate. Clip the gradients, or resume from "
            "before it with a lower rate.",
            tensor=name,
        )
