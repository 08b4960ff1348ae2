"""The narrow range of float16, and the wide spacing of 16-bit weights."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from smhook.capture.looks import WATCHFUL
from smhook.rules.builtin.gradients import gradients_of_matrices
from smhook.rules.context import is_training, noted
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount, Count, Share
from smhook.rules.persistent import PersistentRule, Streak
from smhook.rules.rule import Rule
from smhook.rules.table import Table
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.step import Step

_LARGEST = 65504.0
_SMALLEST = 6e-8
_WINDOW = 40
_UNDERFLOW_LOOKS = 4
_LOW_SCALE = 4.0
#: The gap between neighbouring values at 1.
_SPACING = {"bfloat16": 2.0**-7, "float16": 2.0**-10}


@dataclass(kw_only=True, eq=False)
class HalfPrecisionRange(Rule):
    """Values underflow float16 or near its limit, or the loss scaler keeps skipping updates."""

    threshold_overflow: Share = 0.25
    threshold_underflow: Amount = 1e-6
    threshold_skipped: Share = 0.25
    patience: Count = 10

    needs = "float16 tensors on four saved steps, or a loss scaler on `patience` steps"
    of_networks = True
    explains = (
        *("vanishing_gradient", "all_zero", "unchanged_tensor", "weight_update_ratio"),
        "loss_not_decreasing",
    )

    def start(self) -> None:
        #: From the first update that was not skipped on.
        self._skips: deque[bool] = deque(maxlen=_WINDOW)
        self._in_a_row = self._underflows = self._looks = 0
        self._scale_at_first_skip = 0.0

    def observe(self, step: Step) -> list[Finding] | None:
        has_scaler, has_tensors = names.UPDATE_SKIPPED in step.scalars, self.context.is_looking
        if not (has_scaler or has_tensors):
            return None
        found = list(self._watch_scaler(step)) if has_scaler else []
        if has_tensors and (table := self.context.table(step)).layout.is_half.any():
            self._looks += 1
            found += [*self._near_overflow(step, table), *self._underflow(step, table)]
        return found

    def conclude(self) -> None:
        has_updates = len(self._skips) >= self.patience
        self.has_data = self._looks >= _UNDERFLOW_LOOKS or has_updates
        if self._in_a_row and not self._skips:
            self.skip_reason = "the loss scaler was still looking for its range"
        elif self._underflows:
            self.skip_reason = "no data: gradients underflow on too few saved steps to be sure"

    def _watch_scaler(self, step: Step) -> Iterator[Finding]:
        is_skipped = bool(step.scalars[names.UPDATE_SKIPPED])
        scale = step.scalars.get(names.LOSS_SCALE, 0.0)
        if self._skips or not is_skipped:
            self._skips.append(is_skipped)
        if not is_skipped:
            self._in_a_row = 0
            return
        if not self._in_a_row:
            self._scale_at_first_skip = scale
        self._in_a_row += 1
        # A scaler starts high on purpose, and skips until it has found its range.
        is_searching = not self._skips and _LOW_SCALE < scale < self._scale_at_first_skip
        if self._in_a_row >= self.patience and not is_searching:
            count = f"{self._in_a_row} updates in a row"
        elif sum(self._skips) > max(self.threshold_skipped * _WINDOW, 1):
            count = f"{sum(self._skips)} of the last {len(self._skips)} updates"
        else:
            return
        yield self.finding(
            step,
            f"The loss scaler skipped {count}; its scale is now {scale:g}.",
            "Use bfloat16, keep the layer that overflows in float32, or let the scale grow "
            "more slowly.",
            tensor=names.LOSS_SCALE,
        )

    def _near_overflow(self, step: Step, table: Table) -> Iterator[Finding]:
        rows = np.flatnonzero(table.layout.is_half)
        # Masks are filled with the lowest number, or with a round one such as -1e4 or -5e4.
        is_mask = (table.min[rows] < -0.99 * _LARGEST) | (table.min[rows] < -50 * table.max[rows])
        sizes = np.where(is_mask, table.max[rows], table.abs_max[rows])
        is_near = (sizes > self.threshold_overflow * _LARGEST) & (sizes <= _LARGEST)
        for name, size in table.where(rows, is_near, sizes).items():
            yield self.finding(
                step,
                f"{name} reaches {size:.0f}, and float16 ends at {_LARGEST:.0f}.",
                "Use bfloat16, keep this layer in float32, or normalise its input.",
                tensor=name,
            )

    def _underflow(self, step: Step, table: Table) -> Iterator[Finding]:
        rows, every = gradients_of_matrices(table), table.layout.of(Kind.GRADIENT)
        if not len(rows) or not is_training(step) or step.scalars.get(names.UPDATE_SKIPPED):
            return
        scale = step.scalars.get(names.LOSS_SCALE, 1.0)
        sizes = table.typical[rows] * scale
        # A dead layer also stops the gradient, but leaves that of the layers after it.
        are_all_small = table.typical[every].max() * scale < 100 * self.threshold_underflow
        is_lost = np.median(sizes) < self.threshold_underflow and (are_all_small or sizes.all())
        is_converged = self.context.has_learnt and not self._underflows
        self._underflows = self._underflows + 1 if is_lost and not is_converged else 0
        if 0 < self._underflows < _UNDERFLOW_LOOKS:
            self.context.look_again(step, WATCHFUL)
        elif self._underflows == _UNDERFLOW_LOOKS:
            row = rows[0]
            yield self.finding(
                step,
                f"Gradients underflow: {table.zeros[row] / table.size[row]:.0%} of "
                f"{table.names[row]} is 0, and a typical gradient is {np.median(sizes):.1g} where "
                f"float16 ends at {_SMALLEST:g}.",
                "Use a loss scaler or a larger scale, or use bfloat16.",
                tensor=table.names[row],
            )


@dataclass(kw_only=True, eq=False)
class UpdatesRoundedAway(PersistentRule):
    """Weights are kept in 16 bits, where an update is too small to reach the next value."""

    threshold: Share = 0.9

    needs = "`health` on three updates of 16-bit weights by PyTorch's or Keras's own optimizers"
    explains = ("unchanged_tensor", "weight_update_ratio", "loss_not_decreasing", "confusion")
    looks = 9

    def start(self) -> None:
        super().start()
        self._is_plain, self._count = False, 0
        self._moved: set[str] = set()
        self._kinds: dict[str, tuple[str, float]] = {}

    def suspects(self, step: Step) -> dict[str, float] | None:
        for optimizer in noted(step, names.OPTIMIZER):
            self._is_plain = optimizer["is_plain"] and not self.skip_reason
            if not optimizer["is_plain"]:
                self.skip_reason = f"{optimizer['type']} may keep what rounding leaves over"
        context, table = self.context, self.context.table(step)
        rows = table.layout.coarse_parameters
        if not (len(rows) and self._is_plain) or step.scalars.get(names.UPDATE_SKIPPED):
            return None
        rates = [x for name, x in step.scalars.items() if name.startswith(names.LEARNING_RATE)]
        if 0 in rates or context.is_warming_up or context.learning_rate < 0.1 * context.peak_rate:
            return None
        # Rows of an embedding that the batch did not use have no update to lose.
        unused = table.zeros[table.layout.gradient_of[rows]]
        still = table.zeros[table.layout.update_of[rows]]
        shares = np.where(
            unused < table.size[rows], (still - unused) / (table.size[rows] - unused), np.nan
        )
        if np.isnan(shares).all():
            return None
        self._moved.update(table.where(rows, shares < 0.5, shares))
        lost = table.where(rows, shares >= self.threshold, shares)
        for name, size in table.where(rows, shares >= self.threshold, table.abs_mean[rows]).items():
            self._kinds[name] = (step.specs[name].dtype, size)
        self._count = len(lost.keys() - self._moved)
        return {name: share for name, share in lost.items() if name not in self._moved}

    def describe(self, streak: Streak) -> Finding:
        dtype, size = self._kinds[streak.name]
        gap = math.ldexp(_SPACING[dtype], math.frexp(size)[1] - 1)
        others = self._count - 1
        return self.finding_on(
            streak,
            f"{streak.name} has gradients, but an update leaves {streak.value:.0%} of it as it "
            f"was. It is kept in {dtype}, whose values near {size:.2g} are {gap:.1g} apart, and "
            f"the rate is {streak.rate:.2g}."
            + f" {others} more parameters lose their updates too."
            * (others > 0),
            self.context.worded(
                "Keep the weights in float32, and compute in 16 bits.",
                torch="Keep the weights in float32, and compute under torch.autocast.",
                tensorflow=f'Use the policy "mixed_{dtype}", which keeps weights in float32.',
            ),
        )
