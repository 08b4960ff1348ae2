"""Tensors that are all zero, never change, or vary too much or too little."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from smhook.rules.builtin.gradients import gradients_of_matrices
from smhook.rules.context import noted
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount, Count, Percent
from smhook.rules.persistent import PersistentRule, Streak
from smhook.rules.rule import SelectingRule
from smhook.rules.table import Table
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.statistics import Array
from smhook.values.step import Step

_EMPTY_BATCH_LOOKS = 4


class _Selecting(SelectingRule):
    def start(self) -> None:
        super().start()
        self.every_step = self.is_narrowed or not self.by_default


@dataclass(kw_only=True, eq=False)
class AllZero(_Selecting, PersistentRule):
    """A batch, weight, layer output or gradient holds nothing but zeros."""

    threshold: Percent = 100.0

    needs = "tensors or their statistics on three training steps"
    explains = (
        *("dead_relu", "vanishing_gradient", "unchanged_tensor", "weight_update_ratio"),
        *("repeated_batch", "loss_not_decreasing", "confusion"),
    )
    looks = 10

    def start(self) -> None:
        super().start()
        self._is_at_the_source = self._has_seen_gradients = False
        self._experts: list[str] = []

    def looks_needed(self) -> int:
        if self.is_narrowed:
            return 1
        return _EMPTY_BATCH_LOOKS if self._is_at_the_source else self.looks

    def is_plain(self, streak: Streak) -> bool:
        return self.is_narrowed or self._is_at_the_source

    def suspects(self, step: Step) -> dict[str, float] | None:
        for state in noted(step, names.PARAMETERS):
            self._experts = state.get("experts", [])
        table = self.context.table(step)
        largest = np.fmax(table.l2, table.abs_max)
        counted = np.minimum(np.fmax(table.zeros / table.size, 0), 1 - 1e-12)
        shares = np.where(largest == 0, 1.0, np.where(largest > 0, counted, np.nan))
        is_zero = (100 * shares >= self.threshold) & (table.size > 0)
        rows = self.chosen_rows(table) if self.is_narrowed else self._watched(table, is_zero)
        if not (shares[rows] >= 0).any() or step.scalars.get(names.UPDATE_SKIPPED):
            return None
        found = table.where(rows, is_zero[rows], shares[rows])
        for holder in self._experts if found and not self.is_narrowed else ():
            # An expert without tokens has no gradient, which is no fault while another has one.
            gradients = table.layout.chosen((), rf"^gradient/.*_{re.escape(holder)}\.")
            for row in gradients if not is_zero[gradients].all() else ():
                found.pop(table.names[row], None)
        return found

    def _watched(self, table: Table, is_zero: Array) -> Array:
        """The rows in which zeros are a fault, the nearest to its source first."""
        layout = table.layout
        batch = layout.of(Kind.BATCH)
        # Token types, masks and first states are zero on purpose, but never all the inputs.
        self._is_at_the_source = bool(len(batch) and is_zero[batch].all())
        weights, outputs = layout.matrices, layout.main_outputs
        gradients = gradients_of_matrices(table)[::-1]
        self._has_seen_gradients |= bool(len(gradients))
        if self._has_seen_gradients:  # a frozen weight may be anything
            weights = weights[layout.gradient_of[weights] >= 0]
        if self.context.has_learnt and not self.streaks:  # a hinge loss ends with no gradient
            gradients = gradients[~is_zero[gradients]]
        if self.context.learning_rate == 0:
            weights = outputs = gradients = gradients[:0]
        source = batch if self._is_at_the_source else batch[:0]
        return np.concatenate([source, weights, outputs, gradients])

    def describe(self, streak: Streak) -> Finding:
        advice = {
            Kind.BATCH: "Check the loader and the preprocessing, such as a cast to integers.",
            Kind.GRADIENT: "Look after this layer for a factor of 0, a mask, rounding or a clamp, "
            "and for gradients that are cleared before the update.",
        }.get(streak.began.infos[streak.name].kind)
        extent = "all zeros" if streak.first_value == 1 else f"{streak.first_value:.1%} zeros"
        return self.finding_on(
            streak,
            f"{streak.name} is {extent} on {streak.looks} saved steps in a row.",
            advice or "Look in this layer for a factor of 0, a full mask or a dropout rate of 1.",
        )


@dataclass(kw_only=True, eq=False)
class UnchangedTensor(_Selecting, PersistentRule):
    """A weight has gradients and yet stays as it is."""

    num_steps: Count | None = None
    rtol: Amount = 0.0
    atol: Amount = 0.0
    equal_nan: bool = False

    needs = "weights and gradients, or their statistics, on three training steps"
    explains = ("weight_update_ratio", "loss_not_decreasing")
    looks = 11

    def start(self) -> None:
        super().start()
        self._earlier: Table | None = None
        self._excused: set[str] = set()
        self._has_moved = False

    def looks_needed(self) -> int:
        if self.num_steps is None and not self.is_narrowed:
            return self.looks
        return max((self.num_steps or 3) - 1, 1)

    def is_plain(self, streak: Streak) -> bool:
        return self.is_narrowed

    def suspects(self, step: Step) -> dict[str, float] | None:
        table = self.context.table(step)
        if self.is_narrowed:
            return self._compare_chosen(table)
        for state in noted(step, names.PARAMETERS):  # parameter_not_updated says why
            self._excused.update(state["outside_optimizer"], state["without_gradient"])
        rows = table.layout.matrices
        gradients = np.fmax(table.l2, table.abs_max)[table.layout.gradient_of[rows]]
        is_known = (table.change[rows] >= 0) & (gradients >= 0)
        if not is_known.any() or step.scalars.get(names.UPDATE_SKIPPED):
            return None
        allowed = self.atol * np.sqrt(table.size[rows]) + self.rtol * table.l2[rows]
        is_exact = not (self.atol or self.rtol)
        is_still = table.change[rows] <= allowed
        found = table.where(rows, is_still & (gradients > 0), gradients)
        # Weights that moved and then came to rest have converged, or their schedule has ended.
        self._excused.update(table.where(rows, is_known & ~is_still, gradients))
        self._excused.update(filter(self.context.may_have_changed, found if is_exact else ()))
        if is_still.all() and (self.context.resumed or self.context.is_warming_up):
            if not self._has_moved:
                self.skip_reason = "no weight has moved, as in warm-up or at a schedule's end"
            return {}
        self._has_moved, self.skip_reason = self._has_moved or not is_still.all(), None
        return {name: value for name, value in found.items() if name not in self._excused}

    def _compare_chosen(self, table: Table) -> dict[str, float] | None:
        rows = self.chosen_rows(table)
        if not len(rows):
            return None
        earlier, self._earlier = self._earlier, table
        if earlier is None:
            return None
        found = {}
        for row in rows:
            old = earlier.layout.row.get(table.names[row], -1)
            now, before = _summary(table, row), _summary(earlier, old)
            is_alike = old >= 0 and now.shape == before.shape and now.size
            if is_alike and np.allclose(now, before, self.rtol, self.atol, self.equal_nan):
                found[table.names[row]] = np.nan
        return found

    def describe(self, streak: Streak) -> Finding:
        norm = streak.first_value
        despite = f", though its gradient's norm is {norm:.2g}" if norm > 0 else ""
        rate = " It is 0 at this step." if streak.rate == 0 else ""
        return self.finding_on(
            streak,
            f"{streak.name} has not changed over {streak.looks} saved steps{despite}.",
            f"Check that the optimizer is stepped, and this parameter's learning rate.{rate}",
        )


def _summary(table: Table, row: int) -> Array:
    """What is known of a tensor's values."""
    columns = (table.min, table.max, table.mean, table.std, table.l2, table.abs_mean)
    known = [column[row] for column in columns if table.nans[row] or not np.isnan(column[row])]
    return np.concatenate([table.samples.get(row, []), known])


@dataclass(kw_only=True, eq=False)
class TensorVariance(_Selecting):
    """A tensor's variance is outside the bounds given."""

    max_threshold: Amount | None = None
    min_threshold: Amount | None = None

    needs = "max_threshold or min_threshold, and the chosen tensors or their statistics"
    by_default = False

    def observe(self, step: Step) -> Iterator[Finding]:
        low, high = self.min_threshold, self.max_threshold
        if low is None and high is None:
            return
        table = self.context.table(step)
        rows = self.chosen_rows(table) if self.is_narrowed else table.layout.of(Kind.WEIGHT)
        variances = table.std[rows] ** 2
        self.has_data |= bool((variances >= 0).any())
        is_out = (variances < (low or 0)) | (variances > (np.inf if high is None else high))
        for name, variance in table.where(rows, is_out, variances).items():
            bound = f"below {low:g}" if variance < (low or 0) else f"above {high:g}"
            yield self.finding(
                step,
                f"The variance of {name} is {variance:.3g}, {bound}.",
                "Check this layer's initialisation and normalisation, and the learning rate.",
                tensor=name,
            )
