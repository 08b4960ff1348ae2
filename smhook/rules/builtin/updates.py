"""Steps that are too long or too short for the weights, and schedules that end too soon."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from smhook.capture.looks import WATCHFUL
from smhook.rules.context import is_training, place_of
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount, Count
from smhook.rules.persistent import LONG_ENOUGH, PersistentRule, Streak
from smhook.rules.rule import NetworkRule
from smhook.rules.table import Layout, Table
from smhook.values import names
from smhook.values.statistics import Array
from smhook.values.step import Step

_SLOW_LOOKS = 11
_LOOKS_FOR_HARM = 10  # to wait for a fall of the loss, if it has not blown up
_COLLAPSED = 1e-4  # of the peak learning rate


@dataclass(kw_only=True, eq=False)
class WeightUpdateRatio(PersistentRule):
    """An update is far too large, or all are far too small, beside the weights."""

    num_steps: Count | None = None
    large_threshold: Amount = 0.5
    small_threshold: Amount = 1e-5
    epsilon: Amount = 1e-9

    needs = "`health`, or whole weights, on three training steps"
    explains = (
        *("dead_relu", "saturated_activation", "vanishing_gradient", "all_zero"),
        *("unchanged_tensor", "loss_spike", "loss_not_decreasing", "confusion"),
        *("attention_collapse", "activation_growth", "router_collapse"),
    )
    looks = 5

    def start(self) -> None:
        super().start()
        self._last_step = -math.inf
        self._floors: tuple[Layout | None, Array] = (None, np.empty(0))
        self._size_before: dict[str, float] = {}
        self._has_moved = False
        self._slow: Streak | None = None

    def suspects(self, step: Step) -> dict[str, float] | None:
        table = self.context.table(step)
        rows = table.layout.matrices
        is_known = table.change[rows] >= 0
        is_due = step.mode_step - self._last_step >= (self.num_steps or 0)
        if not is_known.any() or not is_due or step.scalars.get(names.UPDATE_SKIPPED):
            return None
        self._last_step = step.mode_step
        sizes = np.maximum(table.l2[rows], self._natural_sizes(table)) + self.epsilon
        self._watch_slowness(step, table, rows[is_known], (table.change[rows] / sizes)[is_known])
        # Huge updates make huge weights, so compare with the weights before the first of them.
        if self._size_before:
            named = zip((table.names[row] for row in rows), sizes, strict=True)
            sizes = np.array([self._size_before.get(name, size) for name, size in named])
        ratios = table.change[rows] / sizes
        is_large = ratios > self.large_threshold
        self._size_before = table.where(rows, is_large, sizes)
        return table.where(rows, is_large, ratios)

    def _natural_sizes(self, table: Table) -> Array:
        """About the norms of a usual initialisation: a layer that starts at 0 must move freely."""
        layout = table.layout
        if self._floors[0] is not layout:
            shapes = [layout.spec(row).shape for row in layout.matrices]
            units = [min(shape) if len(shape) == 2 else max(shape) for shape in shapes]
            self._floors = (layout, 0.5 * np.sqrt(units))
        return self._floors[1]

    def describe(self, streak: Streak) -> Finding | None:
        context = self.context
        first, loss = abs(context.first_loss), context.training_loss
        is_running_away = loss is not None and loss > 10 * context.previous_loss > 10 * first
        does_well = context.level < 0.9 * first or context.looks_trained
        has_blown_up = context.peak_loss > 3 * first
        is_harmless = does_well or (streak.looks < _LOOKS_FOR_HARM and not has_blown_up)
        if self.is_over and is_harmless and not does_well:
            self.skip_reason = "no data: too few saved steps to tell whether large updates do harm"
        # A runaway ends in exploding_tensor, which says it better.
        if is_running_away or (is_harmless and not math.isnan(first)):
            return None
        loss_went = f" By step {streak.began.mode_step + streak.steps} the loss had gone from "
        loss_went += f"{first:.3g} up to {context.peak_loss:.3g}."
        return self.finding_on(
            streak,
            f"One update of {streak.name} is {streak.first_value:.2g} times "
            f"the size of the weights; 0.001 to 0.1 is usual.{loss_went if has_blown_up else ''}",
            f"Lower the learning rate{_rate(streak)}, warm it up, or clip the gradients.",
        )

    def _watch_slowness(self, step: Step, table: Table, rows: Array, ratios: Array) -> None:
        context, fastest = self.context, float(ratios.max())
        has_collapsed = context.learning_rate < _COLLAPSED * context.peak_rate
        self._has_moved |= fastest >= self.small_threshold
        # Weights that never move at all are the matter of unchanged_tensor.
        is_slow = has_collapsed if self._has_moved else fastest > 0 and not context.resumed
        is_speeding_up = self._slow is not None and fastest > 3 * self._slow.first_value > 0
        # Under a rate that has collapsed, what is left of an update is rounding.
        is_speeding_up &= not has_collapsed
        if fastest >= self.small_threshold or not is_slow or is_speeding_up:
            self._slow = None
        elif not context.is_warming_up:
            name = table.names[rows[ratios.argmax()]]
            self._slow = self._slow or Streak(name, place_of(step), fastest, context.learning_rate)
            self._slow.looks += 1
            self._slow.steps = step.mode_step - self._slow.began.mode_step

    def observe(self, step: Step) -> Iterator[Finding]:
        yield from super().observe(step)
        waiting = (x for x in self.streaks.values() if not x.is_reported)
        if is_training(step) and any(x.looks < _LOOKS_FOR_HARM for x in waiting):
            self.context.look_again(step, WATCHFUL)
        slow = self._slow
        if slow is not None:
            # A schedule may end at 0, but not for most of the run.
            left = max(slow.began.mode_step, LONG_ENOUGH) - slow.steps
            is_long = slow.looks >= 3 and left <= 0
            if is_long or (slow.looks >= _SLOW_LOOKS and not self._has_moved):
                yield from self._too_slow(slow)
            elif is_training(step):
                self.context.look_again(step, left if slow.looks >= 2 and left > 0 else WATCHFUL)

    def conclude(self) -> Iterator[Finding]:
        yield from super().conclude()
        if (slow := self._slow) is not None and slow.looks >= 3:
            is_spent = not self.context.learning_rate and 3 * slow.steps >= slow.began.mode_step
            if not self._has_moved or (is_spent and slow.steps >= LONG_ENOUGH):
                yield from self._too_slow(slow)
        if self.has_data and not self._has_moved:
            self.skip_reason = "the weights hardly move, as in warm-up or in a trained model"

    def _too_slow(self, slow: Streak) -> Iterator[Finding]:
        context = self.context
        is_converged = context.has_learnt and not context.level > 0.25 * context.first_loss
        # A rate that follows a plateau takes many epochs to collapse, and never reaches 0.
        is_converged &= context.learning_rate != 0 and slow.began.mode_step > 2 * LONG_ENOUGH
        if slow.is_reported or is_converged or (context.looks_trained and not self._has_moved):
            return
        slow.is_reported = True
        schedule = f"Check the schedule: the rate fell from {context.peak_rate:.2g} to "
        schedule += f"{slow.rate:.2g}. Is it stepped on every batch where it expects epochs, "
        schedule += "or made for fewer steps than the training has?"
        yield self.finding_on(
            slow,
            f"The weights hardly move: the largest update, that of {slow.name}, is "
            f"{slow.first_value:.1g} of their size; 0.001 is usual.",
            schedule if self._has_moved else f"Raise the learning rate{_rate(slow)}.",
        )


@dataclass(kw_only=True, eq=False)
class ScheduleOverrun(NetworkRule):
    """A cosine schedule is stepped past its end, so the rate climbs back the way it came.

    A schedule that is meant to cycle jumps back, or climbs in a straight line.
    """

    needs = "`health`, and a learning rate that has changed four times"
    explains = ("loss_spike", "weight_update_ratio", "loss_not_decreasing", "overtraining")

    def start(self) -> None:
        self._end: tuple[Step, float] | None = None
        self._latest: Step | None = None

    def observe(self, step: Step) -> Finding | None:
        if is_training(step):
            self._latest = step
        return self.conclude()

    def conclude(self) -> Finding | None:
        context, latest = self.context, self._latest
        if latest is None or len(context.rates) < 5:
            return None
        self.has_data, self._latest = True, place_of(latest)
        steps, rates = np.array(context.rates).T
        if self._end is None:
            low = rates[2:-2]
            a, b, c, d = (rates[x : len(rates) - 4 + x] - low for x in (0, 1, 3, 4))
            is_mirrored = (abs(b - c) < 0.05 * c) & (abs(a - d) < 0.05 * d)
            for at in np.flatnonzero(is_mirrored & (d > 2.5 * c) & (d < 4.2 * c))[:1] + 2:
                shift = int(steps[at]) - latest.mode_step
                place = {"mode_step": int(steps[at]), "global_step": latest.global_step + shift}
                self._end = (replace(self._latest, **place), float(rates[at]))  # type: ignore[arg-type]
        if self._end is None:
            return None
        end, lowest = self._end
        highest = rates[steps >= end.mode_step].max()
        if highest - lowest < 0.25 * (context.peak_rate - lowest):
            return None
        return self.finding(
            end,
            f"The cosine schedule ends at this step, with a rate of {lowest:.2g}, but training "
            f"goes on. The rate climbs back the way it came, to {highest:.2g} so far.",
            "Give the schedule the training's whole length, in the unit in which it is stepped: "
            "batches or epochs. For cycles, use one with restarts.",
        )


def _rate(streak: Streak) -> str:
    return "" if math.isnan(streak.rate) else f" from {streak.rate:.2g}"
